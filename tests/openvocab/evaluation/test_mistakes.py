import json

import numpy as np
import pytest

from openvocab.data.dataset import open_dataset
from openvocab.data.results import Results, write_results
from openvocab.data.table import AnnotationTable, Faults
from openvocab.evaluation.mistakes import Kind, confusion_matrix, count_by_class, match, threshold_curve
from tests import datasets
from tests.oracles import coco_evaluation

CAT, DOG, OX, CROWD = [0, 0, 10, 10], [20, 0, 10, 10], [40, 0, 10, 10], [60, 0, 40, 40]
DETECTIONS = [  # the image, the class, the box, and what it is
    (0, 0, CAT, Kind.RIGHT),
    (0, 0, CAT, Kind.DUPLICATE),
    (0, 0, [70, 10, 5, 5], Kind.IGNORED),
    (0, 1, DOG, Kind.RIGHT),
    (0, 0, DOG, Kind.WRONG_CLASS),
    (0, 2, [40, 0, 10, 4], Kind.LOOSE_BOX),
    (0, 2, [49, 9, 10, 10], Kind.BACKGROUND),
    (1, 1, DOG, Kind.BACKGROUND),
]


def scene(kind="detection", **image_columns):
    regions = {"image": [0] * 4, "label": [0, 1, 2, 0], "box": np.array([CAT, DOG, OX, CROWD]), "crowd": [0, 0, 0, 1]}
    images = {"file": ["a", "b"], "width": [99, 99], "height": [99, 99]} | image_columns
    table = AnnotationTable.build("", kind, {"name": ["cat", "dog", "ox"]}, images, regions, Faults())
    rows, labels, boxes, _ = map(np.array, zip(*DETECTIONS, strict=True))
    return table, Results(rows, labels, np.arange(9, 1, -1, dtype=np.float32) / 10, boxes)


def test_each_kind_of_mistake_is_told_apart_and_counted():
    table, results = scene()
    matches = match(table, results)
    assert matches.kinds.tolist() == [each[-1] for each in DETECTIONS]
    assert matches.objects.tolist() == [0, 0, -1, 1, 1, 2, -1, -1]
    assert np.array(count_by_class(table, results, matches)).tolist() == [[1, 1, 1], [1, 1, 0], [2, 1, 2]]
    expected = [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 1], [1, 1, 2, 0]]  # cat, dog, the others, and none
    assert confusion_matrix(table, results, matches, np.array([0, 1])).tolist() == expected


def test_the_best_threshold_lies_midway_between_the_last_score_kept_and_the_next():
    table, results = scene()
    curve = threshold_curve(table, results.scores, match(table, results))
    assert (curve.best_threshold(), curve.counts.f1.max()) == pytest.approx((0.55, 2 / 3))


def test_a_class_that_a_federated_image_does_not_label_is_not_wrong():
    kinds = match(*scene("federated", absent=[[], [0]], partial=[[2], []])).kinds
    assert kinds.tolist() == [each[-1] for each in DETECTIONS[:5]] + [Kind.IGNORED] * 3


def test_the_right_detections_are_those_of_pycocotools(tmp_path):
    path = datasets.write_json(tmp_path / "a.json", datasets.detection(tmp_path / "images", ["cat", "dog"], count=6))
    table, random = open_dataset(path).table, np.random.default_rng(0)
    near = random.integers(0, len(table.boxes), 90)
    boxes = table.boxes[near] + random.uniform(0, 8, (90, 4))
    results = Results(table.regions["image"].to_numpy()[near], random.integers(0, 2, 90), random.random(90), boxes)
    write_results(tmp_path / "results.json", results, table)
    official = coco_evaluation(path, json.loads((tmp_path / "results.json").read_text()), areaRng=[[0, 1e10]] * 4)
    right = {at - 1 for each in official.evalImgs if each for at in np.compress(each["dtMatches"][0], each["dtIds"])}
    assert len(right) > 10
    assert set(np.flatnonzero(match(table, results).right)) == right
