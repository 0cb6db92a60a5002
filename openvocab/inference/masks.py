"""Masks from prototypes, computed only inside each box."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import cv2
import numpy as np

from openvocab.inference.candidates import Array
from openvocab.inference.letterbox import Letterbox

if TYPE_CHECKING:
    from supervision import CompactMask


class MaskInputs(NamedTuple):
    """One image's arguments of `decode_masks`, with the coefficients and prototypes as the backend's arrays."""

    coefficients: Array
    prototypes: Array
    boxes: np.ndarray
    letterbox: Letterbox


def decode_masks(
    coefficients: np.ndarray, prototypes: np.ndarray, boxes: np.ndarray, letterbox: Letterbox
) -> "CompactMask":
    """Give one image's masks: the sigmoid of the product, upsampled bilinearly, cropped to the box and cut at 0.5.

    coefficients: (N, C).
    prototypes: (C, h, w) over the canvas.
    boxes: (N, 4) xyxy in the original image.
    """
    cells = np.array(prototypes.shape[:0:-1])
    zoom, shift = pixels_to_cells(prototypes.shape, letterbox)
    starts, stops = crop_bounds(boxes)
    channels_last = np.ascontiguousarray(prototypes.transpose(1, 2, 0))

    def crop(index: int) -> np.ndarray:
        weights, start, stop = coefficients[index], starts[index], stops[index]
        low = np.floor(start * zoom + shift).astype(int).clip(0, cells - 1)
        high = np.floor(stop * zoom + shift).astype(int) + 2
        chances = 0.5 + 0.5 * np.tanh(channels_last[low[1] : high[1], low[0] : high[0]] @ weights / 2)
        # Transposed, since run lengths go down the columns.
        matrix = np.column_stack([np.diag(zoom[::-1]), (start * zoom + shift - low)[::-1]])
        flags, shape = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (stop - start)[::-1].tolist()
        return (cv2.warpAffine(chances.T, matrix, shape, flags=flags, borderMode=cv2.BORDER_REPLICATE) > 0.5).T

    return compact_masks(crop, boxes, letterbox.original)


def pixels_to_cells(shape: Sequence[int], letterbox: Letterbox) -> tuple[np.ndarray, np.ndarray]:
    """Give the zoom and the shift, along x and y, from the index of an image's pixel to that of a prototype's cell.

    shape: the prototypes' (C, h, w).
    """
    cells_per_pixel = np.array([shape[2], shape[1]]) / letterbox.canvas
    zoom = letterbox.zoom * cells_per_pixel
    return zoom, letterbox.offset * cells_per_pixel + (zoom - 1) / 2  # both have their centre at index + 0.5


def crop_bounds(boxes: np.ndarray) -> np.ndarray:
    """Give (2, N, 2): the x and y at which the pixels with their centre in each box start, and at which they stop."""
    return np.ceil(boxes.reshape(-1, 2, 2) - 0.5).astype(int).transpose(1, 0, 2)


def compact_masks(crop: Callable[[int], np.ndarray], boxes: np.ndarray, size: tuple[int, int]) -> "CompactMask":
    """Run-length encode an image's masks, with only one of them in memory as pixels at a time.

    crop: from the index of a box that holds pixels, to its (height, width) bool mask within `crop_bounds`.
    boxes: (N, 4) xyxy in the original image.
    size: that image's width and height.
    """
    from supervision import CompactMask

    starts, stops = crop_bounds(boxes)
    is_empty = (stops <= starts).any(1)

    class LazyCrops:
        def __len__(self) -> int:
            return len(boxes)

        def __getitem__(self, index: int) -> np.ndarray:
            return np.zeros((1, 1), bool) if is_empty[index] else crop(index)

    offsets = starts.clip(0, np.subtract(size, 1))
    return CompactMask.from_crops(cast(Sequence[np.ndarray], LazyCrops()), offsets, size[::-1])
