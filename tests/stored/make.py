"""Write `NUMBER.zip`, with a small file of each stored kind and the detections that it gives.

Run `python -m tests.stored.make NUMBER` once when a format gets a new version, and never again for an old number.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from openvocab import Detector
from openvocab.cli import main
from openvocab.data.shapes import draw_dataset
from openvocab.files import write_json
from openvocab.models.model_file import SavedModel
from tests.builders import TINY_DETR, edadet_config, lively, random_image, yolo_config

NAMES = ["red square", "blue star"]
THRESHOLDS = {"red square": 0.99, "blue star": 0.01}  # so that the class that scores higher is not found
_OF_EVERY_FIXTURE = {
    "model.safetensors": {},
    "edadet.safetensors": {},
    "work/epoch_1.pth": {},
    "export.onnx": {},
    "model.safetensors with prompts": {"prompts_file": "prompts.safetensors"},
}
# For each fixture, its runs: a file's name first, and the keywords of `Detector`.
RUNS = {
    1: _OF_EVERY_FIXTURE | {"export.xml": {}},
    2: _OF_EVERY_FIXTURE | {name: {"score_thr": None} for name in ("model.safetensors", "export.onnx", "static.onnx")},
}
_IMAGE_SIZES = {1: (100, 80), 2: (100, 40)}  # the second is not padded to a square


def detect(number, name):
    options = {"score_thr": 0, "max_detections": 3, "precision": "fp32", "convert": False} | RUNS[number][name]
    return Detector(name.split()[0], **options)(random_image(*_IMAGE_SIZES[number]))


def save_coarse(path, config, class_thresholds):
    """Weights of few distinct values, which compress well."""
    state = lively(config).state_dict()
    for value in state.values():
        if value.ndim > 1 and value.numel() > 200:
            value.copy_(torch.where(value.abs() > value.abs().quantile(0.99), value.sign() * value.abs().mean() * 8, 0))
    SavedModel(config, state, NAMES, NAMES, class_thresholds=class_thresholds).write(Path(path))


def make(number):
    shared = {"text_encoder": {"type": "HashTextEncoder", "dim": 8}, "learned": NAMES, "masks": True}
    config = yolo_config(**shared) | {"masks": False, "antialias": False, "square": "unless_learned"}
    save_coarse("model.safetensors", config, THRESHOLDS)
    classifier = {"type": "DenseClassifier", "hidden": 8, "clip_weight": 0, "temperature": 1}
    edadet = edadet_config(classifier | {"stages": [2, 3, 4, 5], "stride": 16}, **shared)
    edadet["proposer"] |= TINY_DETR | {"backbone": {"type": "TimmStages", "name": "test_resnet", "pretrained": False}}
    save_coarse("edadet.safetensors", edadet, {})

    draw_dataset(Path("shapes"), 2, 2)
    Path("config.py").write_text(
        f"""_base_ = "runtime.py"
default_scope, load_from, trainable = "mmyolo", "model.safetensors", ["learned."]
model = {config!r}
train_dataloader = dict(dataset=dict(annotations="shapes/train.json"), batch_size=2)
train_cfg, val_cfg, test_cfg = dict(max_epochs=1), None, None
optim_wrapper = dict(optimizer=dict(lr=0.01))
param_scheduler = [dict(type="WarmupLinearLR", warmup=0, by_epoch=False)]
"""
    )
    shutil.copy(Path(__file__).parents[2] / "configs/_base_/runtime.py", ".")
    main(["train", "config.py", "--work-dir", "all"])
    Path("work").mkdir()
    shutil.move("all/epoch_1.pth", "work")
    for folder in ("all", "shapes/val", "shapes/novel"):
        shutil.rmtree(folder)
    Path("shapes/novel.png").unlink()
    main(["export", "model.safetensors", "--out", "export.onnx", "--prompts", *NAMES])
    main(["export", "model.safetensors", "--out", "static.onnx", "--static", "2"])
    Detector("model.safetensors", {"squares": NAMES[:1], "other": ["cat", "dog"]}).save_prompts("prompts.safetensors")
    found = {name: detect(number, name) for name in RUNS[number]}
    expected = {name: [each.confidence.tolist(), each.data["class_name"].tolist()] for name, each in found.items()}
    write_json("expected.json", expected)


if __name__ == "__main__":
    target = Path(__file__).parent.resolve() / sys.argv[1]
    if target.with_suffix(".zip").exists():
        sys.exit(f"{target}.zip holds what a release wrote, and stays as it is.")
    with tempfile.TemporaryDirectory() as root:
        os.chdir(root)
        torch.manual_seed(0)
        make(int(sys.argv[1]))
        shutil.make_archive(str(target), "zip")
