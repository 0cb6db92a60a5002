import json
from dataclasses import replace

import numpy as np
import pytest
from pycocotools import mask as rle

from openvocab.data.results import Results
from openvocab.evaluation.protocols import PROTOCOLS
from openvocab.files import class_list
from tests.datasets import write_json
from tests.oracles import NAMES, coco_evaluation, lvis_metrics
from tests.shared import shared


@pytest.fixture
def scored(cli, tmp_path):
    def run(results, data, *options):
        status, _, errors = cli(
            "score", write_json(tmp_path / "r.json", results), data, "--out", tmp_path / "m.json", *options
        )
        assert status == 0, errors
        return json.loads((tmp_path / "m.json").read_text())

    return run


def coco_example(iou_type):
    folder = shared("data/cocoapi")
    return next(folder.glob("instances*100.json")), json.loads(next(folder.glob(f"*fake{iou_type}*")).read_text())


def crowded(path, per_image, masks=False):
    """Jittered copies of the annotations under right and wrong classes, with tied scores and some empty boxes."""
    truth, random, results = json.loads(path.read_text()), np.random.default_rng(0), []
    for image in truth["images"]:
        own = [each for each in truth["annotations"] if each["image_id"] == image["id"]]
        classes = [each["category_id"] for each in own] + image.get("neg_category_ids", []) + [1, 2]
        for each in random.choice(own, per_image) if own else ():
            box = (each["bbox"] + random.normal(0, 0.1, 4) * np.tile(each["bbox"][2:], 2)).clip(0)
            box[2] *= random.random() > 0.02
            category = each["category_id"] if random.random() < 0.6 else int(random.choice(classes))
            result = {"image_id": image["id"], "category_id": category, "score": round(random.random(), 2)}
            if masks:
                (mask,) = rle.frPyObjects(box[None], image["height"], image["width"])
                results.append(result | {"segmentation": mask | {"counts": mask["counts"].decode()}})
            else:
                results.append(result | {"bbox": box.tolist()})
    return results


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_coco_equals_pycocotools(scored, iou_type):
    data, results = coco_example(iou_type)
    expected = json.loads(shared("data/cocoapi/expected_stats.json").read_text())[iou_type]
    names = ["mask_" * (iou_type == "segm") + name for name in NAMES]
    assert scored(results, data, "--iou-type", iou_type) == pytest.approx(
        dict(zip(names, expected, strict=False)), abs=1e-6
    )


def test_ov_coco_equals_pycocotools_on_each_group(scored):
    data = coco_example("bbox")[0]
    results, truth = crowded(data, 130), json.loads(data.read_text())
    ids = {category["name"]: category["id"] for category in truth["categories"]}
    base, novel = ([ids[name] for name in class_list(f"ov_coco_{group}")] for group in ("base", "novel"))
    expected = dict(zip(NAMES, coco_evaluation(data, results, catIds=base + novel).stats, strict=False))
    expected |= {
        f"AP50_{name}": coco_evaluation(data, results, catIds=own).stats[1]
        for name, own in (("base", base), ("novel", novel))
    }
    assert scored(results, data, "--protocol", "ov-coco") == pytest.approx(expected, abs=1e-6)


def test_proposals_equal_pycocotools(scored):
    data = coco_example("bbox")[0]
    results = crowded(data, 320)
    expected = coco_evaluation(data, results, useCats=0, maxDets=[1, 100, 300]).stats[8:]
    names = ["AR300", "ARs", "ARm", "ARl"]
    assert scored(results, data, "--protocol", "proposals") == pytest.approx(
        dict(zip(names, expected, strict=True)), abs=1e-6
    )


@pytest.mark.parametrize(
    ("protocol", "per_class", "iou_type"),
    [("lvis", None, "bbox"), ("lvis", None, "segm"), ("lvis-fixed", 10_000, "bbox"), ("lvis-fixed", 150, "segm")],
)
def test_lvis_equals_its_api(scored, monkeypatch, protocol, per_class, iou_type):
    monkeypatch.setitem(PROTOCOLS, protocol, replace(PROTOCOLS[protocol], per_class=per_class))
    data = shared("data/coco/annotations/lvis_v0.5_val.json")
    results = crowded(data, 500 if iou_type == "bbox" else 320, masks=iou_type == "segm")
    expected = lvis_metrics(data, results, iou_type, per_class)
    expected = {"mask_" * (iou_type == "segm") + name: value for name, value in expected.items()}
    assert scored(results, data, "--protocol", protocol, "--iou-type", iou_type) == pytest.approx(expected, abs=1e-6)


def test_cutting_in_parts_equals_cutting_at_once():
    random = np.random.default_rng(0)
    results = Results(np.arange(900), random.integers(5, size=900), random.random(900).round(1), np.zeros((900, 4)))
    protocol = replace(PROTOCOLS["lvis-fixed"], per_class=40)
    parts = [protocol.limit(results.take(rows)) for rows in np.split(np.arange(900), 3)]
    ranked = sorted(range(900), key=lambda row: -results.scores[row])
    expected = sorted(row for label in range(5) for row in [at for at in ranked if results.labels[at] == label][:40])
    assert protocol.limit(Results.join(parts)).rows.tolist() == expected


def test_no_results_score_zero_and_foreign_ones_are_refused(scored, refused, shapes, tmp_path):
    assert scored([], shapes / "val.json")["AP50_novel"] == 0
    path = write_json(tmp_path / "r.json", [{"image_id": 999, "category_id": 1, "score": 1, "bbox": [0, 0, 5, 5]}])
    assert "record 0: its image_id is not in" in refused("score", path, shapes / "val.json")
    assert "needs LVIS's lists" in refused("score", path, shapes / "val.json", "--protocol", "lvis")
