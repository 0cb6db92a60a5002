"""Boxes as DETR has them: centre and size, in fractions of the image."""

import torch
from torch import Tensor
from torchvision.ops import box_convert

from openvocab.loading.batch import Batch

_EPSILON = 1e-7


def corners(boxes: Tensor) -> Tensor:
    """Convert (..., 4) boxes from centre and size to xyxy."""
    return box_convert(boxes, "cxcywh", "xyxy")


def target_boxes(batch: Batch) -> Tensor:
    """Give (B, M, 4) each image's boxes, followed by empty ones."""
    return box_convert(batch.padded.boxes / batch.pixels.shape[1], "xyxy", "cxcywh")[batch.padded.by_image]


def l1_distance(first: Tensor, second: Tensor) -> Tensor:
    """Sum the absolute differences of (..., 4) boxes that broadcast."""
    x, y, width, height = ((a - b).abs() for a, b in zip(first.unbind(-1), second.unbind(-1), strict=True))
    return x + y + width + height


def generalized_iou(first: Tensor, second: Tensor) -> Tensor:
    """Compute the GIoU of (..., 4) boxes that broadcast.

    torchvision's loss picks rows by a mask, which waits for the GPU.
    """
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = corners(first).unbind(-1), corners(second).unbind(-1)
    overlap = (torch.min(ax2, bx2) - torch.max(ax1, bx1)).relu() * (torch.min(ay2, by2) - torch.max(ay1, by1)).relu()
    hull = (torch.max(ax2, bx2) - torch.min(ax1, bx1)) * (torch.max(ay2, by2) - torch.min(ay1, by1))
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - overlap
    return overlap / (union + _EPSILON) - (hull - union) / (hull + _EPSILON)
