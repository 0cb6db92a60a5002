"""Ending a fine-tuning with its best validated weights, and not its last."""

from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from openvocab.engine.checkpoints import gather_checkpoint, write_checkpoint
from openvocab.errors import UserError
from openvocab.files import read_json, write_json
from openvocab.models.pickles import read_pickle

_BEST_FILE = "best_validated.pth"
_METRICS_FILES = ("metrics.json", "metrics_by_class.json")


@HOOKS.register_module()
class BestModelHook(Hook):
    """Makes `model.safetensors` and the metrics files those of the validation with the highest AP.

    Of equal ones, the later is kept. The best so far is a file in the work folder, so it outlasts an interruption.
    """

    priority = "LOWEST"  # after EMAHook, which puts the moving average into a checkpoint

    def __init__(self) -> None:
        self.best: dict[str, Any] | None = None  # on rank 0
        self._last_validated: int | None = None
        self._has_ended = False

    def before_train(self, runner: Runner) -> None:
        path = Path(runner.work_dir, _BEST_FILE)
        if runner.rank != 0 or not path.exists():
            return
        try:
            best = read_pickle(path)
        except UserError as error:
            runner.logger.warning(f"The best model is chosen among the validations from here on: {error}")
            return
        if best["validation"] == _validation_settings(runner):  # or its AP can't be compared
            self.best = best

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        self._last_validated = runner.epoch
        if not metrics or "AP" not in metrics:
            raise UserError("BestModelHook needs the metric AP. Give val_evaluator a `protocol`, or remove the hook.")
        if runner.rank != 0 or (self.best and metrics["AP"] < self.best["AP"]):
            return
        state = gather_checkpoint(runner, {}, optimizer=False)["state_dict"]
        self.best = {
            "AP": float(metrics["AP"]),
            "epoch": runner.epoch,
            "validation": _validation_settings(runner),
            "files": {name: read_json(Path(runner.work_dir, name)) for name in _METRICS_FILES},
            "state_dict": {name: value.clone() for name, value in state.items()},
        }
        write_checkpoint(Path(runner.work_dir, _BEST_FILE), self.best)

    def after_train(self, runner: Runner) -> None:
        if runner.val_loop is not None and self._last_validated != runner.epoch:  # resumed from the last checkpoint
            runner.val_loop.run()
        self._has_ended = True
        if self.best:
            for name, content in self.best["files"].items():
                write_json(Path(runner.work_dir, name), content)
            runner.logger.info(f"Keeping the model of epoch {self.best['epoch']}, whose AP is {self.best['AP']:.3f}")

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if self._has_ended and self.best:  # the runner is gathering the weights for the model file
            checkpoint["state_dict"] = self.best["state_dict"]


def _validation_settings(runner: Runner) -> dict[str, str]:
    prefixes = ("val_dataloader.dataset", "val_evaluator.protocol", "model.input_size")
    return {key: value for key, value in runner.run_record["settings"].items() if key.startswith(prefixes)}
