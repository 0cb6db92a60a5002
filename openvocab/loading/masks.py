"""Instance masks as training targets."""

from typing import NamedTuple

import cv2
import numpy as np
from pycocotools import mask as rle

from openvocab.data.masks import Mask, encode_mask
from openvocab.loading.mosaic import Placement

MASK_STRIDE = 4


class TileMask(NamedTuple):
    """A region's mask before it is drawn. The fields are the first arguments of `place_mask`."""

    mask: Mask
    image_size: tuple[int, int]
    placement: Placement
    box: np.ndarray


def place_mask(
    mask: Mask, image_size: tuple[int, int], placement: Placement, box: np.ndarray, size: int, stride: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Draw a mask where its tile went.

    image_size: the width and height that the mask refers to.
    box: the region's visible xyxy in the sample. Only its inside is worked on.
    size: the side of the sample, in pixels.
    stride: the pixels along the side of a cell of the outcome.
    Gives the cells' coverage from 0 to 255, and the xyxy of the mask's visible pixels or None if there are none.
    """
    start = np.floor(box[:2] / stride).astype(int) * stride
    width, height = (np.ceil(box[2:] / stride).astype(int) * stride - start).tolist()
    zoom = np.array([span.extent for span in placement]) / image_size
    shift = np.array([span.origin for span in placement]) - start
    if isinstance(mask, list):
        polygons = [(np.reshape(polygon, (-1, 2)) * zoom + shift).ravel().tolist() for polygon in mask]
        pixels = np.ascontiguousarray(rle.decode(encode_mask(polygons, width, height)))
    else:
        centre_shift = shift + (zoom - 1) / 2  # OpenCV puts pixel centres at whole numbers
        matrix = np.column_stack([np.diag(zoom), centre_shift])
        pixels = cv2.warpAffine(
            np.ascontiguousarray(rle.decode(encode_mask(mask, *image_size))), matrix, (width, height)
        )
    (left, top), (right, bottom) = (np.reshape(placement.area, (2, 2)) - start).clip(0)
    pixels[:top] = pixels[bottom:] = pixels[:, :left] = pixels[:, right:] = 0

    coverage = np.zeros((size // stride, size // stride), np.uint8)
    small = mask_coverage(pixels, stride)
    column, row = start // stride
    coverage[row : row + small.shape[0], column : column + small.shape[1]] = small
    x, y, w, h = cv2.boundingRect(pixels)
    visible_box = np.array([x, y, x + w, y + h]) + np.tile(start, 2) if w else None
    return coverage, visible_box


def mask_coverage(mask: np.ndarray, stride: int) -> np.ndarray:
    """Shrink an (H, W) uint8 mask of 0 and 1 by `stride`, to how much of each cell it covers, from 0 to 255."""
    height, width = mask.shape
    return cv2.resize(mask * 255, (width // stride, height // stride), interpolation=cv2.INTER_AREA)
