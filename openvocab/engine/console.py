"""What a job shows in the terminal. The log file keeps all of MMEngine's lines."""

import logging
import sys
from datetime import timedelta
from typing import Any

from mmengine.hooks import Hook, LoggerHook
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from tqdm import tqdm

_LINE_WIDTH = 120
_OUTPUT = "Output:"
_FOR_THE_FILE_ALONE = (
    _OUTPUT,
    "\n-----",  # the environment
    "Config:",
    "Hooks will be executed",
    "Exp name:",
    "Epoch(",
    "Checkpoints will be saved",
    "Saving checkpoint",
)
_DEPRECATIONS = ('"FileClient" will be deprecated', '"HardDiskBackend" is the alias')


class _ConsoleHandler(logging.Handler):
    """Writes plain lines above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if not message.startswith(_FOR_THE_FILE_ALONE + _DEPRECATIONS):
            tqdm.write(
                message if record.levelno <= logging.INFO else f"{record.levelname.title()}: {message}", sys.stdout
            )
            sys.stdout.flush()


def use_plain_console(logger: MMLogger) -> None:
    """Replace the handler with which MMEngine's logger writes to the terminal."""
    stock, handler = logger.handlers[0], _ConsoleHandler(logger.handlers[0].level)
    handler.filters, logger.handlers[0] = stock.filters, handler


def log_to_file(text: str) -> None:
    """Write a library's output into the log file alone."""
    MMLogger.get_current_instance().info(f"{_OUTPUT}\n{text}")


class ConsoleHook(Hook):
    """Shows a progress bar in a terminal, and elsewhere a short line at the logger's interval."""

    priority = "LOW"

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._evaluation_bar: tqdm | None = None

    def before_train(self, runner: Runner) -> None:
        intervals = [hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook)]
        self._interval, self._first_step = min(intervals, default=50), runner.iter
        self._bar = _progress_bar(runner, runner.max_iters, "step", initial=runner.iter)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: dict[str, Any] | None = None
    ) -> None:
        epoch = f"epoch {runner.epoch + 1}/{runner.max_epochs}"
        if self._bar is not None:
            self._bar.set_description(epoch, refresh=False)
            self._bar.set_postfix_str(" ".join(self._figures(runner, ["loss", "images/s", "data_wait"])), refresh=False)
            self._bar.update()
        elif (
            runner.iter == self._first_step
            or self.every_n_inner_iters(batch_idx, self._interval)
            or self.end_of_epoch(runner.train_dataloader, batch_idx)
            or self.is_last_train_iter(runner)
        ):
            eta = timedelta(seconds=round(runner.message_hub.get_info("eta", 0)))
            line = f"{epoch}  step {runner.iter + 1}/{runner.max_iters}  eta: {eta}"
            terms = [name for name in outputs or () if name.startswith("loss_")]
            for figure in self._figures(runner, ["loss", "images/s", "data_wait", "lr", *terms]):
                line += f"  {figure}" if len(line) + 2 + len(figure) <= _LINE_WIDTH else ""
            _show(runner, line)

    def _figures(self, runner: Runner, names: list[str]) -> list[str]:
        """Means over the logger's window."""
        histories = runner.message_hub.log_scalars
        formats = {"data_wait": ".0%", "images/s": ".1f", "lr": ".1e"}
        figures = []
        for name in names:
            if (history := histories.get(f"train/{name}")) is not None:
                value = history.current() if name == "lr" else history.mean(runner.log_processor.window_size)
                figures.append(f"{name}: {value:{formats.get(name, '.3f')}}")
        return figures

    def before_val(self, runner: Runner) -> None:
        self._evaluation_bar = _progress_bar(runner, len(runner.val_dataloader), "image", desc="validation")

    def before_test(self, runner: Runner) -> None:
        self._evaluation_bar = _progress_bar(runner, len(runner.test_dataloader), "image", desc="test")

    def after_val_iter(self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: object = None) -> None:
        if self._evaluation_bar is not None:
            self._evaluation_bar.update()

    after_test_iter = after_val_iter

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if self._evaluation_bar is not None:
            self._evaluation_bar.close()
        line = "Metrics:"
        for name, value in (metrics or {}).items():
            figure = f"  {name} {value:.3f}" if isinstance(value, float) else f"  {name} {value}"
            if len(line) + len(figure) > _LINE_WIDTH:
                _show(runner, line)
                line = " " * len("Metrics:")
            line += figure
        _show(runner, line)

    after_test_epoch = after_val_epoch

    def close(self) -> None:
        """Remove the progress bars."""
        for bar in (self._evaluation_bar, self._bar):
            if bar is not None:
                bar.close()


def _is_shown(runner: Runner) -> bool:
    return runner.logger.handlers[0].level <= logging.INFO  # on rank 0, unless `log_level` is higher


def _show(runner: Runner, line: str) -> None:
    if _is_shown(runner):
        tqdm.write(line, sys.stdout)
        sys.stdout.flush()


def _progress_bar(runner: Runner, total: int, unit: str, **options: Any) -> tqdm | None:
    if not _is_shown(runner) or not sys.stdout.isatty():
        return None
    return tqdm(total=total, unit=unit, file=sys.stdout, leave=False, dynamic_ncols=True, **options)
