"""Scaling an image into a network's input, and boxes back out of it."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from openvocab.inference.info import STRIDE, Resize

PAD_VALUE = 114
_MOST_SHRINKING = 6  # a longer image is scaled down before it is padded, or a panorama's square would fill the memory


def pad_value(resize: Resize) -> int:
    """Give the grey level of the canvas around an image."""
    return 0 if resize == "pad" else PAD_VALUE


class Letterbox(NamedTuple):
    """How an image is scaled and placed on a canvas. Each size is (width, height) in pixels.

    original: of the image.
    scaled: of its scaled copy.
    canvas: of the network's input.
    resize: see `Settings`.
    """

    original: tuple[int, int]
    scaled: tuple[int, int]
    canvas: tuple[int, int]
    resize: Resize = "letterbox"

    @classmethod
    def fit(
        cls, image: np.ndarray, size: int, square: bool, resize: Resize = "letterbox", stride: int = STRIDE
    ) -> "Letterbox":
        """Plan the letterbox of an image.

        size: the long side after scaling.
        square: whether to pad to the full square, or only to the stride.
        resize, stride: see `Settings`.
        """
        height, width = image.shape[:2]
        if resize == "stretch":
            return cls((width, height), (size, size), (size, size), resize)
        scaled = [max(1, round(side * size / max(width, height))) for side in (width, height)]
        canvas = [size if square or resize == "pad" else -(-side // stride) * stride for side in scaled]
        return cls((width, height), (scaled[0], scaled[1]), (canvas[0], canvas[1]), resize)

    @property
    def offset(self) -> np.ndarray:
        """The x and y of the scaled image's corner on the canvas."""
        if self.resize == "pad":
            return np.zeros(2, int)
        return np.subtract(self.canvas, self.scaled) // 2

    @property
    def zoom(self) -> np.ndarray:
        """The scale along x and y."""
        if self.resize == "pad":  # it is scaled after padding, so its sides are not rounded
            return np.divide(self.canvas, max(self.original))
        return np.divide(self.scaled, self.original)

    def apply(self, image: np.ndarray, antialias: bool = True) -> np.ndarray:
        """Scale and pad the (H, W, 3) image. For `antialias`, see `Settings`."""
        if self.resize == "stretch":  # OpenCV's bicubic filter is another, and aliases when it shrinks
            return np.array(Image.fromarray(image).resize(self.canvas, Image.Resampling.BICUBIC))
        if self.resize == "pad":
            return self._pad_and_scale(image)
        if self.scaled != self.original:
            averages = antialias and max(self.scaled) < max(self.original)
            image = cv2.resize(image, self.scaled, interpolation=cv2.INTER_AREA if averages else cv2.INTER_LINEAR)
        (left, top), (right, bottom) = self.offset, np.subtract(self.canvas, self.scaled) - self.offset
        return cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(PAD_VALUE,) * 3)

    def _pad_and_scale(self, image: np.ndarray) -> np.ndarray:
        """Pad to a square, blur as much as shrinking needs, and scale bilinearly."""
        if max(self.original) > _MOST_SHRINKING * self.canvas[0]:
            image = Letterbox.fit(image, _MOST_SHRINKING * self.canvas[0], False, stride=1).apply(image)
        height, width = image.shape[:2]
        side = max(height, width)
        square = cv2.copyMakeBorder(image, 0, side - height, 0, side - width, cv2.BORDER_CONSTANT, value=(0, 0, 0))
        if (sigma := (side / self.canvas[0] - 1) / 2) > 0:
            kernel = cv2.getGaussianKernel(2 * math.ceil(3 * sigma) + 1, sigma)
            square = cv2.sepFilter2D(square, -1, kernel, kernel)
        return cv2.resize(square, self.canvas, interpolation=cv2.INTER_LINEAR)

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
