"""Hooks that make a job fail, or tell what it did, in the processes that the tests start."""

import os
import signal
import time
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS


@HOOKS.register_module(force=True)
class Witness(Hook):
    """Writes each rank's evaluated rows and last weights. It can freeze BatchNorm, and send the process a signal."""

    def __init__(self, frozen_norms=False, signal_name=None, step=None, rank=0, while_saving=False, seconds_to_save=0):
        self.frozen_norms, self.signal_name, self.step, self.rank = frozen_norms, signal_name, step, rank
        self.while_saving, self.seconds_to_save, self.rows = while_saving, seconds_to_save, []

    def before_save_checkpoint(self, runner, checkpoint):
        time.sleep(self.seconds_to_save)

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if self.frozen_norms:
            runner.detector.eval()
        if runner.iter == self.step and runner.rank == self.rank:
            if self.while_saving:
                torch.save = lambda _, file: (file.write(b"half"), file.flush(), self._send())
            else:
                self._send()

    def _send(self):
        os.kill(os.getpid(), getattr(signal, self.signal_name))

    def after_val_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.rows.append(data_batch)

    def after_train(self, runner):
        seen = {"rows": self.rows, "weights": dict(runner.detector.named_parameters())}
        torch.save(seen, Path(runner.work_dir, f"rank{runner.rank}.pt"))
