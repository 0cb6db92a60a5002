"""The report's examples of each kind of mistake, with the truth beside the detections."""

from typing import NamedTuple

import cv2
import numpy as np

from openvocab.data.dataset import RegionTextDataset
from openvocab.data.results import Results
from openvocab.evaluation.comparison import draw_close_ups
from openvocab.evaluation.mistakes import NO_OBJECT, Kind, Matches, undetected_objects

_EXAMPLES = 6  # of each kind
_SIDE = 192  # about what a phone gives it, so that the labels keep their size


class Example(NamedTuple):
    """A mistake, seen from close.

    file: the image's name.
    label: the object's class, or None on the background.
    detections: the class and the score of each detection on it, best first.
    truth_jpeg, detections_jpeg: the two close-ups.
    """

    file: str
    label: str | None
    detections: list[tuple[str, float]]
    truth_jpeg: bytes
    detections_jpeg: bytes


class Mistakes(NamedTuple):
    """total: how many there are of a kind. examples: the worst of them."""

    total: int
    examples: list[Example]


def gather_mistakes(dataset: RegionTextDataset, results: Results, matches: Matches) -> dict[str, Mistakes]:
    """Give the most confident false positives by the name of their `Kind`, and the largest "UNDETECTED" objects."""
    table = dataset.table

    def example(row: int, regions: np.ndarray, found: Results) -> Example:
        found = found.take(np.argsort(-found.scores))
        left, right = (cv2.imencode(".jpg", each)[1] for each in draw_close_ups(dataset, row, regions, found, _SIDE))
        label = table.names[table.labels[regions[0]]] if len(regions) else None
        detections = [(table.names[at], score) for at, score in zip(found.labels, found.scores.tolist(), strict=True)]
        return Example(dataset.path(row).name, label, detections, left.tobytes(), right.tobytes())

    def of_object(region: int, detections: np.ndarray) -> Example:
        return example(table.regions["image"][region].as_py(), np.array([region]), results.take(detections))

    def of_detection(at: int) -> Example:
        """Show it with its object's right detection, if there is one."""
        if (region := int(matches.objects[at])) == NO_OBJECT:
            return example(int(results.rows[at]), np.zeros(0, int), results.take(np.array([at])))
        return of_object(region, np.append(np.flatnonzero(matches.right & (matches.objects == region)), at))

    mistakes = {}
    for kind in (Kind.WRONG_CLASS, Kind.DUPLICATE, Kind.LOOSE_BOX, Kind.BACKGROUND):
        wrong = np.flatnonzero(matches.kinds == kind)
        worst = wrong[np.argsort(-results.scores[wrong])][:_EXAMPLES]
        mistakes[kind.name] = Mistakes(len(wrong), [of_detection(at) for at in worst])
    missed = undetected_objects(table, matches)
    largest = missed[np.argsort(-table.boxes[missed, 2:].prod(1))][:_EXAMPLES].tolist()
    examples = [of_object(region, np.flatnonzero(matches.objects == region)[:2]) for region in largest]
    return mistakes | {"UNDETECTED": Mistakes(len(missed), examples)}
