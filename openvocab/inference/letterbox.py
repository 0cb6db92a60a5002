"""Scaling an image into a network's input, and boxes back out of it."""

from typing import NamedTuple

import cv2
import numpy as np

from openvocab.inference.info import STRIDE

PAD_VALUE = 114


class Letterbox(NamedTuple):
    """How an image is scaled and centred on a padded canvas. Each field is (width, height) in pixels.

    original: of the image.
    scaled: of its scaled copy.
    canvas: of the network's input.
    """

    original: tuple[int, int]
    scaled: tuple[int, int]
    canvas: tuple[int, int]

    @classmethod
    def fit(cls, image: np.ndarray, size: int, square: bool) -> "Letterbox":
        """Plan the letterbox of an image.

        size: the long side after scaling.
        square: whether to pad to the full square, or only to the stride.
        """
        height, width = image.shape[:2]
        scaled = [max(1, round(side * size / max(width, height))) for side in (width, height)]
        canvas = [size if square else -(-side // STRIDE) * STRIDE for side in scaled]
        return cls((width, height), (scaled[0], scaled[1]), (canvas[0], canvas[1]))

    @property
    def offset(self) -> np.ndarray:
        """The x and y of the scaled image's corner on the canvas."""
        return np.subtract(self.canvas, self.scaled) // 2

    @property
    def zoom(self) -> np.ndarray:
        """The scale along x and y."""
        return np.divide(self.scaled, self.original)

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Scale and pad the (H, W, 3) image."""
        if self.scaled != self.original:
            shrinks = max(self.scaled) < max(self.original)
            image = cv2.resize(image, self.scaled, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)
        (left, top), (right, bottom) = self.offset, np.subtract(self.canvas, self.scaled) - self.offset
        return cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(PAD_VALUE,) * 3)

    def map_to_original(self, cells: np.ndarray) -> np.ndarray:
        """A map over the canvas, at the pixels of the image."""
        columns, rows = (
            (((np.arange(side) + 0.5) * zoom + offset) * count / canvas).astype(int)
            for side, zoom, offset, count, canvas in zip(
                self.original, self.zoom, self.offset, cells.shape[::-1], self.canvas, strict=True
            )
        )
        return cells[np.ix_(rows, columns)]

    def to_canvas(self, boxes: np.ndarray) -> np.ndarray:
        """Map (N, 4) xyxy boxes from the image to the canvas."""
        return (boxes.reshape(-1, 2, 2) * self.zoom + self.offset).reshape(-1, 4)

    def to_original(self, boxes: np.ndarray) -> np.ndarray:
        """(N, 4) xyxy on the canvas, to float32 boxes that are clipped to the image."""
        corners = (boxes.reshape(-1, 2, 2) - self.offset) / self.zoom
        return corners.clip(0, self.original).reshape(-1, 4).astype(np.float32)
