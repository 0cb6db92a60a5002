"""What the parts share: where they run, small models and their configs, and starting the tools."""

import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from openvocab.data.shapes import draw_dataset
from openvocab.engine.jobs import read_config
from tests.builders import edadet_config, save_lively, write_config, yolo_config
from tests.shared import ROOT


@dataclass(frozen=True)
class Setup:
    """folder: an empty one for the part's files.
    device: "cuda" or "cpu".
    small: whether this is a rehearsal, which only shows that the part runs.
    """

    folder: Path
    device: str
    small: bool

    @property
    def on_gpu(self):
        return self.device == "cuda"

    @property
    def precision(self):
        return "fp16" if self.on_gpu else "fp32"

    @property
    def graph_settings(self):
        """The values of `cuda_graphs` that the device can run."""
        return (False, True) if self.on_gpu else (False,)


def small_models():
    """The config of each kind of detector by its name, with masks. None has dropout, which differs by device."""
    edadet = edadet_config(masks=True)
    edadet["proposer"] |= {"dropout": 0.0}
    return {
        "YOLO-World v1": yolo_config("v1", masks=True),
        "YOLO-World v2": yolo_config("v2", masks=True),
        "EdaDet": edadet,
    }


def save_model(setup, model):
    """Write a model file with random weights that detect many things, and return its path."""
    return save_lively(setup.folder / "random.safetensors", model)


def short_run(setup, model, changes):
    """A config that trains `model` from `save_model`'s weights for six steps of one batch, with no validation."""
    shapes = setup.folder / "shapes"
    if not shapes.exists():
        draw_dataset(shapes, train_images=24, val_images=9)
    config = read_config(write_config(setup.folder, shapes))
    config.model, config.default_scope = model, "mmdet" if model["type"] == "EdaDet" else "mmyolo"
    config.load_from = str(save_model(setup, model))
    config.val_dataloader = config.val_evaluator = config.val_cfg = None
    config.merge_from_dict({"train_dataloader.batch_size": 4, "train_cfg.max_epochs": 1} | changes)
    return config


def write_changed_config(path, base, changes):
    """Write the config `base` with `changes`, whose keys are dotted, and return `path`."""
    config = read_config(base)
    config.merge_from_dict(changes)
    config.dump(path)
    return path


def run_tool(tool, *arguments, ranks=None, check=True):
    """Run a script of tools/, which prints to our output. ranks: how many torchrun starts; None for no torchrun."""
    launcher = []
    if ranks:
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = ["--master-addr", "127.0.0.1", "--master-port", server.getsockname()[1]]
        launcher = ["-m", "torch.distributed.run", *address, "--nproc-per-node", ranks]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launcher, ROOT / "tools" / tool, *arguments]
    subprocess.run(list(map(str, command)), env=os.environ | variables, check=check)
