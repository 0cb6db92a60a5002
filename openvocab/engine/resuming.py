"""Continuing a run from a checkpoint. A setting that has changed since either takes effect, or is refused by name."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from mmengine.hooks import EMAHook
from mmengine.runner import Runner

from openvocab.engine.config_checks import SETTINGS
from openvocab.errors import UserError, some_of

_NO_PART_OF_A_RUN = {"work_dir", "resume", "launcher", "experiment_name", "log_level"}
_FIXED_FOR_A_RUN = ("load_from", "trainable", "model.type", "model.learned", "optim_wrapper.optimizer.type")
_CHANGE_THE_ORDER = ("batch_size", "num_workers", "cached_images", "augmentation.window")
_UNDO = "Undo that, or start a new run from the checkpoint's weights with `load_from` and without --resume."


def describe_run(runner: Runner) -> dict[str, Any]:
    """Record, in plain values, what `check_same_run` and `restore_run` compare with the run that resumes."""
    names = {parameter: name for name, parameter in runner.detector.named_parameters()}
    settings = {name: runner.cfg[name] for name in SETTINGS if name in runner.cfg and name not in _NO_PART_OF_A_RUN}
    encoder = runner.detector.text_encoder
    return {
        "settings": dict(_flattened(settings)),
        "data": _annotations_digest(runner),
        "total_batch": runner.train_dataloader.plan.total_batch,
        "text": encoder.identity if encoder.frozen else None,
        "parameters": [
            names[each] for group in runner.optim_wrapper.optimizer.param_groups for each in group["params"]
        ],
    }


def _flattened(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Dotted keys, as --cfg-options takes them, and the text of their values."""
    if isinstance(value, list | tuple) and any(isinstance(each, Mapping) for each in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _flattened(each, f"{key}.{name}" if key else name)
    elif value is not None:
        yield key, repr(list(value) if isinstance(value, tuple) else value)


def _annotations_digest(runner: Runner) -> str:
    """Of the classes, image sizes and boxes. It has no paths in it, so a dataset may move."""
    digest = hashlib.sha256()
    for table in (dataset.table for dataset in runner.train_dataloader.dataset.datasets):
        digest.update(repr(table.names).encode())
        columns = [table.images[name].to_numpy() for name in ("width", "height", "count")]
        for column in (*columns, table.labels, table.boxes):
            digest.update(np.ascontiguousarray(column).data)
    return digest.hexdigest()


def check_same_run(runner: Runner, checkpoint: dict[str, Any]) -> list[str]:
    """Refuse the changes that cannot take effect in mid-run, and describe the others for the log."""
    meta, now = checkpoint["meta"], runner.run_record
    before = now | meta["run"]  # what a checkpoint did not record counts as unchanged
    earlier_classes, classes = checkpoint["openvocab"]["classes"], runner.saved_model({}).classes
    seed = runner.cfg.get("randomness", {}).get("seed")
    changed = {
        key: f"{key} from {before['settings'].get(key)} to {now['settings'].get(key)}"
        for key in sorted(before["settings"].keys() | now["settings"].keys())
        if before["settings"].get(key) != now["settings"].get(key)
    }
    refusals = {
        f"the dataset's classes, which were {some_of(earlier_classes)}": earlier_classes != classes,
        "the dataset's images or boxes": before["data"] != now["data"],
        f"total_batch_size, which was {before['total_batch']}": before["total_batch"] != now["total_batch"],
        f"the steps of an epoch, which were {meta['steps_an_epoch']}": (
            meta["steps_an_epoch"] != len(runner.train_dataloader)
        ),
        f"randomness.seed from {meta['seed']} to {seed}": seed not in (None, meta["seed"]),
        "model.text_encoder": before["text"] != now["text"],
        "whether there is an EMAHook": (
            ("ema_state_dict" in checkpoint) != any(isinstance(hook, EMAHook) for hook in runner.hooks)
        ),
    } | {changed[key]: True for key in _FIXED_FOR_A_RUN if key in changed}
    if refused := [text for text, applies in refusals.items() if applies]:
        raise UserError(f"A resumed run cannot change {refused[0]}. {_UNDO}")
    lines = [f"Changed {text}" for text in changed.values()]
    if not meta["run"]:
        lines.append("The checkpoint has no record of its settings. The config's apply from here on.")
    is_mid_epoch = meta["iter"] % meta["steps_an_epoch"] != 0
    if is_mid_epoch and any(f"train_dataloader.{key}" in changed for key in _CHANGE_THE_ORDER):
        lines.append("The rest of this epoch is in another order, so some of its images repeat and others are left out")
    return lines


def restore_run(runner: Runner, checkpoint: dict[str, Any]) -> None:
    """Put a runner into the state that a checkpoint holds, with the rates and other settings of its own config."""
    meta, changes = checkpoint["meta"], check_same_run(runner, checkpoint)
    runner.call_hook("after_load_checkpoint", checkpoint=checkpoint)
    runner.detector.load_state_dict(checkpoint["state_dict"])
    runner.train_loop.resume_after(meta["iter"], meta["epoch"])
    runner.set_randomness(**runner._randomness_cfg | {"seed": meta["seed"]})
    runner.message_hub.update_info_dict(checkpoint["notes"])
    if any(getattr(scheduler, "need_val_args", False) for scheduler in runner.param_schedulers or ()):
        _restore_rates(runner, checkpoint, changes)
    else:
        _restore_moments(runner, checkpoint)
        _replay_schedule(runner)
    runner.logger.info(f"Resumed in epoch {runner.epoch + 1}, after step {meta['iter']}")
    for line in changes:
        runner.logger.warning(line)


def _restore_moments(runner: Runner, checkpoint: dict[str, Any]) -> None:
    """Load each parameter's optimizer state. The groups, with their rates and decays, stay the config's."""
    saved, own = checkpoint["optimizer"], runner.optim_wrapper.state_dict()
    names = runner.run_record["parameters"]
    if checkpoint["meta"]["run"]:
        positions = {name: position for position, name in enumerate(checkpoint["meta"]["run"]["parameters"])}
    else:  # without names, only equal groups say which state is whose
        sizes = [[len(group["params"]) for group in each["param_groups"]] for each in (saved, own)]
        positions = {name: position for position, name in enumerate(names) if sizes[0] == sizes[1]}
    if positions.keys() != set(names):
        raise UserError(f"A resumed run cannot change which parameters are trained, or their groups. {_UNDO}")
    state = {at: saved["state"][positions[name]] for at, name in enumerate(names) if positions[name] in saved["state"]}
    runner.optim_wrapper.load_state_dict(own | {"state": state, "scaler": saved["scaler"]})


def _replay_schedule(runner: Runner) -> None:
    """Step new schedulers as the run would have, so that a changed rate or length applies to the very next step."""
    schedulers, steps = runner.param_schedulers or (), len(runner.train_dataloader)
    runner.optim_wrapper._global_step = runner.iter  # or they warn that the optimizer has not stepped
    for step in range(1, runner.iter + 1):
        for scheduler in schedulers:
            if not scheduler.by_epoch:
                scheduler.step()
        if step % steps == 0 and step // steps <= runner.epoch:
            for scheduler in schedulers:
                if scheduler.by_epoch:
                    scheduler.step()


def _restore_rates(runner: Runner, checkpoint: dict[str, Any], changes: list[str]) -> None:
    """Load the optimizer and the schedulers whole, since a schedule that follows the metrics cannot be replayed."""
    rate_settings = ("optim_wrapper.optimizer", "optim_wrapper.paramwise_cfg", "param_scheduler", "auto_scale_lr")
    for change in (line.removeprefix("Changed ") for line in changes):
        if change.startswith(rate_settings):
            raise UserError(f"With a scheduler that follows the metrics, a resumed run cannot change {change}. {_UNDO}")
    runner.optim_wrapper.load_state_dict(checkpoint["optimizer"])
    for scheduler, state in zip(runner.param_schedulers, checkpoint["param_schedulers"], strict=True):
        scheduler.load_state_dict(state)
