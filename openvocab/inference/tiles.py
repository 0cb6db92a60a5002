"""Large images: overlapping tiles, and merging what was found in them and in the whole image.

A view is a tile or the whole image. Its window is the part of the image that it shows, as xyxy.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from openvocab.errors import UserError
from openvocab.inference.candidates import suppress_on_host
from openvocab.inference.masks import compact_masks, crop_bounds
from openvocab.media.detections import ImageDetections

if TYPE_CHECKING:
    from supervision import CompactMask

MIN_TILE = 64
OVERLAP = 0.2  # the least share of a tile's side that it has in common with the next
_SAME_OBJECT_IOU = 0.5  # between two views' boxes, within the part of the image that both show
_CUT_MARGIN = 0.01  # a box that ends this near to a tile's edge, as a share of the tile, may go on beyond it
_LEAST_SCORE_SHARE = 0.4  # a detection with less of an object's best score does not change its box


class Tiles(NamedTuple):
    """An (H, W, 3) image, and the (T, 4) int xyxy windows of its tiles, which all have one shape."""

    image: np.ndarray
    windows: np.ndarray

    @classmethod
    def cover(cls, image: np.ndarray, side: int) -> "Tiles":
        """Spread as few tiles evenly over an image as overlap by `OVERLAP`. None reaches beyond it."""
        height, width = image.shape[:2]
        corners = np.array([(x, y) for y in _starts(height, side) for x in _starts(width, side)])
        return cls(image, np.column_stack([corners, corners + np.minimum(side, (width, height))]))

    def crops(self) -> list[np.ndarray]:
        """Give each tile's pixels, which are not copied."""
        return [self.image[top:bottom, left:right] for left, top, right, bottom in self.windows]


def _starts(length: int, side: int) -> np.ndarray:
    spare = max(0, length - side)
    return np.linspace(0, spare, 1 + math.ceil(spare / (side * (1 - OVERLAP)))).round().astype(int)


def check_tile(side: int) -> None:
    """Refuse what can't be a tile's side."""
    if not isinstance(side, int | np.integer) or side < MIN_TILE:
        raise UserError(f"The tile size is {side!r}. Give a tile's side in pixels, at least {MIN_TILE}, such as 640.")


def merge_views(
    views: Sequence[ImageDetections], windows: np.ndarray, nms_iou: float, agnostic: bool, limit: int | None
) -> ImageDetections:
    """Give an image's detections, with one for each object that several views show, whole or in part.

    views: the detections of the whole image and then of each tile, in the view's own pixels.
    windows: (V, 4) of those views.
    nms_iou, agnostic: for NMS on the merged boxes. With `agnostic`, pieces of different classes are merged too.
    limit: the most detections, if there is a limit.
    """
    scores = np.concatenate([view.scores for view in views])
    if not len(scores):
        return views[0]
    labels = np.concatenate([view.labels for view in views])
    classes = np.zeros_like(labels) if agnostic else labels
    objects = _Grouping(views, windows, scores, classes).objects()
    best, boxes = np.array([each.best for each in objects]), np.array([each.box for each in objects], np.float32)
    kept = suppress_on_host(boxes, scores[best], classes[best], nms_iou)[:limit]
    pieces = [objects[at].pieces for at in kept]
    masks = None if views[0].masks is None else _merged_masks(views, windows, pieces, boxes[kept])
    return ImageDetections(boxes[kept], scores[best[kept]], labels[[own[0] for own in pieces]], masks)


class _Object(NamedTuple):
    """Detections of one object, by their rows among those of all views.

    best: the one that gives the score.
    pieces: those whose union is the object. The first gives the class, since a cut part may look like another.
    box: (4,) around the pieces.
    """

    best: int
    pieces: list[int]
    box: np.ndarray


class _Grouping:
    """Gathers the detections of all views into objects. An object has at most one from each view.

    views, windows: as for `merge_views`.
    scores, classes: (N,) of all views' detections in a row. Only those of one class are merged.
    """

    def __init__(
        self, views: Sequence[ImageDetections], windows: np.ndarray, scores: np.ndarray, classes: np.ndarray
    ) -> None:
        counts = np.array([len(view.scores) for view in views])
        self.windows, self.scores, self.classes = windows, scores, classes
        self.views = np.repeat(np.arange(len(views)), counts)
        self.boxes = np.concatenate([view.boxes for view in views]) + np.tile(windows[self.views, :2], 2)
        self.rows_of_view = np.split(np.arange(len(scores)), counts.cumsum()[:-1])
        self.margin = _CUT_MARGIN * (windows[-1, 2:] - windows[-1, :2]).max()
        self.is_free = np.ones(len(scores), bool)

    def objects(self) -> list[_Object]:
        """Give the objects, best first."""
        order = np.argsort(-self.scores, kind="stable").tolist()
        return [self._grow(row) for row in order if self.is_free[row]]

    def _grow(self, best: int) -> _Object:
        """Take other views' detections of the same object. While its box is cut, they complete it."""
        self.is_free[best] = False
        pieces, box, seen = [best], self.boxes[best], self.windows[self.views[best]]
        unused_views = np.arange(len(self.windows)) != self.views[best]
        while (row := self._best_match(box, seen, self.classes[best], unused_views)) is not None:
            self.is_free[row] = unused_views[self.views[row]] = False
            if self.scores[row] < _LEAST_SCORE_SHARE * self.scores[best]:
                continue
            window = self.windows[self.views[row]]
            is_cut, is_piece = self._is_cut(box, seen), self._is_cut(self.boxes[row], window)
            if is_piece and (is_cut or len(pieces) > 1):  # three pieces of four give the box, but not the mask
                pieces, box, seen = [*pieces, row], _enclosing(box, self.boxes[row]), _enclosing(seen, window)
            elif is_cut:
                pieces, box, seen = [row], self.boxes[row], window
        return _Object(best, pieces, box)

    def _is_cut(self, box: np.ndarray, window: np.ndarray) -> bool:
        """Tell whether a box reaches an edge of the window that is not the image's own."""
        return bool(((np.abs(box - window) < self.margin) & (window != self.windows[0])).any())

    def _best_match(self, box: np.ndarray, seen: np.ndarray, label: int, unused_views: np.ndarray) -> int | None:
        """Find the best free detection that agrees with a box where both were in view.

        seen: the window in which the box was found.
        unused_views: (V,) whether to look in each view.
        """
        near = np.flatnonzero(unused_views & (_area(_intersection(box, self.windows)) > 0))
        if not len(near):
            return None
        rows = np.concatenate([self.rows_of_view[view] for view in near])
        rows = rows[self.is_free[rows] & (self.classes[rows] == label)]
        if not len(rows):
            return None
        ours, theirs = _intersection(box, self.windows[self.views[rows]]), self.boxes[rows]
        if self._is_cut(box, seen):
            theirs = _intersection(theirs, seen)
        shared = _area(_intersection(ours, theirs))
        rows = rows[shared > _SAME_OBJECT_IOU * (_area(ours) + _area(theirs) - shared)]
        return int(rows[self.scores[rows].argmax()]) if len(rows) else None


def _intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    starts, stops = np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    return np.concatenate([starts, np.maximum(starts, stops)], -1)


def _enclosing(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.concatenate([np.minimum(first[:2], second[:2]), np.maximum(first[2:], second[2:])])


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _merged_masks(
    views: Sequence[ImageDetections], windows: np.ndarray, pieces: list[list[int]], boxes: np.ndarray
) -> "CompactMask":
    """Give each object's mask in the whole image. Only those of several pieces are decoded, one at a time.

    pieces, boxes: of each `_Object`.
    """
    from supervision import CompactMask

    width, height = windows[0, 2:].tolist()
    masks = CompactMask.merge(
        [
            cast(CompactMask, view.masks).with_offset(left, top, (height, width))
            for view, (left, top) in zip(views, windows[:, :2].tolist(), strict=True)
        ]
    )
    joined = np.flatnonzero([len(rows) > 1 for rows in pieces])
    starts, stops = crop_bounds(boxes[joined])

    def union(index: int) -> np.ndarray:
        # With a border, since rounding a box to float32 can move its bounds by a pixel.
        canvas = np.zeros((stops[index] - starts[index] + 2)[::-1], bool)
        for row in pieces[joined[index]]:
            piece, (left, top) = masks.crop(row), masks.offsets[row] - starts[index] + 1
            canvas[top : top + piece.shape[0], left : left + piece.shape[1]] |= piece
        return canvas[1:-1, 1:-1]

    rows = np.array([own[0] for own in pieces])
    rows[joined] = len(masks) + np.arange(len(joined))
    return CompactMask.merge([masks, compact_masks(union, boxes[joined], (width, height))])[rows.tolist()]
