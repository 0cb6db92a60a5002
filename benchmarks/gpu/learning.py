"""Under torchrun, a detector learns four kinds of shapes from random weights, with a SIGTERM and a resume halfway."""

import torch

from benchmarks.gpu.setup import run_tool, write_changed_config
from openvocab.data.shapes import CLASSES, draw_split
from openvocab.engine.jobs import read_config
from openvocab.files import read_json
from tests.builders import TINY_BACKBONE

_NAMES = ["red circle", "green square", "blue triangle", "yellow star"]
_SIZE = 64
_LEAST_AP50 = 0.7

_YOLO_WORLD = "configs/yolo_world/quickstart.py", {}
_EDADET = (
    "configs/edadet/shapes.py",
    {
        "model.clip": {"_delete_": True, "type": "RandomDenseClip"},
        "model.proposer.backbone": TINY_BACKBONE,
        "model.classifier": {"hidden": 32, "temperature": 0.1, "clip_weight": 0.0, "global_weight": 0.0},
        "model.background": None,
        "optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult": 1,
    },
)


def yolo_world_on_one_rank(setup):
    _learn(setup, *_YOLO_WORLD, ranks=1)


def yolo_world_on_two_ranks(setup):
    _learn(setup, *_YOLO_WORLD, ranks=2)


def yolo_world_with_cuda_graphs(setup):
    _learn(setup, *_YOLO_WORLD, ranks=1, cuda_graphs=setup.on_gpu)


def edadet_on_one_rank(setup):
    _learn(setup, *_EDADET, ranks=1)


def edadet_on_two_ranks(setup):
    _learn(setup, *_EDADET, ranks=2)


def _learn(setup, base, changes, ranks, cuda_graphs=False):
    """One rank uses NCCL. Two use gloo, since NCCL can't share a GPU."""
    steps_an_epoch, epochs, stop_step = (2, 2, 1) if setup.small else (100, 4, 220)
    images = steps_an_epoch * read_config(base).train_dataloader.total_batch_size
    classes, work = {name: CLASSES[name] for name in _NAMES}, setup.folder / "work"
    backend = "nccl" if setup.on_gpu and ranks == 1 else "gloo"
    shared = {
        "custom_imports.imports": ["tests.builders", "tests.openvocab.engine.hooks"],
        "model.input_size": _SIZE,
        "model.text_encoder": {"_delete_": True, "type": "HashTextEncoder"},
        "train_dataloader.dataset.annotations": str(draw_split(setup.folder, "train", classes, images, 0, _SIZE)),
        "val_dataloader.dataset.annotations": str(draw_split(setup.folder, "val", classes, 64, 1, _SIZE)),
        "train_cfg": {"max_epochs": epochs, "val_interval": epochs},
        "optim_wrapper.precision": setup.precision,
        "env_cfg.dist_cfg.backend": backend,
        "sync_bn": True,
        "cuda_graphs": cuda_graphs,
    }

    def train(check, **signal):
        hooks = [*read_config(base).get("custom_hooks", []), {"type": "Witness", **signal}]
        config = write_changed_config(setup.folder / "learn.py", base, changes | shared | {"custom_hooks": hooks})
        run_tool("train.py", config, "--work-dir", work, "--resume", ranks=ranks, check=check)

    print(f"Training until the last rank gets SIGTERM in step {stop_step + 1}. torchrun reports that as a failure.")
    train(check=False, signal_name="SIGTERM", step=stop_step, rank=ranks - 1)
    assert any(work.glob("iter_*.pth")), "SIGTERM left no checkpoint."
    assert not (work / "model.safetensors").exists(), "SIGTERM did not stop the training."
    train(check=True)
    assert any("Resumed in epoch" in log.read_text() for log in work.glob("*/*.log")), "The training started anew."

    first, *others = (torch.load(work / f"rank{rank}.pt", "cpu")["weights"] for rank in range(ranks))
    for weights in others:
        torch.testing.assert_close(weights, first, rtol=0, atol=0)
    ap50 = read_json(work / "metrics.json")["AP50"]
    print(f"AP50 {ap50:.3f} with {ranks} × {backend}, in {setup.precision}, with cuda_graphs={cuda_graphs}")
    assert setup.small or ap50 >= _LEAST_AP50, f"The model has not learned: AP50 is under {_LEAST_AP50}."
