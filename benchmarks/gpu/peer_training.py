"""The peers' own trainers, offline and from random weights. Each runs until its `RateMeter` ends it."""

from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import mmdet
import torch
from mmengine.config import Config
from mmengine.runner import Runner

from benchmarks import rivals
from openvocab.files import write_json


def train_ultralytics(setup, size, dataset, meter, input_size, workers):
    """YOLO-World v2 in mixed precision, with mosaic, and one AdamW step for each batch."""
    rivals.import_ultralytics()
    from ultralytics.models.yolo.world import WorldTrainer

    folder = setup.folder / "ultralytics"
    rivals.write_yolo_split(dataset, folder)
    names = [f"class {label}" for label in range(len(dataset.table.names))]
    write_json(folder / "data.yaml", {"path": str(folder), "train": "images", "val": "images", "names": names})
    options = {"model": f"yolov8{size}-worldv2.yaml", "data": str(folder / "data.yaml"), "project": str(folder)}
    options |= {"imgsz": input_size, "batch": meter.batch_size, "nbs": meter.batch_size, "workers": workers}
    options |= {"device": "0" if setup.on_gpu else "cpu", "amp": setup.on_gpu, "optimizer": "AdamW", "lr0": 0.002}
    options |= {"pretrained": False, "val": False, "save": False, "plots": False}

    def random_embeddings(model, texts, *args, **kwargs):
        return torch.nn.functional.normalize(torch.randn(1, len(texts), 512, device=setup.device), dim=2)

    with (  # each of the three would download something
        patch("ultralytics.nn.tasks.WorldModel.get_text_pe", random_embeddings),
        patch("ultralytics.engine.trainer.check_amp", return_value=True),
        patch("ultralytics.data.utils.check_font"),
        suppress(SystemExit),
    ):
        trainer = WorldTrainer(overrides=options)
        trainer.add_callback("on_train_batch_end", lambda _: meter.count_step())
        trainer.train()


def train_deformable_detr(setup, dataset, meter, input_size, workers):
    """MMDetection's config with a ResNet-50, in its fp32, on square inputs of EdaDet's size."""
    configs = Path(mmdet.__path__[0], ".mim/configs")
    config = Config.fromfile(configs / "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py")
    square = (input_size, input_size)
    pipeline = [
        {"type": "LoadImageFromFile"},
        {"type": "LoadAnnotations"},
        {"type": "RandomFlip", "prob": 0.5},
        {"type": "Resize", "scale": square, "keep_ratio": True},
        {"type": "Pad", "size": square},
        {"type": "PackDetInputs"},
    ]
    data = {"data_root": str(dataset.image_root), "ann_file": str(dataset.table.source), "data_prefix": {"img": ""}}
    data |= {"metainfo": {"classes": dataset.table.names}, "pipeline": pipeline}
    loader = {"batch_size": meter.batch_size, "num_workers": workers, "dataset": data}
    changes = {"work_dir": str(setup.folder / "mmdet"), "log_level": "ERROR", "env_cfg.cudnn_benchmark": True}
    changes |= {"model.backbone.init_cfg": None, "default_hooks.checkpoint": None, "train_dataloader": loader}
    config.merge_from_dict(changes | dict.fromkeys(["val_dataloader", "val_evaluator", "val_cfg"]))
    runner = Runner.from_cfg(config)
    runner.register_hook(meter)
    with suppress(SystemExit):
        runner.train()
