"""The training loop. An iteration is an optimizer step, however many batches are accumulated for it."""

import math
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import torch
from mmengine.registry import LOOPS
from mmengine.runner import EpochBasedTrainLoop, Runner

from openvocab.engine.launch import wait_for_ranks
from openvocab.engine.loader import TrainingLoader
from openvocab.engine.step import GraphedTrainStep, StepResult, TrainStep
from openvocab.errors import UserError
from openvocab.loading.batch import Batch
from openvocab.transfer import HostCopy, sum_over_ranks, upload

_LOGGED_STEPS = 10_000  # MMEngine copies a scalar's whole history whenever it adds to it
_SAMPLES_TO_JUDGE = 1000


class _StepReport(NamedTuple):
    """A step's numbers from all ranks, on their way to the host.

    values: the stop signals, the unreadable images, the gradient's norm, and then a value for each of `loss_names`.
    """

    values: HostCopy
    loss_names: list[str]


@contextmanager
def _explaining_dead_workers() -> Iterator[None]:
    """PyTorch raises this from a signal handler, and so anywhere in the loop."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise UserError(
            "A loader worker was killed, most likely for lack of memory or of shared memory (/dev/shm). Lower "
            "train_dataloader.num_workers or cached_images, and continue with --resume."
        ) from error


@LOOPS.register_module()
class TrainLoop(EpochBasedTrainLoop):
    """Reads each step's losses only after the next step is queued, so that the GPU always has work.

    Hooks therefore get the losses of the step before. In a run's first step, they get its own.

    max_epochs, max_iters: the run's length. `max_iters` counts optimizer steps, and takes the place of `max_epochs`.
        The last epoch is then cut short, and `val_interval` still counts epochs.
    max_unreadable: the run stops when more than this share of samples had an image that could not be read.
    max_bad_steps: it stops when this many steps in a row had a loss or gradient that is not finite.
    The other arguments are EpochBasedTrainLoop's.
    """

    _epoch: int
    _iter: int
    _max_iters: int

    def __init__(
        self,
        runner: Runner,
        dataloader: dict[str, Any],
        max_epochs: int | None = None,
        max_iters: int | None = None,
        max_unreadable: float = 0.05,
        max_bad_steps: int = 30,
        **kwargs: Any,
    ) -> None:
        if (length := max_epochs if max_iters is None else max_iters) is None or length < 1:
            raise UserError("train_cfg needs a `max_epochs` or a `max_iters` of at least 1.")
        loader = TrainingLoader(runner.detector, **dataloader)
        super().__init__(runner, loader, math.ceil(max_iters / len(loader)) if max_iters else max_epochs, **kwargs)
        self._max_iters = max_iters or self._max_iters
        self.max_unreadable, self.max_bad_steps = max_unreadable, max_bad_steps
        self._got_sigterm = self._any_rank_got_sigterm = False
        self._samples = self._unreadable = self._bad_steps = 0
        self.non_finite_losses = 0  # in a row, up to the last step that was read
        self._seconds_waited = 0.0
        self._reported: set[str] = set()
        self._unread: list[_StepReport] = []
        self._log_values: deque[dict[str, float]] = deque(maxlen=2)  # of the last two steps that were read

    def resume_after(self, steps: int, epochs: int) -> None:
        """Continue after this many steps and finished epochs. An epoch that `max_iters` cut short goes on."""
        is_finished = steps >= self._max_iters
        self._iter, self._epoch = steps, epochs if is_finished else min(epochs, steps // len(self.dataloader))

    def run(self) -> torch.nn.Module:
        runner, samples, plan = self.runner, self.dataloader.dataset, self.dataloader.plan
        precision = str(runner.optim_wrapper.dtype).removeprefix("torch.")
        for line in samples.summary():
            runner.logger.info(line)
        runner.logger.info(
            f"Total batch size {plan.total_batch} = batch size {plan.batch_size} × accumulation {plan.accumulation} × "
            f"world size {plan.world_size}, in {precision} on {runner.detector.device}"
        )
        runner.detector.prepare_training(samples.vocabulary.prompts, runner.detector.device)
        kind = GraphedTrainStep if runner.cfg.get("cuda_graphs") else TrainStep
        self._step = kind(runner.model, runner.optim_wrapper, plan.accumulation)
        self._batches = self.dataloader.stream(runner.seed, self._iter, self._max_epochs)
        with closing(self._step), closing(self._batches), self._noticing_sigterm(), _explaining_dead_workers():
            return super().run()

    def run_epoch(self) -> None:
        runner, steps = self.runner, len(self.dataloader)
        runner.call_hook("before_train_epoch")
        runner.model.train()
        for history in runner.message_hub.log_scalars.values():
            history.max_length = _LOGGED_STEPS
        start = self._epoch * steps
        indices = range(self._iter - start, min(steps, self._max_iters - start))
        for index in indices:
            self._run_step(index, is_last=index == indices[-1])
            if self._any_rank_got_sigterm:
                self._save_and_exit()
        # One bad batch is skipped like any other, but a run must not end well in the middle of a bad stretch.
        if self._iter == self._max_iters and (self.non_finite_losses > 1 or self._bad_steps == self._iter):
            self._stop_as_not_finite()
        runner.call_hook("after_train_epoch")
        self._epoch += 1

    def _run_step(self, index: int, is_last: bool) -> None:
        """Hooks get the step's first batch. The others are not loaded until they are needed."""
        runner, plan = self.runner, self.dataloader.plan
        started, self._seconds_waited = time.perf_counter(), 0.0
        first = [self._next_batch()]
        runner.call_hook("before_train_iter", batch_idx=index, data_batch=first)
        batches = chain(first, (self._next_batch() for _ in range(plan.accumulation - 1)))
        self._unread.append(self._share(self._step(batches, seed=hash((runner.seed, self._iter)))))
        leave = 0 if is_last or not self._log_values else 1  # an epoch's checkpoint must know of all its bad steps
        self._read_reports(leave)
        log_values = self._log_values[-1 if leave else 0]
        seconds = time.perf_counter() - started
        speed = {"images/s": plan.total_batch / seconds, "data_wait": self._seconds_waited / seconds}
        outputs = {name: torch.tensor(value) for name, value in (log_values | speed).items()}  # as hooks expect
        runner.call_hook("after_train_iter", batch_idx=index, data_batch=first, outputs=outputs)
        self._iter += 1

    def _next_batch(self) -> Batch:
        started = time.perf_counter()
        batch = next(self._batches)
        self._seconds_waited += time.perf_counter() - started
        return batch

    def _share(self, result: StepResult) -> _StepReport:
        for message in sorted(set(result.skipped) - self._reported):
            self.runner.logger.warning(f"Skipped: {message}")
        self._reported.update(result.skipped)
        counts = upload(torch.tensor([self._got_sigterm, len(result.skipped)]), result.grad_norm.device)
        values = torch.stack([*counts, result.grad_norm / self.runner.world_size, *result.losses.values()])
        return _StepReport(HostCopy(sum_over_ranks(values)), list(result.losses))

    def _read_reports(self, leave: int) -> None:
        """Read all but the last `leave`. Every rank reads the same values in the same step, and so acts alike."""
        while len(self._unread) > leave:
            report = self._unread.pop(0)
            signals, unreadable, grad_norm, *losses = report.values.read().tolist()
            self._any_rank_got_sigterm |= signals > 0
            self._count_unreadable(round(unreadable))
            self._count_bad_steps(sum(losses), grad_norm)
            values = {"loss": sum(losses), **dict(zip(report.loss_names, losses, strict=True)), "grad_norm": grad_norm}
            self._log_values.append(values | ({"unreadable": self._unreadable} if self._unreadable else {}))

    def _count_unreadable(self, count: int) -> None:
        self._samples += self.dataloader.plan.total_batch
        self._unreadable += count
        tiles = self.dataloader.dataset.augmentation.tiles
        judged = self._samples >= min(_SAMPLES_TO_JUDGE, len(self.dataloader.dataset))
        if judged and self._unreadable > self.max_unreadable * tiles * self._samples:
            raise UserError(
                f"More than {self.max_unreadable:.0%} of the images could not be read. "
                f"{min(self._reported, default='')} `openvocab inspect` lists them all."
            )

    def _count_bad_steps(self, loss: float, grad_norm: float) -> None:
        self._bad_steps = 0 if math.isfinite(loss + grad_norm) else self._bad_steps + 1
        self.non_finite_losses = 0 if math.isfinite(loss) else self.non_finite_losses + 1
        if self._bad_steps >= self.max_bad_steps:
            self._stop_as_not_finite()

    def _stop_as_not_finite(self) -> NoReturn:
        raise UserError(
            f"The loss or its gradient has not been finite for {self._bad_steps} steps. Resume from the last "
            "checkpoint with a lower rate, or with optim_wrapper.precision=fp32."
        )

    def _save_and_exit(self) -> None:
        runner, name = self.runner, f"iter_{self._iter}.pth"
        runner.save_checkpoint(runner.work_dir, name, meta={"epoch": self._epoch, "iter": self._iter})
        wait_for_ranks()  # a launcher kills the job as soon as one rank has ended
        runner.logger.info(f"Stopped by SIGTERM, and saved {name}. Continue with --resume.")
        raise SystemExit(128 + signal.SIGTERM)

    @contextmanager
    def _noticing_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_got_sigterm", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)
