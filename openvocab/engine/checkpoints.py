"""Training checkpoints: written whole or not at all, and read without running anything from them."""

import time
from pathlib import Path
from typing import Any

import torch
from mmengine.runner import Runner
from mmengine.runner.checkpoint import weights_to_cpu

from openvocab.errors import UserError
from openvocab.files import atomic_path
from openvocab.models.model_file import SavedModel
from openvocab.models.pickles import read_pickle

# What CheckpointHook needs to go on pruning and comparing.
_RESUMED_NOTES = ("keep_ckpt_ids", "best_score", "best_ckpt", "last_ckpt")


def gather_checkpoint(runner: Runner, meta: dict[str, Any], optimizer: bool = True) -> dict[str, Any]:
    """Collect a runner's state, in MMEngine's layout.

    With a moving average, `state_dict` holds that, and `ema_state_dict` the raw weights.
    """
    notes = runner.message_hub.runtime_info
    checkpoint = {
        "openvocab": runner.saved_model({}).description(),
        "meta": meta | {"seed": runner.seed, "time": time.time(), "steps_an_epoch": len(runner.train_dataloader)},
        "state_dict": weights_to_cpu(runner.detector.state_dict()),
        "notes": {name: value for name, value in notes.items() if name.startswith(_RESUMED_NOTES)},
    }
    if optimizer:
        checkpoint["optimizer"] = runner.optim_wrapper.state_dict()
        checkpoint["param_schedulers"] = [scheduler.state_dict() for scheduler in runner.param_schedulers or ()]
    runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
    if not all(value.isfinite().all() for value in checkpoint["state_dict"].values()):
        raise UserError("The weights are not finite, and were not saved. Resume with a lower learning rate.")
    return checkpoint


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    """Write a checkpoint whole, or not at all."""
    with atomic_path(path) as partial, partial.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # how PyTorch reports a full disk
            raise UserError(f"{path} could not be written. Check that the disk has room.") from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read one of our training checkpoints."""
    checkpoint = read_pickle(path)
    if not isinstance(checkpoint, dict) or not {"openvocab", "optimizer"} <= checkpoint.keys():
        raise UserError(f"{path} is no training checkpoint of openvocab. To start from its weights, set `load_from`.")
    SavedModel.described(checkpoint["openvocab"], {}, path)
    return checkpoint


def latest_checkpoint(folder: Path) -> Path | None:
    """Find a folder's newest checkpoint by the time in the file, which copying a folder leaves alone."""
    paths = [path for pattern in ("epoch_*.pth", "iter_*.pth") for path in folder.glob(pattern)]
    return max(paths, key=lambda path: read_checkpoint(path)["meta"]["time"], default=None)


def restore_checkpoint(runner: Runner, checkpoint: dict[str, Any]) -> None:
    """Put a runner into the state that a checkpoint holds."""
    meta, steps = checkpoint["meta"], len(runner.train_dataloader)
    if meta["steps_an_epoch"] != steps:
        raise UserError(
            f"The checkpoint has {meta['steps_an_epoch']} steps an epoch and this run has {steps}: the data or the "
            "total batch has changed. Undo that, or start anew from its weights with `load_from`."
        )
    runner.call_hook("after_load_checkpoint", checkpoint=checkpoint)
    runner.detector.load_state_dict(checkpoint["state_dict"])
    runner.train_loop.resume_after(meta["iter"], meta["epoch"])
    runner.set_randomness(**runner._randomness_cfg | {"seed": meta["seed"]})
    runner.message_hub.update_info_dict(checkpoint["notes"])
    runner.optim_wrapper.load_state_dict(checkpoint["optimizer"])
    for scheduler, state in zip(runner.param_schedulers or (), checkpoint["param_schedulers"], strict=True):
        scheduler.load_state_dict(state)
    runner.logger.info(f"Resumed in epoch {meta['epoch'] + 1}, after step {meta['iter']}")
