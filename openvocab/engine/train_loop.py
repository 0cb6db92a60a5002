"""The training loop. An iteration is an optimizer step, however many batches are accumulated for it."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmengine.registry import LOOPS
from mmengine.runner import EpochBasedTrainLoop
from torch import Tensor

from openvocab.data.batch import Batch
from openvocab.engine.loader import TrainingLoader
from openvocab.errors import UserError

_LOGGED_STEPS = 10_000  # MMEngine copies a scalar's whole history whenever it adds to it
_SAMPLES_TO_JUDGE = 1000


@LOOPS.register_module()
class TrainLoop(EpochBasedTrainLoop):
    """max_unreadable: the run stops when more than this share of samples had an image that could not be read.
    max_bad_steps: it stops when this many steps in a row had a loss or gradient that is not finite.
    The other arguments are EpochBasedTrainLoop's.
    """

    _epoch: int
    _iter: int

    def __init__(
        self, runner: Any, dataloader: Any, max_unreadable: float = 0.05, max_bad_steps: int = 30, **kwargs: Any
    ) -> None:
        super().__init__(runner, TrainingLoader(runner.detector, **dataloader), **kwargs)
        self.max_unreadable, self.max_bad_steps = max_unreadable, max_bad_steps
        self._terminated = False
        self._samples = self._unreadable = self._bad_steps = 0
        self._reported: set[str] = set()

    def run(self) -> torch.nn.Module:
        runner, samples, plan = self.runner, self.dataloader.dataset, self.dataloader.plan
        for line in samples.summary():
            runner.logger.info(line)
        runner.logger.info(
            f"A step is {plan.total_batch} images: {plan.world_size} processes × {plan.accumulation} batches × "
            f"{plan.batch_size}, in {runner.optim_wrapper.dtype}"
        )
        runner.detector.prepare_training(samples.vocabulary.prompts, runner.optim_wrapper.device)
        self._batches = self.dataloader.stream(runner.seed, self._iter, self._max_epochs)
        with closing(self._batches), self._noticing_sigterm():
            return super().run()

    def run_epoch(self) -> None:
        runner, steps = self.runner, len(self.dataloader)
        runner.call_hook("before_train_epoch")
        runner.model.train()
        for history in runner.message_hub.log_scalars.values():
            history.max_length = _LOGGED_STEPS
        for index in range(self._iter - self._epoch * steps, steps):
            started = time.perf_counter()
            batches = list(islice(self._batches, self.dataloader.plan.accumulation))
            waited = time.perf_counter() - started
            runner.call_hook("before_train_iter", batch_idx=index, data_batch=batches)
            outputs, terminated = self._step(batches)
            seconds = time.perf_counter() - started
            outputs |= {"images/s": self.dataloader.plan.total_batch / seconds, "data_wait": waited / seconds}
            runner.call_hook("after_train_iter", batch_idx=index, data_batch=batches, outputs=outputs)
            self._iter += 1
            if terminated:
                name = f"iter_{self._iter}.pth"
                runner.save_checkpoint(runner.work_dir, name, meta={"epoch": self._epoch, "iter": self._iter})
                runner.logger.info(f"Stopped by SIGTERM, and saved {name}. Continue with --resume.")
                raise SystemExit(128 + signal.SIGTERM)
        runner.call_hook("after_train_epoch")
        self._epoch += 1

    def _step(self, batches: Sequence[Batch]) -> tuple[dict[str, float], bool]:
        """Gives what is logged, and whether any rank was told to stop."""
        runner, wrapper = self.runner, self.runner.optim_wrapper
        # DDP averages over ranks, and accumulation adds.
        scale = runner.world_size if runner.detector.sums_over_batch else 1 / len(batches)
        totals: dict[str, Tensor] = {}
        for index, batch in enumerate(batches):
            torch.manual_seed(hash((runner.seed, self._iter, runner.rank * len(batches) + index)))  # for dropout
            with runner.model.no_sync() if runner.distributed and index < len(batches) - 1 else nullcontext():
                with wrapper.autocast():
                    losses = runner.model(runner.detector.to_device(batch))
                wrapper.backward(sum(losses.values()) * scale)
            totals = {name: totals.get(name, 0) + loss.detach() for name, loss in losses.items()}
        grad_norm = wrapper.step()

        skipped = [message for batch in batches for message in batch.skipped]
        notes = torch.tensor([self._terminated, len(skipped)], device=wrapper.device)
        shared = torch.cat([notes, torch.stack(list(totals.values())) * scale / runner.world_size])
        all_reduce(shared)
        terminated, unreadable, *values = shared.tolist()
        self._count_unreadable(skipped, round(unreadable))
        self._check_finite(grad_norm + sum(values))
        outputs = {"loss": sum(values), **dict(zip(totals, values, strict=True)), "grad_norm": grad_norm}
        return outputs | ({"unreadable": self._unreadable} if self._unreadable else {}), terminated > 0

    def _count_unreadable(self, own: list[str], count: int) -> None:
        for message in sorted(set(own) - self._reported):
            self.runner.logger.warning(f"Skipped: {message}")
        self._reported.update(own)
        self._samples += self.dataloader.plan.total_batch
        self._unreadable += count
        tiles = self.dataloader.dataset.augmentation.tiles
        judged = self._samples >= min(_SAMPLES_TO_JUDGE, len(self.dataloader.dataset))
        if judged and self._unreadable > self.max_unreadable * tiles * self._samples:
            raise UserError(
                f"More than {self.max_unreadable:.0%} of the images could not be read. "
                f"{min(self._reported, default='')} `openvocab inspect` lists them all."
            )

    def _check_finite(self, value: float) -> None:
        self._bad_steps = 0 if math.isfinite(value) else self._bad_steps + 1
        if self._bad_steps >= self.max_bad_steps:
            raise UserError(
                f"The loss or its gradient has not been finite for {self._bad_steps} steps. The last checkpoint is "
                "sound: resume from it with a lower rate, or with optim_wrapper.precision=fp32."
            )
        if self._bad_steps:  # the step was skipped, but its forward pass has reached BatchNorm's statistics
            for name, buffer in self.runner.detector.named_buffers():
                if name.endswith(("running_mean", "running_var")):
                    buffer.nan_to_num_(*[float(name.endswith("var"))] * 3)

    @contextmanager
    def _noticing_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)
