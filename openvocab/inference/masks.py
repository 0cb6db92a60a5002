"""Masks from prototypes, computed only inside each box."""

from typing import Any

import cv2
import numpy as np

from openvocab.inference.letterbox import Letterbox


def decode_masks(coefficients: np.ndarray, prototypes: np.ndarray, boxes: np.ndarray, letterbox: Letterbox) -> Any:
    """The sigmoid of the product, upsampled bilinearly, cropped to the box and cut at 0.5, as a `CompactMask`.

    coefficients: (N, C). prototypes: (C, h, w) over the canvas. boxes: (N, 4) xyxy in the original image.
    """
    from supervision import CompactMask

    cells = np.array(prototypes.shape[:0:-1])
    cells_a_pixel = cells / letterbox.canvas
    # From the index of an original pixel to that of a cell; both have their centre at index + 0.5.
    zoom = letterbox.zoom * cells_a_pixel
    shift = letterbox.offset * cells_a_pixel + (zoom - 1) / 2
    starts, stops = np.ceil(boxes.reshape(-1, 2, 2) - 0.5).astype(int).transpose(1, 0, 2)
    channels_last = np.ascontiguousarray(prototypes.transpose(1, 2, 0))
    crops = []
    for weights, start, stop in zip(coefficients, starts, stops, strict=True):
        if (stop <= start).any():
            crops.append(np.zeros((1, 1), bool))
            continue
        low = np.floor(start * zoom + shift).astype(int).clip(0, cells - 1)
        high = np.floor(stop * zoom + shift).astype(int) + 2
        chances = 0.5 + 0.5 * np.tanh(channels_last[low[1] : high[1], low[0] : high[0]] @ weights / 2)
        # Transposed, since run lengths go down the columns.
        matrix = np.column_stack([np.diag(zoom[::-1]), (start * zoom + shift - low)[::-1]])
        flags, shape = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (stop - start)[::-1].tolist()
        crops.append((cv2.warpAffine(chances.T, matrix, shape, flags=flags, borderMode=cv2.BORDER_REPLICATE) > 0.5).T)
    return CompactMask.from_crops(crops, starts.clip(0, np.subtract(letterbox.original, 1)), letterbox.original[::-1])
