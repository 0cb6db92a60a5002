"""Mosaic, random scale and translation in one pass: each tile is scaled straight into the output."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

PAD_VALUE = 114

_MIN_SIDE, _MIN_VISIBLE_SHARE, _MAX_ASPECT = 2, 0.1, 100


class Placement(NamedTuple):
    """Where a tile went. A point (x, y), as fractions of its image, lands at `origin + extent * (x, y)`.

    canvas: xyxy of the mosaic before it is cropped to the output.
    area: xyxy of the tile's pixels in the output.
    """

    origin: np.ndarray
    extent: np.ndarray
    canvas: np.ndarray
    area: np.ndarray

    def move_boxes(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """boxes: (N, 4) xyxy as fractions of the image. Gives them in output pixels, and which are worth keeping."""
        corners = (boxes.reshape(-1, 2, 2).clip(0, 1) * self.extent + self.origin).clip(
            self.canvas[:2], self.canvas[2:]
        )
        visible = corners.clip(self.area[:2], self.area[2:])
        whole, sides = corners[:, 1] - corners[:, 0], visible[:, 1] - visible[:, 0]
        short = sides.min(1)
        keep = (short > _MIN_SIDE) & (sides.prod(1) > _MIN_VISIBLE_SHARE * whole.prod(1))
        return visible.reshape(-1, 4), keep & (sides.max(1) < _MAX_ASPECT * short)


def compose(
    images: Sequence[np.ndarray | None], size: int, scale: float, translate: float, random: np.random.Generator
) -> tuple[np.ndarray, list[Placement | None]]:
    """Lay one image in the middle, or four around a random point, and take a random square view.

    images: None leaves a tile empty.
    scale: images are shown at 1 ± scale times the size at which their long side is `size`.
    translate: the view's largest shift, as a share of `size`.
    Gives the (size, size, 3) picture, and each tile's placement or None if it is out of view.
    """
    zoom = random.uniform(1 - scale, 1 + scale)
    middle = size * (0.5 + random.uniform(-translate, translate, 2))
    canvas = np.concatenate([middle - zoom * size, middle + zoom * size])
    meeting, anchors = middle, [(0.5, 0.5)]
    if len(images) == 4:
        meeting, anchors = middle + zoom * size * random.uniform(-0.5, 0.5, 2), [(1, 1), (0, 1), (1, 0), (0, 0)]

    picture = np.full((size, size, 3), PAD_VALUE, np.uint8)
    placements: list[Placement | None] = []
    for image, anchor in zip(images, anchors, strict=True):
        if image is None:
            placements.append(None)
            continue
        extent = np.array(image.shape[1::-1]) * (zoom * size / max(image.shape[:2]))
        placements.append(_paste(picture, image, meeting - extent * anchor, extent, canvas))
    return picture, placements


def _paste(
    picture: np.ndarray, image: np.ndarray, origin: np.ndarray, extent: np.ndarray, canvas: np.ndarray
) -> Placement | None:
    start = np.maximum(np.maximum(origin, canvas[:2]), 0).round().astype(int)
    stop = np.minimum(np.minimum(origin + extent, canvas[2:]), len(picture)).round().astype(int)
    shape = np.array(image.shape[1::-1])
    source_start, source_stop = (((edge - origin) / extent * shape).round().clip(0, shape) for edge in (start, stop))
    if (stop <= start).any() or (source_stop <= source_start).any():
        return None
    (x1, y1), (x2, y2) = source_start.astype(int), source_stop.astype(int)
    cv2.resize(image[y1:y2, x1:x2], (stop - start).tolist(), picture[start[1] : stop[1], start[0] : stop[0]])
    # Both rectangles were rounded to pixels. Labels must follow the map that was really applied.
    zoom = (stop - start) / (source_stop - source_start)
    return Placement(start - source_start * zoom, shape * zoom, canvas, np.concatenate([start, stop]))
