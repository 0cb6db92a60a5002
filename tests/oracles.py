"""The official evaluators."""

import contextlib
import copy
import io
from collections import defaultdict
from unittest import mock

import lvis
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl"]


def coco_evaluation(path, results, iou_type="bbox", **settings):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(path)
        truth.dataset.setdefault("info", {})
        evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), iou_type)
        vars(evaluation.params).update(settings)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation


def lvis_metrics(path, results, iou_type="bbox", per_class=None):
    """per_class: for Fixed AP (Dave et al., 2021)."""
    if per_class:
        classes = defaultdict(list)
        for each in results:
            classes[each["category_id"]].append(each)
        results = [each for own in classes.values() for each in sorted(own, key=lambda one: -one["score"])[:per_class]]
    limit = -1 if per_class else 300
    with mock.patch.object(np, "float", float, create=True):
        truth = lvis.LVIS(str(path))
        evaluation = lvis.LVISEval(truth, lvis.LVISResults(truth, [dict(each) for each in results], limit), iou_type)
        evaluation.params.max_dets = limit
        evaluation.run()
    return {name: evaluation.results[name] for name in [*NAMES, "APr", "APc", "APf"]}
