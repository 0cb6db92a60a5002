"""Bringing deep and float images to 8 bits."""

import numpy as np

_SENSOR_BITS = (8, 10, 12, 14, 16)
_BRIGHTEST_UNIT_FLOAT = 2.0  # resizing and HDR overshoot 1
_SAMPLED_SIDE = 256
_VALUES_PER_OUTLIER = 1000
_NO_DATA_RATIO = 8  # 65,535 is a marker in 12-bit data, and may be white in deeper data


def to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Scale an image of any number type to uint8, by the range that its values show.

    Cameras store 10, 12 or 14 bits in 16 and don't say so: integers get the least of these depths that holds them.
    Floats run from 0 to 1, or from 0 to 255. Anything else is stretched over its range. Outliers and no-data values
    don't count towards the range, and are clipped to it.

    pixels: (height, width) or (height, width, channels).
    """
    if pixels.dtype == np.uint8:
        return pixels
    is_float = pixels.dtype.kind == "f"
    low, high = _value_range(pixels)
    if not is_float and low >= 0 and high < 2**16:
        bits = next(bits for bits in _SENSOR_BITS if high < 2**bits)
        return (pixels >> (bits - 8)).clip(0, 255).astype(np.uint8)
    if is_float and low > -0.5 and high <= 255:
        low, high = 0, (1 if high <= _BRIGHTEST_UNIT_FLOAT else 255)
    if is_float:
        pixels = np.nan_to_num(pixels, nan=low, posinf=low, neginf=low)
    scaled = (pixels.clip(low, high).astype(np.float32) - low) * (255 / (high - low or 1))
    return scaled.round().clip(0, 255).astype(np.uint8)


def _value_range(pixels: np.ndarray) -> tuple[float, float]:
    """Find the least and the greatest value that belong to the scene."""
    rows, columns = (max(1, side // _SAMPLED_SIDE) for side in pixels.shape[:2])
    sample = pixels[::rows, ::columns]
    values, channels = sample[np.isfinite(sample)], pixels[0, 0].size
    low, high = _trimmed_range(values, channels)
    if low == high:  # on a flat background, the outliers are all there is to see
        finite = pixels[np.isfinite(pixels)]
        return (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    # A no-data value may fill much of the image. It is a single value, far from all others.
    inner_low, inner_high = _trimmed_range(values[(values > low) & (values < high)], channels)
    if inner_low < inner_high:
        if low < 0 and inner_low - low > inner_high - inner_low:
            low = inner_low
        if high - inner_high > _NO_DATA_RATIO * (inner_high - min(inner_low, 0)):
            high = inner_high
    return low, high


def _trimmed_range(values: np.ndarray, channels: int) -> tuple[float, float]:
    """Give the range without a thousandth of the values, and at least one pixel's, at each end."""
    trimmed = max(channels, values.size // _VALUES_PER_OUTLIER)
    if values.size <= 2 * trimmed:
        return 0, 0
    ordered = np.sort(values)
    return float(ordered[trimmed]), float(ordered[-1 - trimmed])
