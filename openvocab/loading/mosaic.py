"""Mosaic, random scale and translation in one pass: each tile is scaled straight into the output."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from openvocab.inference.info import Resize
from openvocab.inference.letterbox import pad_value

_MIN_SIDE, _MIN_VISIBLE_SHARE, _MAX_ASPECT = 2, 0.1, 100


class Span(NamedTuple):
    """Where a tile went along one axis, in output pixels. A fraction f of its image lands at `origin + extent * f`.

    canvas_start, canvas_stop: the mosaic, before it is cropped to the output.
    start, stop: the tile's pixels.
    """

    origin: float
    extent: float
    canvas_start: float
    canvas_stop: float
    start: int
    stop: int


class Placement(NamedTuple):
    """Where a tile went."""

    x: Span
    y: Span

    @property
    def area(self) -> tuple[int, int, int, int]:
        """xyxy of the tile's pixels in the output."""
        return self.x.start, self.y.start, self.x.stop, self.y.stop


def compose(
    images: Sequence[np.ndarray | None],
    size: int,
    scale: float,
    translate: float,
    random: np.random.Generator,
    resize: Resize = "letterbox",
) -> tuple[np.ndarray, list[Placement | None]]:
    """Lay one image in the middle, or four around a random point, and take a random square view.

    images: None leaves a tile empty.
    size: the side of the view, in pixels.
    scale: images are shown at 1 ± scale times the size at which their long side is `size`.
    translate: the view's largest shift, as a share of `size`.
    resize: see `Settings`. With "pad", a single image lies at the top left, and on black.
    Gives the (size, size, 3) pixels, and each tile's placement or None if it is out of view.
    """
    long_side = size * random.uniform(1 - scale, 1 + scale)
    middle = [size * (0.5 + random.uniform(-translate, translate)) for _ in "xy"]
    canvas_x, canvas_y = ((at - long_side, at + long_side) for at in middle)
    (x, y), anchors = middle, [(0.5, 0.5)]
    if resize == "pad":
        (x, y), anchors = (at - long_side / 2 for at in middle), [(0, 0)]
    if len(images) == 4:
        x, y = (at + long_side * random.uniform(-0.5, 0.5) for at in middle)
        anchors = [(1, 1), (0, 1), (1, 0), (0, 0)]

    pixels = np.full((size, size, 3), pad_value(resize), np.uint8)
    placements: list[Placement | None] = [None] * len(images)
    for at, (image, (anchor_x, anchor_y)) in enumerate(zip(images, anchors, strict=True)):
        if image is None:
            continue
        height, width = image.shape[:2]
        zoom = long_side / max(height, width)
        across = _crop(width, zoom, x - anchor_x * width * zoom, canvas_x, size)
        down = _crop(height, zoom, y - anchor_y * height * zoom, canvas_y, size)
        if across and down:
            (columns, span_x), (rows, span_y) = across, down
            target = pixels[span_y.start : span_y.stop, span_x.start : span_x.stop]
            cv2.resize(image[rows, columns], target.shape[1::-1], target)
            placements[at] = Placement(span_x, span_y)
    return pixels, placements


def _crop(length: int, zoom: float, origin: float, canvas: tuple[float, float], size: int) -> tuple[slice, Span] | None:
    """Along one axis, which of an image's `length` pixels are in view, and where they go. None if none is."""
    start, stop = round(max(origin, canvas[0], 0)), round(min(origin + length * zoom, canvas[1], size))
    source_start, source_stop = max(round((start - origin) / zoom), 0), min(round((stop - origin) / zoom), length)
    if stop <= start or source_stop <= source_start:
        return None
    # Both ranges were rounded to pixels. Labels must follow the map that is really applied.
    zoom = (stop - start) / (source_stop - source_start)
    return slice(source_start, source_stop), Span(start - source_start * zoom, length * zoom, *canvas, start, stop)


def move_boxes(
    corners: np.ndarray, owners: np.ndarray, placements: Sequence[Placement]
) -> tuple[np.ndarray, np.ndarray]:
    """Take the boxes of all tiles to where the tiles went.

    corners: (N, 2, 2) the top left and the bottom right (x, y), as fractions of the box's image.
    owners: (N,) each box's index in `placements`.
    Gives (N, 4) xyxy in output pixels, and (N,) which are worth keeping.
    """
    spans = np.array([(*x, *y) for x, y in placements]).reshape(-1, 1, 2, len(Span._fields))
    origin, extent, canvas_start, canvas_stop, start, stop = spans[owners].transpose(3, 0, 1, 2)
    whole = (corners.clip(0, 1) * extent + origin).clip(canvas_start, canvas_stop)
    visible = whole.clip(start, stop)
    (whole_width, whole_height), (width, height) = (whole[:, 1] - whole[:, 0]).T, (visible[:, 1] - visible[:, 0]).T
    short, long = np.minimum(width, height), np.maximum(width, height)
    in_view = width * height > _MIN_VISIBLE_SHARE * whole_width * whole_height
    return visible.reshape(-1, 4), in_view & (short > _MIN_SIDE) & (long < _MAX_ASPECT * short)


def mirror_boxes(boxes: np.ndarray, width: int) -> np.ndarray:
    """Give (N, 4) xyxy boxes as they lie after a horizontal flip of an image of this width."""
    mirrored = boxes.copy()
    mirrored[:, 0::2] = width - boxes[:, 2::-2]
    return mirrored
