"""Instance masks as training targets."""

from typing import Any

import cv2
import numpy as np
from pycocotools import mask as rle

from openvocab.data.masks import encode_mask
from openvocab.loading.mosaic import Placement

MASK_STRIDE = 4


def place_mask(
    mask: Any, image_size: tuple[int, int], placement: Placement, box: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Draw a parsed mask where its tile went. Only the inside of `box`, its visible xyxy, is worked on.

    Gives its coverage from 0 to 255 at MASK_STRIDE, and the xyxy of its visible pixels or None if there are none.
    """
    start = np.floor(box[:2] / MASK_STRIDE).astype(int) * MASK_STRIDE
    width, height = (np.ceil(box[2:] / MASK_STRIDE).astype(int) * MASK_STRIDE - start).tolist()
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

    coverage = np.zeros((size // MASK_STRIDE,) * 2, np.uint8)
    small = cv2.resize(pixels * 255, (width // MASK_STRIDE, height // MASK_STRIDE), interpolation=cv2.INTER_AREA)
    column, row = start // MASK_STRIDE
    coverage[row : row + small.shape[0], column : column + small.shape[1]] = small
    x, y, w, h = cv2.boundingRect(pixels)
    return coverage, np.array([x, y, x + w, y + h]) + np.tile(start, 2) if w else None
