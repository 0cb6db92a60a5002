"""Measuring any trainer's rate in the same way, from a call at the end of each of its steps."""

import time

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from openvocab.files import write_json


@HOOKS.register_module()
class RateMeter(Hook):
    """Writes images/s and peak memory to a JSON file, and then ends the training by SystemExit.

    path: the file. batch_size: the images of a step.
    warm_up: the steps that are left out. seconds: how long to measure after them.
    """

    def __init__(self, path, batch_size, warm_up, seconds):
        self.path, self.batch_size, self.seconds = path, batch_size, seconds
        self._steps, self._started, self._peak_bytes = -warm_up, None, 0

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.count_step(runner.message_hub.log_scalars)

    def count_step(self, logged=None):
        """logged: MMEngine's histories by name. Only our loop logs how long it waits for data."""
        self._steps += 1
        if self._steps == 0:
            torch.cuda.empty_cache()  # cuDNN's search for algorithms leaves large blocks behind
            self._started = _time_when_idle()
        if self._steps <= 0:
            return
        # Reserved memory includes the pools of CUDA graphs. MMEngine's logger resets PyTorch's own peaks.
        self._peak_bytes = max(self._peak_bytes, torch.cuda.memory_reserved())
        if time.perf_counter() - self._started > self.seconds:
            rate = self._steps * self.batch_size / (_time_when_idle() - self._started)
            waited = None
            if logged and "train/data_wait" in logged:
                shares, rates = (logged[f"train/{name}"].data[0][-self._steps :] for name in ("data_wait", "images/s"))
                waited = float(np.average(shares, weights=1 / rates))  # by each step's duration
            write_json(self.path, {"images/s": rate, "data_wait": waited, "GB": self._peak_bytes / 1e9})
            raise SystemExit(0)


def _time_when_idle():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
