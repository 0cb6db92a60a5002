"""MMDetection's metrics and hooks in validation and testing."""

import json

import cv2
import numpy as np
import pytest
from mmdet.evaluation import eval_map
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS

from openvocab.engine import evaluation_loop, jobs
from openvocab.engine.metrics import split_evaluator
from openvocab.errors import UserError
from tests import datasets
from tests.builders import write_config, yolo_config

VISUALIZER = {"type": "mmdet.DetLocalVisualizer", "vis_backends": [{"type": "LocalVisBackend"}]}


@METRICS.register_module(force=True)
class MaskArea(BaseMetric):
    """A user's metric."""

    default_prefix = "mine"

    def process(self, data_batch, data_samples):
        self.results += [each["gt_instances"]["masks"].areas.sum() for each in data_samples]
        assert all(each["pred_instances"]["masks"].shape[1:] == each["ori_shape"] for each in data_samples)

    def compute_metrics(self, results):
        return {"area": sum(results)}


def run_test(folder, shapes, model_file, **settings):
    config = jobs.read_config(write_config(folder, shapes))
    config.model = yolo_config(masks=True)
    for key, value in settings.items():
        config[key] = value
    return jobs.test(config, model_file, folder / "work")


@pytest.fixture(scope="module")
def agreeable(tmp_path_factory, shapes, model_file):
    """Annotations made of some of the model's own detections, so that its AP is neither 0 nor 1."""
    folder = tmp_path_factory.mktemp("agreeable")
    content = datasets.detection(folder / "images", ["dog", "cat", "red bus"], count=3)
    dataset = {"annotations": str(datasets.write_json(folder / "a.json", content))}
    evaluator = {"results_file": str(folder / "results.json")}
    run_test(folder, shapes, model_file, test_dataloader={"dataset": dataset}, test_evaluator=evaluator)
    boxes, masks = (json.loads((folder / name).read_text())[::23] for name in ("results.json", "results.segm.json"))
    for number, (box, mask) in enumerate(zip(boxes, masks, strict=True)):
        content["annotations"].append(box | mask | {"id": 100 + number, "area": 500, "iscrowd": int(number == 3)})
    content["categories"].reverse()
    return datasets.write_json(folder / "b.json", content)


@pytest.mark.parametrize("stock_dataset", [False, True])
def test_coco_metric_equals_our_protocol(tmp_path, shapes, model_file, agreeable, stock_dataset):
    dataset = {"annotations": str(agreeable), "max_images": 2}
    if stock_dataset:
        dataset = {"type": "CocoDataset", "data_root": str(agreeable.parent), "ann_file": agreeable.name}
        dataset |= {"data_prefix": {"img": "images"}, "metainfo": {"classes": ["cat", "dog", "red bus"]}}
    coco = {"type": "CocoMetric", "metric": ["bbox", "segm"], "proposal_nums": (1, 10, 100)}
    evaluator = [coco | {"ann_file": str(agreeable)}, {"protocol": "coco"}, coco | {"prefix": "no_file"}]
    metrics = run_test(tmp_path, shapes, model_file, test_dataloader={"dataset": dataset}, test_evaluator=evaluator)
    assert next(iter(metrics)) == "AP"
    assert 0.01 < metrics["AP"] < 0.99
    for ours, theirs in {"AP": "bbox_mAP", "AP50": "bbox_mAP_50", "mask_AP": "segm_mAP"}.items():
        assert metrics[f"coco/{theirs}"] == metrics[f"no_file/{theirs}"] == round(metrics[ours], 3)
    assert metrics["coco/bbox_mAP_s"] == round(metrics["APs"], 3)


def voc_map(annotations):
    """MMDetection's function on the files themselves, with crowds as its difficult objects."""
    content, results = (json.loads(path.read_text()) for path in (annotations, annotations.with_name("results.json")))
    class_ids = [each["id"] for each in content["categories"]]

    def rows(records, **wanted):
        kept = [each for each in records if wanted.items() <= each.items()]
        table = np.array([[*each["bbox"], each.get("score", 0), class_ids.index(each["category_id"])] for each in kept])
        table = table.reshape(-1, 6)
        table[:, 2:4] += table[:, :2]
        return table

    found, truth = [], []
    for image in content["images"]:
        found.append([rows(results, image_id=image["id"], category_id=each)[:, :5] for each in class_ids])
        plain, crowds = (rows(content["annotations"], image_id=image["id"], iscrowd=each) for each in (0, 1))
        ignored = {"bboxes_ignore": crowds[:, :4], "labels_ignore": crowds[:, 5]}
        truth.append({"bboxes": plain[:, :4], "labels": plain[:, 5], **ignored})
    return eval_map(found, truth, use_legacy_coordinate=True, logger="silent", nproc=1)[0]


def test_metrics_without_a_protocol(tmp_path, shapes, model_file, agreeable):
    evaluator = [{"type": "mmdet.VOCMetric", "eval_mode": "area"}, {"type": "MaskArea"}]
    dataloader = {"dataset": {"annotations": str(agreeable)}}
    settings = {"test_dataloader": dataloader, "test_evaluator": evaluator, "custom_hooks": None}
    metrics = run_test(tmp_path, shapes, model_file, **settings)
    assert "AP" not in metrics
    assert metrics["pascal_voc/mAP"] == pytest.approx(voc_map(agreeable), abs=1e-4)
    assert metrics["mine/area"] >= sum(each["area"] for each in json.loads(agreeable.read_text())["annotations"][:9])
    assert json.loads((tmp_path / "work/metrics.json").read_text()) == metrics


def test_samples_are_made_only_for_a_hook_that_draws_them(tmp_path, shapes, model_file, monkeypatch):
    dataloader = {"dataset": {"annotations": str(shapes / "val.json"), "max_images": 1}}
    hook = {"type": "mmdet.DetVisualizationHook", "draw": True, "test_out_dir": "drawn", "score_thr": 0.9}
    with pytest.raises(UserError, match="DetLocalVisualizer"):
        run_test(tmp_path, shapes, model_file, custom_hooks=[hook])
    run_test(tmp_path, shapes, model_file, test_dataloader=dataloader, custom_hooks=[hook], visualizer=VISUALIZER)
    drawn, original = (cv2.imread(str(each)) for each in (*tmp_path.glob("work/*/drawn/*"), shapes / "val/00000.png"))
    assert drawn.shape == (128, 256, 3)  # the annotations beside the detections
    assert 0.02 < np.mean(drawn[:, :128] != original) < 0.9

    monkeypatch.setattr(evaluation_loop, "data_sample", lambda *_: pytest.fail("nobody asked for it"))
    run_test(tmp_path, shapes, model_file, test_dataloader=dataloader, custom_hooks=[hook | {"draw": False}])


def test_stock_hooks_follow_ap_in_a_run_with_a_stock_dataset_and_pipeline(tmp_path, shapes):
    config = jobs.read_config(write_config(tmp_path, shapes), ["train_cfg.max_epochs=9", "train_cfg.val_interval=1"])
    names = [each["name"] for each in json.loads((shapes / "train.json").read_text())["categories"]]
    config.train_dataloader.dataset = {
        "type": "CocoDataset",
        "ann_file": str(shapes / "train.json"),
        "data_prefix": {"img": str(shapes / "train")},
        "metainfo": {"classes": names},
        "indices": 4,
    }
    config.train_dataloader.pipeline = [{"type": "PhotoMetricDistortion"}]
    config.val_dataloader.dataset.max_images = 1
    config.default_hooks.checkpoint.save_best = "auto"
    config.visualizer = VISUALIZER
    config.custom_hooks += [
        {"type": "EarlyStoppingHook", "monitor": "AP", "patience": 1, "min_delta": 1.0, "strict": True},
        {"type": "mmdet.DetVisualizationHook", "draw": True, "interval": 1},
    ]
    assert jobs.train(config, tmp_path).epoch == 2
    assert len(list(tmp_path.glob("best_AP_epoch_*.pth"))) == 1
    assert len(list(tmp_path.glob("*/vis_data/vis_image/*.png"))) == 2


def test_an_evaluator_is_taken_apart_or_refused():
    merged = {"protocol": "coco", "type": "CocoMetric"}
    assert split_evaluator(merged, "it") == ({"protocol": "coco"}, [{"type": "CocoMetric"}])
    for config, message in (({"protocl": "coco"}, "Did you mean protocol"), ([merged, {}], "Keep one"), ([], "empty")):
        with pytest.raises(UserError, match=message):
            split_evaluator(config, "it")
