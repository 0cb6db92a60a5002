"""Colour jitter as one matrix an image, which the device applies along with the conversion to RGB."""

import numpy as np

_BGR_TO_UNIT_RGB = np.eye(3)[::-1] / 255
_TO_GREY = np.full((3, 3), 1 / 3)
_QUARTER_TURN_ABOUT_GREY = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)


def colour_matrix(hsv: tuple[float, float, float], random: np.random.Generator) -> np.ndarray:
    """(3, 3) float32 that takes a row of BGR bytes to RGB in about [0, 1].

    hsv: the largest turn of hue as a share of the circle, and the largest relative changes of saturation and value.
    """
    hue, saturation, value = random.uniform(-1, 1, 3) * hsv
    turn = np.cos(2 * np.pi * hue) * (np.eye(3) - _TO_GREY) + np.sin(2 * np.pi * hue) * _QUARTER_TURN_ABOUT_GREY
    return (_BGR_TO_UNIT_RGB @ (_TO_GREY + (1 + saturation) * turn) * (1 + value)).astype(np.float32)
