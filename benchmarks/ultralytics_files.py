"""Whether Ultralytics' YOLO-World files give the same boxes and AP here as they do there."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import open_clip
import torch
import yaml

from benchmarks import rivals
from openvocab import Detector
from openvocab.apis.opening import open_backend
from openvocab.data.dataset import open_dataset
from openvocab.evaluation.evaluator import Evaluator
from openvocab.files import read_json, write_json
from openvocab.threads import core_count
from tests.oracles import coco_evaluation

NAMES, NEW_PROMPTS = ["person", "red bus", "Dog"], ["a cat on a sofa", "traffic light"]


def provide_clip():
    """Ultralytics installs its `clip` from GitHub. open_clip's whole model, with OpenAI's weights, takes its place."""
    model = open_clip.create_model("ViT-B-32-quickgelu", "openai").eval()
    sys.modules["clip"] = SimpleNamespace(
        load=lambda *_, **__: (model, None), tokenize=lambda texts, truncate: open_clip.tokenize(texts)
    )


def differences(ours, peer, image):
    """Both sides' numbers of detections, and the largest gaps in pixels and in score from each to its nearest."""
    nms = rivals.import_ultralytics().utils.nms
    # As in its validation. Its prediction would give a box only its best class.
    with patch.object(nms, "non_max_suppression", partial(nms.non_max_suppression, multi_label=True)):
        theirs = peer.predict(image, verbose=False, device="cpu")[0].boxes.numpy()
    found = ours(image)
    gaps = np.where(found.class_id[:, None] == theirs.cls, np.abs(found.xyxy[:, None] - theirs.xyxy).max(2), np.inf)
    score_gap = np.abs(found.confidence - theirs.conf[gaps.argmin(1)]).max()
    pixel_gap = max(gaps.min(0).max(), gaps.min(1).max())
    return f"{len(found)} and {len(theirs)} boxes, within {pixel_gap:.4f} pixels and {score_gap:.1e} in score"


def compare_boxes(folder, sizes):
    image = rivals.scene(1000, 700)
    for version in ("v1", "v2"):
        for size in sizes:
            path = folder / f"{size}-{version}-world.pt"
            peer = rivals.save_peer(path, size, NAMES, image, version)
            ours = Detector(path, device="cpu", precision="fp32", engine="torch")
            print(f"{version}-{size.upper()}, its own classes: {differences(ours, peer, image)}")
            peer.set_classes(NEW_PROMPTS)
            ours.set_prompts(NEW_PROMPTS)
            print(f"{version}-{size.upper()}, new prompts: {differences(ours, peer, image)}")


def train(data_file, folder, epochs):
    """A v2-N from scratch at 160 pixels, which takes a few seconds an epoch on BCCD."""
    model = rivals.import_ultralytics().YOLOWorld("yolov8n-worldv2.yaml")
    model.add_callback("on_train_epoch_start", lambda _: torch.set_num_threads(core_count()))
    recipe = {"batch": 8, "nbs": 8, "optimizer": "AdamW", "lr0": 0.002, "warmup_bias_lr": 0.0, "warmup_epochs": 1}
    options = {"cache": "ram", "amp": False, "plots": False, "val": False, "device": "cpu", "project": folder}
    model.train(data=data_file, imgsz=160, epochs=epochs, mosaic=0, **recipe, **options)
    return model.trainer.best


def coco_ap(table, detections, folder):
    """AP and AP50 of the detections that Ultralytics writes, where an image's id is its row."""
    annotations = [
        {"id": at + 1, "image_id": row, "category_id": label + 1, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
        for at, (row, label, box) in enumerate(
            zip(table.regions["image"].to_pylist(), table.labels.tolist(), table.boxes.tolist(), strict=True)
        )
    ]
    images, categories = [{"id": row} for row in range(len(table))], [{"id": at + 1} for at in range(len(table.names))]
    write_json(folder / "truth.json", {"images": images, "categories": categories, "annotations": annotations})
    return coco_evaluation(folder / "truth.json", detections).stats[:2]


def compare_ap(data, folder, epochs, model):
    for split in ("train", "val", "test"):
        rivals.write_yolo_split(dataset := open_dataset(data, split=split), folder / split)
    splits = {split: f"{split}/images" for split in ("train", "val", "test")}
    (data_file := folder / "data.yaml").write_text(yaml.safe_dump(splits | {"names": dataset.table.names}))
    with patch("ultralytics.data.utils.check_font"):  # or it downloads one
        model, evaluator = model or train(data_file, folder, epochs), Evaluator(dataset)
        ours = evaluator.score([evaluator.detect_all(open_backend(model, "cpu", "fp32", "torch"))]).metrics
        print(f"openvocab: test AP {100 * ours['AP']:.2f}, AP50 {100 * ours['AP50']:.2f}")
        options = {"data": data_file, "split": "test", "plots": False, "device": "cpu", "project": folder}
        for rect in (False, True):  # we pad to a square; its default pads to a rectangle with a margin
            theirs = rivals.import_ultralytics().YOLOWorld(model).val(rect=rect, save_json=True, **options)
            ap, ap50 = coco_ap(dataset.table, read_json(theirs.save_dir / "predictions.json"), folder)
            print(f"Ultralytics with rect={rect}, by pycocotools: test AP {100 * ap:.2f}, AP50 {100 * ap50:.2f}")
            print(f"  by its own measure: AP {100 * theirs.box.map:.2f}, AP50 {100 * theirs.box.map50:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="a dataset with train, val and test splits, for the AP")
    parser.add_argument("--sizes", nargs="*", default=["n", "s", "m"])
    parser.add_argument("--epochs", type=int, default=18)
    parser.add_argument("--model", type=Path, help="a file that Ultralytics has trained on the dataset already")
    options = parser.parse_args()
    rivals.import_ultralytics()
    provide_clip()
    with tempfile.TemporaryDirectory() as root:
        compare_boxes(Path(root), options.sizes)
        if options.data:
            compare_ap(options.data, Path(root), options.epochs, options.model)
