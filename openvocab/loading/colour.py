"""Colour jitter as one matrix per image, which the device applies along with the conversion to RGB."""

import math

import numpy as np

_BGR_TO_UNIT_RGB = np.eye(3)[::-1] / 255
_TO_GREY = np.full((3, 3), 1 / 3)
_QUARTER_TURN_ABOUT_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
# Every jitter is a weighted sum of these three.
_BASIS = _BGR_TO_UNIT_RGB @ np.stack([_TO_GREY, np.eye(3) - _TO_GREY, _QUARTER_TURN_ABOUT_GREY])


def colour_matrix(hsv: tuple[float, float, float], random: np.random.Generator) -> np.ndarray:
    """Draw a colour jitter: a (3, 3) float32 matrix that takes a row of BGR bytes to RGB in about [0, 1].

    hsv: the largest turn of hue as a share of the circle, and the largest relative changes of saturation and value.
    """
    hue, saturation, value = (limit * random.uniform(-1, 1) for limit in hsv)
    angle, chroma = 2 * math.pi * hue, (1 + saturation) * (1 + value)
    weights = [1 + value, chroma * math.cos(angle), chroma * math.sin(angle)]
    return np.dot(weights, _BASIS.reshape(3, 9)).reshape(3, 3).astype(np.float32)
