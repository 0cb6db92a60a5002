"""A network's candidates, and the choice of detections among them. The arrays are NumPy's or PyTorch's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cv2
import numpy as np

MAX_CANDIDATES = 30_000  # an image's best, which go to NMS
_SAMPLING_STEP = 31

Array = Any
Suppress = Callable[[Array, Array, Array, float], Array]


class Candidates(NamedTuple):
    """N pairs of a place and a prompt, from all images of a batch. N may be 0.

    images: (N,) each one's index in the batch.
    labels: (N,) its prompt's index.
    scores: (N,) from 0 to 1.
    boxes: (N, 4) xyxy in input pixels.
    coefficients: (N, C), and prototypes: (B, C, h, w). A mask is the sigmoid of their product. None without masks.
    """

    images: Array
    labels: Array
    scores: Array
    boxes: Array
    coefficients: Array = None
    prototypes: Array = None

    def take(self, rows: Array) -> "Candidates":
        """Give the candidates at these indices, or where this mask is true."""
        coefficients = None if self.coefficients is None else self.coefficients[rows]
        images, labels, scores, boxes = (column[rows] for column in self[:4])
        return Candidates(images, labels, scores, boxes, coefficients, self.prototypes)


class DenseCandidates(NamedTuple):
    """Each of B images' best K pairs of a place and a prompt, in falling order of score.

    K is the count that was asked for, or the number of pairs if that is less, so it depends on shapes alone.

    labels: (B, K) int64, each one's prompt's index.
    scores: (B, K) float32. 0 marks a pair that does not pass the threshold; its other fields are valid but unused.
    boxes: (B, K, 4) float32 xyxy in input pixels.
    coefficients: (B, K, C), and prototypes: (B, C, h, w), as in `Candidates`. None without masks.
    """

    labels: Array
    scores: Array
    boxes: Array
    coefficients: Array = None
    prototypes: Array = None


class Selection(NamedTuple):
    """The rules by which an image's detections are chosen among its candidates.

    classes: (P,) each prompt's class, which becomes the label, or -1 to ignore the prompt.
    score_thr: detections score above it.
    nms_iou: a box that overlaps a better one of its class by more is dropped.
    limit: the most detections for an image.
    agnostic: whether NMS takes all boxes for one class.
    class_thresholds: (C,) float32 what each class's scores must exceed, where they differ. `score_thr` is the lowest.
    """

    classes: Array
    score_thr: float
    nms_iou: float
    limit: int
    agnostic: bool = False
    class_thresholds: Array = None


def select(candidates: Candidates, suppress: Suppress, iou: float, limit: int, agnostic: bool = False) -> Candidates:
    """One image's best `limit` after NMS, best first.

    suppress: from boxes, scores and labels in falling order of score, to the rising indices that per-class NMS keeps.
    iou, limit, agnostic: as in `Selection`.
    """
    if not len(candidates.scores):
        return candidates
    # No box is suppressed by a worse one, so NMS on the best few is exact as soon as it keeps enough.
    count = 4 * limit
    while True:
        best = _best(candidates, min(count, MAX_CANDIDATES))
        kept = suppress(best.boxes, best.scores, best.labels * 0 if agnostic else best.labels, iou)
        if len(kept) >= limit or count >= min(len(candidates.scores), MAX_CANDIDATES):
            return best.take(kept[:limit])
        count *= 3


def suppress_on_host(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, iou: float) -> np.ndarray:
    """Per-class NMS by OpenCV, as the `suppress` of `select`."""
    sizes = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1, dtype=np.float64)
    kept = []
    order = labels.argsort(stable=True)
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        kept.append(rows if len(rows) == 1 else rows[cv2.dnn.NMSBoxes(sizes[rows], scores[rows], 0, iou)])
    return np.sort(np.concatenate(kept))


def _best(candidates: Candidates, count: int) -> Candidates:
    """In falling order of score. A sample tells which need not be sorted at all."""
    if len(candidates.scores) > 4 * max(count, _SAMPLING_STEP):
        sample = candidates.scores[::_SAMPLING_STEP]
        likely = candidates.scores >= sample[(-sample).argsort()[2 * count // _SAMPLING_STEP]]
        if likely.sum() >= count:
            candidates = candidates.take(likely)
    return candidates.take((-candidates.scores).argsort(stable=True)[:count])
