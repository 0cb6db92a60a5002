"""Write `VERSION.zip`, with a small file of each stored kind and the detections that it gives.

Run it once for a new format version, and never again for an old one.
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
RUNS = {
    "model.safetensors": {},
    "edadet.safetensors": {},
    "work/epoch_1.pth": {},
    "export.onnx": {},
    "export.xml": {},
    "model.safetensors with prompts": {"prompts_file": "prompts.safetensors"},
}


def detect(name, options):
    detector = Detector(name.split()[0], score_thr=0, max_detections=3, precision="fp32", convert=False, **options)
    return detector(random_image(100, 80))


def save_coarse(path, config):
    """Weights of few distinct values, which compress well."""
    state = lively(config).state_dict()
    for value in state.values():
        if value.ndim > 1 and value.numel() > 200:
            value.copy_(torch.where(value.abs() > value.abs().quantile(0.99), value.sign() * value.abs().mean() * 8, 0))
    SavedModel(config, state, NAMES, NAMES).write(Path(path))


def make():
    shared = {"text_encoder": {"type": "HashTextEncoder", "dim": 8}, "learned": NAMES, "masks": True}
    config = yolo_config(**shared)
    save_coarse("model.safetensors", config | {"masks": False})
    edadet = edadet_config({"type": "DenseClassifier", "hidden": 8, "clip_weight": 0, "temperature": 1}, **shared)
    edadet["proposer"] |= TINY_DETR | {"backbone": {"type": "TimmStages", "name": "test_resnet", "pretrained": False}}
    save_coarse("edadet.safetensors", edadet)

    draw_dataset(Path("shapes"), 2, 2)
    Path("config.py").write_text(
        f"""_base_ = "runtime.py"
default_scope, load_from, trainable = "mmyolo", "model.safetensors", ["learned."]
model = {config | {"masks": False}!r}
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
    for out in ("export.onnx", "export.xml"):
        main(["export", "model.safetensors", "--out", out, "--prompts", *NAMES])
    Detector("model.safetensors", {"squares": NAMES[:1], "other": ["cat", "dog"]}).save_prompts("prompts.safetensors")
    found = {name: detect(name, options) for name, options in RUNS.items()}
    expected = {name: [each.confidence.tolist(), each.data["class_name"].tolist()] for name, each in found.items()}
    write_json("expected.json", expected)


if __name__ == "__main__":
    target = Path(__file__).parent.resolve() / sys.argv[1]
    with tempfile.TemporaryDirectory() as root:
        os.chdir(root)
        torch.manual_seed(0)
        make()
        shutil.make_archive(str(target), "zip")
