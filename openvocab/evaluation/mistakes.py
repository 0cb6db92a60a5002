"""Which detections are right, what is wrong with the others, and the threshold that balances misses against them."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from openvocab.data.results import Results
from openvocab.data.table import AnnotationTable

NO_OBJECT = -1
_MATCH_IOU, _BACKGROUND_IOU = 0.5, 0.1
_THRESHOLDS = np.arange(1, 1000) / 1000


class Kind(IntEnum):
    """What a detection is. The kinds of false positives follow TIDE (Bolya et al., 2020).

    RIGHT: the best detection of an object, with its class and an IoU of at least 0.5.
    IGNORED: on a crowd or a difficult object, or of a class that a federated dataset does not label in that image.
    DUPLICATE: would be right, but a better detection has the object.
    WRONG_CLASS: has an IoU of at least 0.5 with an object of another class.
    LOOSE_BOX: its highest IoU with an object of any class is from 0.1 to 0.5.
    BACKGROUND: has an IoU under 0.1 with every object.
    """

    RIGHT = 0
    IGNORED = 1
    DUPLICATE = 2
    WRONG_CLASS = 3
    LOOSE_BOX = 4
    BACKGROUND = 5


class Matches(NamedTuple):
    """How N detections were paired with a table's regions.

    kinds: (N,) each one's `Kind`.
    objects: (N,) the region that each one is on, rightly or not, or `NO_OBJECT`.
    """

    kinds: np.ndarray
    objects: np.ndarray

    @property
    def right(self) -> np.ndarray:
        """(N,) whether each is a true positive."""
        return self.kinds == Kind.RIGHT

    @property
    def wrong(self) -> np.ndarray:
        """(N,) whether each is a false positive."""
        return self.kinds > Kind.IGNORED


class Counts(NamedTuple):
    """How many objects there are, and how many detections are right and wrong: numbers, or arrays of one shape."""

    objects: np.ndarray
    right: np.ndarray
    wrong: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        """The share of the detections that are right, or 0 without detections."""
        return self.right / np.maximum(self.right + self.wrong, 1)

    @property
    def recall(self) -> np.ndarray:
        """The share of the objects that are found, or 0 without objects."""
        return self.right / np.maximum(self.objects, 1)

    @property
    def f1(self) -> np.ndarray:
        """The harmonic mean of precision and recall."""
        return 2 * self.right / np.maximum(self.objects + self.right + self.wrong, 1)


class ThresholdCurve(NamedTuple):
    """thresholds: (T,) rising. counts: (T,) of the detections that score above each."""

    thresholds: np.ndarray
    counts: Counts

    def best_threshold(self) -> float:
        """Give the middle one of the thresholds with the highest F1, so that rounding a score changes the least."""
        best = np.flatnonzero(self.counts.f1 == self.counts.f1.max())
        return float(self.thresholds[best[len(best) // 2]])


def is_object(table: AnnotationTable) -> np.ndarray:
    """Tell for each region whether it is there to be found, and is not a crowd or difficult."""
    return ~table.regions["crowd"].to_numpy()


def match(table: AnnotationTable, results: Results) -> Matches:
    """Pair detections with objects as COCO does at IoU 0.5, and sort the rest by their mistake.

    Best first, each detection takes the free object of its class that it overlaps most.
    """
    kinds, objects = np.full(len(results.rows), Kind.BACKGROUND), np.full(len(results.rows), NO_OBJECT)
    countable = is_object(table)
    crowd = ~countable & ~table.regions["difficult"].to_numpy()
    order = np.lexsort((-results.scores, results.rows))
    for row, own in enumerate(np.split(order, results.rows[order].searchsorted(np.arange(1, len(table))))):
        span = table.region_slice(row)
        if len(own) and span.start < span.stop:
            ious = rle.iou(results.boxes[own].astype(float), table.boxes[span].copy(), crowd[span].tolist())
            found = _match_image(ious, results.labels[own, None] == table.labels[span], countable[span])
            kinds[own] = found.kinds
            objects[own] = np.where(found.objects == NO_OBJECT, NO_OBJECT, span.start + found.objects)
        if table.kind == "federated":
            absent, partial = (table.images[name][row].as_py() or [] for name in ("absent", "partial"))
            is_labelled = np.isin(results.labels[own], np.setdiff1d([*table.labels[span], *absent], partial))
            kinds[own[~is_labelled & (kinds[own] != Kind.RIGHT)]] = Kind.IGNORED
    return Matches(kinds, objects)


def _match_image(ious: np.ndarray, same_class: np.ndarray, countable: np.ndarray) -> Matches:
    """Match one image's N detections, best first, with its R regions.

    ious, same_class: (N, R).
    countable: (R,) from `is_object`.
    """
    with_objects = ious * countable
    highest = with_objects.max(1)
    kinds = np.select(
        [highest >= _MATCH_IOU, highest >= _BACKGROUND_IOU], [Kind.WRONG_CLASS, Kind.LOOSE_BOX], Kind.BACKGROUND
    )
    objects = np.where(kinds == Kind.BACKGROUND, NO_OBJECT, with_objects.argmax(1))
    matching, is_free = ious * (same_class & (ious >= _MATCH_IOU)), countable.copy()
    for detection in np.flatnonzero(matching.any(1)):
        own = matching[detection]
        if own[is_free].any():
            kinds[detection], objects[detection] = Kind.RIGHT, (own * is_free).argmax()
            is_free[objects[detection]] = False
        elif own[~countable].any():
            kinds[detection], objects[detection] = Kind.IGNORED, NO_OBJECT
        else:
            kinds[detection], objects[detection] = Kind.DUPLICATE, own.argmax()
    return Matches(kinds, objects)


def threshold_curve(table: AnnotationTable, scores: np.ndarray, matches: Matches) -> ThresholdCurve:
    """Count the detections at each threshold from 0.001 to 0.999. A match does not depend on worse detections."""
    as_compared = _THRESHOLDS.astype(np.float32)
    right, wrong = (
        chosen.sum() - np.sort(scores[chosen]).searchsorted(as_compared, "right")
        for chosen in (matches.right, matches.wrong)
    )
    return ThresholdCurve(_THRESHOLDS, Counts(np.full_like(right, is_object(table).sum()), right, wrong))


def count_by_class(table: AnnotationTable, results: Results, matches: Matches) -> Counts:
    """Give (classes,) counts."""
    labels = table.labels[is_object(table)], results.labels[matches.right], results.labels[matches.wrong]
    return Counts(*(np.bincount(each, minlength=len(table.names)) for each in labels))


def undetected_objects(table: AnnotationTable, matches: Matches) -> np.ndarray:
    """Give the regions of the objects that have neither a right detection nor one of a wrong class."""
    detected = matches.objects[matches.right | (matches.kinds == Kind.WRONG_CLASS)]
    return np.setdiff1d(np.flatnonzero(is_object(table)), detected)


def confusion_matrix(table: AnnotationTable, results: Results, matches: Matches, shown: np.ndarray) -> np.ndarray:
    """Count detections by their object's class (the row) and their own (the column).

    shown: (S,) the classes that get a row and a column.

    Gives (S + 2, S + 2) counts. Index S stands for all classes that are not shown. The last row has the
    duplicates, loose boxes and background, and the last column has the `undetected_objects`.
    """
    others, last = len(shown), len(shown) + 1
    places = np.full(len(table.names), others)
    places[shown] = np.arange(len(shown))
    on_object = matches.right | (matches.kinds == Kind.WRONG_CLASS)
    matrix = np.zeros((last + 1, last + 1), int)
    np.add.at(matrix, (places[table.labels[matches.objects[on_object]]], places[results.labels[on_object]]), 1)
    np.add.at(matrix, (last, places[results.labels[matches.wrong & ~on_object]]), 1)
    np.add.at(matrix, (places[table.labels[undetected_objects(table, matches)]], last), 1)
    return matrix
