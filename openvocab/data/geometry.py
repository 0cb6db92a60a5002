"""The upright boxes around polygons and rotated shapes."""

import math
from collections.abc import Sequence

Box = tuple[float, float, float, float]  # xywh in pixels


def polygon_box(points: Sequence[float]) -> Box:
    """Give the box around a polygon of x, y, x, y and so on."""
    xs, ys = points[0::2], points[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def rotated_box(box: Box, degrees: float, ellipse: bool = False) -> Box:
    """Give the upright box around a box that is turned about its centre.

    ellipse: the shape is the ellipse inside `box`.
    """
    if not degrees:
        return box
    x, y, width, height = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    across, down = (width * cos, height * sin), (width * sin, height * cos)
    # Rounded, so that a quarter turn is exact.
    new_width, new_height = (round(math.hypot(*sides) if ellipse else sum(sides), 9) for sides in (across, down))
    return x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height
