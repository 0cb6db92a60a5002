"""Which detections were right and which objects were missed, and the threshold that balances the two."""

from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from openvocab.data.results import Results
from openvocab.data.table import AnnotationTable

_IOU = 0.5


class Matches(NamedTuple):
    """How detections and annotations were paired.

    right, wrong: (detections,) booleans. A detection on a crowd is neither.
    found_at: (regions,) the score at which each is found: 0 if never, and infinity for a crowd.
    """

    right: np.ndarray
    wrong: np.ndarray
    found_at: np.ndarray


def match(table: AnnotationTable, results: Results) -> Matches:
    """Pair detections with objects as COCO does at IoU 0.5.

    Best first, each detection takes the free object of its class that it overlaps most.
    """
    crowd = table.regions["crowd"].to_numpy()
    right, wrong = np.zeros(len(results.rows), bool), np.ones(len(results.rows), bool)
    found_at = np.where(crowd, np.inf, 0)
    order = np.lexsort((-results.scores, results.rows))
    for row, own in enumerate(np.split(order, results.rows[order].searchsorted(np.arange(1, len(table))))):
        span = table.region_slice(row)
        if not len(own) or span.start == span.stop:
            continue
        overlaps = rle.iou(results.boxes[own].astype(float), table.boxes[span].copy(), crowd[span].tolist())
        overlaps *= (results.labels[own, None] == table.labels[span]) & (overlaps >= _IOU)
        for detection, overlap in zip(own[overlaps.any(1)], overlaps[overlaps.any(1)], strict=True):
            if (free := overlap * (found_at[span] == 0)).any():
                found_at[span.start + free.argmax()], right[detection] = results.scores[detection], True
            wrong[detection] = not right[detection] and not overlap[crowd[span]].any()
    return Matches(right, wrong, found_at)


def best_threshold(scores: np.ndarray, matches: Matches) -> dict[str, float]:
    """Find the lowest score that is kept where F1 is highest, with that F1, the precision and the recall."""
    order = np.argsort(-scores, kind="stable")
    right, wrong = matches.right[order].cumsum(), matches.wrong[order].cumsum()
    objects = np.isfinite(matches.found_at).sum()
    if not right.any():
        return {"threshold": 0.0, "F1": 0.0, "precision": 0.0, "recall": 0.0}
    ends_a_tie = np.append(np.diff(scores[order]) < 0, True)
    f1 = 2 * right / (right + wrong + objects) * ends_a_tie
    at = f1.argmax()
    values = scores[order[at]], f1[at], right[at] / (right[at] + wrong[at]), right[at] / objects
    return dict(zip(("threshold", "F1", "precision", "recall"), map(float, values), strict=True))
