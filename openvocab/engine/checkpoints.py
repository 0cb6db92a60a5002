"""Training checkpoints: written whole or not at all, and read without running anything from them."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import CheckpointHook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from mmengine.runner.checkpoint import weights_to_cpu

from openvocab.errors import UserError, check_keys, some_of
from openvocab.files import atomic_path
from openvocab.loading.registries import nested_configs
from openvocab.models.model_file import SavedModel
from openvocab.models.pickles import read_pickle

# What CheckpointHook needs to go on pruning and comparing.
_RESUMED_NOTES = ("keep_ckpt_ids", "best_score", "best_ckpt", "last_ckpt")


def gather_checkpoint(runner: Runner, meta: dict[str, Any], optimizer: bool = True) -> dict[str, Any]:
    """Collect a runner's state, in MMEngine's layout.

    With a moving average, `state_dict` holds that, and `ema_state_dict` the raw weights.
    """
    notes, steps = runner.message_hub.runtime_info, len(runner.train_dataloader)
    checkpoint = {
        "openvocab": runner.saved_model({}).description(),
        "meta": meta | {"seed": runner.seed, "time": time.time(), "steps_an_epoch": steps, "run": runner.run_record},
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
    """Read one of our training checkpoints, and bring it to the current version."""
    checkpoint = read_pickle(path)
    if not isinstance(checkpoint, dict) or not {"openvocab", "optimizer"} <= checkpoint.keys():
        raise UserError(f"{path} is no training checkpoint of openvocab. To start from its weights, set `load_from`.")
    SavedModel.described(checkpoint["openvocab"], {}, path)
    if checkpoint["openvocab"]["format_version"] == 1:  # it has no record of the run's settings
        checkpoint["meta"].setdefault("run", {})
    return checkpoint


def checkpoint_files(work_dir: Path, hooks: object) -> list[Path]:
    """List the checkpoints that a run may resume from.

    hooks: the configs of its hooks, in which a `CheckpointHook` may choose another folder and other names.
    """
    places = [(work_dir, "epoch_*.pth"), (work_dir, "iter_*.pth")]
    for hook in (each for each in nested_configs(hooks) if "CheckpointHook" in str(each["type"])):
        out_dir = Path(hook.get("out_dir") or work_dir)
        names = [hook["filename_tmpl"]] if hook.get("filename_tmpl") else ["epoch_{}.pth", "iter_{}.pth"]
        folder = work_dir if out_dir.resolve() == work_dir.resolve() else out_dir / work_dir.name  # as MMEngine does
        places += [(folder, re.sub("{.*?}", "*", name)) for name in names]
    return sorted({path for folder, pattern in places for path in folder.glob(pattern)})


def latest_checkpoint(files: Iterable[Path], warn: Callable[[str], None]) -> dict[str, Any] | None:
    """Read the newest sound checkpoint, by the time in the file, which copying a folder leaves alone.

    warn: is told of each one that can't be read. If none can, that is an error.
    """
    faults: list[UserError] = []
    latest = max(_sound_checkpoints(files, faults), key=_time_of, default=None)
    if faults and latest is None:
        raise faults[-1]
    for fault in faults:
        warn(f"Not resuming from this checkpoint: {fault}")
    return latest


def is_latest(checkpoint: dict[str, Any], others: Iterable[Path]) -> bool:
    """Tell whether no sound checkpoint among `others` is newer."""
    return all(_time_of(each) <= _time_of(checkpoint) for each in _sound_checkpoints(others, []))


def _time_of(checkpoint: dict[str, Any]) -> float:
    return checkpoint["meta"]["time"]


def _sound_checkpoints(files: Iterable[Path], faults: list[UserError]) -> Iterator[dict[str, Any]]:
    for path in files:
        try:
            yield read_checkpoint(path)
        except UserError as error:
            faults.append(error)


@HOOKS.register_module()
class SoundCheckpointHook(CheckpointHook):
    """MMEngine's `CheckpointHook`, which never gives up a sound checkpoint for one that is not.

    It saves nothing while the loss is not finite, and deletes the oldest only after the newest has been written.
    """

    max_keep_ckpts: int
    keep_ckpt_ids: list[int]

    def __init__(self, **settings: Any) -> None:
        # It would pass unknown keys on to the runner.
        check_keys("CheckpointHook", settings, list(signature(CheckpointHook).parameters)[:-1])
        super().__init__(**settings)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        for name in self.key_indicators if self.save_best and metrics else ():
            if name not in ("auto", *metrics):
                raise UserError(f"`save_best` names {name}, and the metrics are {some_of(metrics, 20)}.")
        super().after_val_epoch(runner, metrics)

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict[str, int]) -> None:
        if runner.train_loop.non_finite_losses:
            runner.logger.warning("No checkpoint is saved now, since the last loss was not finite.")
            return
        limit, self.max_keep_ckpts = self.max_keep_ckpts, -1
        steps = list(dict.fromkeys([*self.keep_ckpt_ids, step])) if limit > 0 else []
        if steps:
            self.keep_ckpt_ids = steps[-limit:]
            runner.message_hub.update_info("keep_ckpt_ids", self.keep_ckpt_ids)
        super()._save_checkpoint_with_step(runner, step, meta)
        self.max_keep_ckpts = limit
        for old in steps[:-limit] if runner.rank == 0 else ():
            Path(self.out_dir, self.filename_tmpl.format(old)).unlink(missing_ok=True)
