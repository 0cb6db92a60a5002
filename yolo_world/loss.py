"""The training loss (Eq. 4): region-text contrast, and YOLOv8's two box losses on boxes that people labelled."""

from dataclasses import dataclass, field
from typing import Any

import torch
from mmengine.registry import MODELS, TASK_UTILS
from torch import Tensor
from torch.nn import functional

from openvocab.loading.batch import Batch
from openvocab.models.mask_loss import mask_loss
from yolo_world.assigner import Positives, complete_iou
from yolo_world.head import Predictions, decode_boxes


def at_anchors(values: Tensor, images: Tensor, anchors: Tensor) -> Tensor:
    """`values[images, anchors]` for (B, A, ...) values, with a backward pass that need not sort the indices."""
    rows = images * values.shape[1] + anchors
    return values.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def distribution_focal_loss(bins: Tensor, boxes: Tensor, anchors: Tensor) -> Tensor:
    """Cross-entropy with the two bins around each true distance, summed over the four sides."""
    centres, strides = anchors[..., :2], anchors[..., 2:]
    distances = torch.cat([centres - boxes[..., :2], boxes[..., 2:] - centres], -1) / strides
    distances = distances.clamp(0, bins.shape[-1] - 1.01)
    targets = (1 - (distances[..., None] - torch.arange(bins.shape[-1], device=bins.device)).abs()).clamp(min=0)
    return -(bins.log_softmax(-1) * targets).sum((-2, -1))


@MODELS.register_module()
@dataclass
class RegionTextLoss:
    """mask_blank: whether the blank that pads a vocabulary is left out (v2.1), or is a negative class (v1 and v2)."""

    cls_weight: float = 0.5
    bbox_weight: float = 7.5
    dfl_weight: float = 0.375
    mask_weight: float = 1.0
    mask_blank: bool = True
    assigner: dict[str, Any] = field(default_factory=lambda: {"type": "FlatTaskAlignedAssigner"})

    def __post_init__(self) -> None:
        self.assign = TASK_UTILS.build(self.assigner)

    def __call__(self, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
        """Each term grows with the batch. Call it outside autocast."""
        logits, anchors, gts = predictions.logits.float(), predictions.anchors, batch.padded
        with torch.no_grad():
            positives = self.assign(decode_boxes(predictions.bins, anchors), logits, anchors[:, :2], gts)
        places = gts.owners[:, None], positives.anchors
        weights = positives.targets * positives.weights
        scale = len(logits) / weights.sum().clamp(min=1)

        bins, own_anchors = at_anchors(predictions.bins, *places).float(), anchors[positives.anchors]
        boxes, box_weights = gts.boxes[positives.gt_inds], weights * ~gts.pseudo[positives.gt_inds]  # λ_I
        overlaps = complete_iou(decode_boxes(bins, own_anchors), boxes)
        distribution_losses = distribution_focal_loss(bins, boxes, own_anchors)
        losses = {
            "loss_cls": self.cls_weight * scale * self._contrast(logits, anchors, positives, batch),
            "loss_bbox": self.bbox_weight * scale * ((1 - overlaps) * box_weights).sum(),
            "loss_dfl": self.dfl_weight * scale * (distribution_losses * box_weights).sum(),
        }
        if gts.masks is not None and predictions.coefficients is not None and predictions.prototypes is not None:
            parts = at_anchors(predictions.coefficients, *places).float(), predictions.prototypes.float()
            losses["loss_mask"] = self.mask_weight * mask_loss(*parts, positives.gt_inds, positives.weights, gts)
        return losses

    def _contrast(self, logits: Tensor, anchors: Tensor, positives: Positives, batch: Batch) -> Tensor:
        """Binary cross-entropy, softplus(logit) − target · logit, without forming the dense targets."""
        places = batch.padded.owners[:, None], positives.anchors
        labels = batch.padded.labels[positives.gt_inds, None].clamp(min=0)
        positive_logits, as_negative = (
            at_anchors(logits, *places).gather(2, labels)[..., 0],
            functional.softplus(logits),
        )
        total = -positives.targets * positive_logits
        if (known := batch.known(anchors[:, :2])) is not None:
            as_negative = as_negative * known
            total = total + functional.softplus(positive_logits) * ~known[*places, labels[..., 0]]
        copies = batch.prompt_weights * ~batch.blank if self.mask_blank else batch.prompt_weights
        return (as_negative.sum(1) * copies).sum() + (total * positives.weights).sum()
