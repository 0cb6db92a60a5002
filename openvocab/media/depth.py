"""Bringing deep and float images to 8 bits."""

import numpy as np

_SENSOR_BITS = (8, 10, 12, 14, 16)
_BRIGHTEST_UNIT_FLOAT = 2.0  # resizing and HDR overshoot 1


def to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Scale an image of any number type to uint8, by the range that its values show.

    Cameras store 10, 12 or 14 bits in 16 and don't say so: integers get the least of these depths that holds them.
    Floats run from 0 to 1, or from 0 to 255. Anything else is stretched from its least value to its greatest.
    """
    if pixels.dtype == np.uint8:
        return pixels
    is_float = pixels.dtype.kind == "f"
    if is_float:
        pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
    low, high = float(pixels.min()), float(pixels.max())
    if not is_float and low >= 0 and high < 2**16:
        bits = next(bits for bits in _SENSOR_BITS if high < 2**bits)
        return (pixels >> (bits - 8)).astype(np.uint8)
    if is_float and low > -0.5 and high <= 255:
        low, high = 0, (1 if high <= _BRIGHTEST_UNIT_FLOAT else 255)
    scaled = (pixels.astype(np.float32) - low) * (255 / (high - low or 1))
    return scaled.round().clip(0, 255).astype(np.uint8)
