"""A job of two ranks, in which rank 0's work takes longer than the collective timeout: slow_rank.py CONFIG FOLDER."""

import sys
import time
from datetime import timedelta

from mmengine.hooks import Hook
from torch import distributed

from openvocab.engine import jobs, launch
from openvocab.evaluation.evaluator import Evaluator
from tests.builders import HashTextEncoder

TIMEOUT = 3


def set_timeout(seconds):
    distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))


def slowed(method):
    def run(*arguments):
        if distributed.get_rank() == 0:
            time.sleep(TIMEOUT + 1)
        return method(*arguments)

    return run


class ShortTimeout(Hook):
    """Only around the slow work, so that a busy machine's ordinary steps can't time out."""

    def before_run(self, runner):
        set_timeout(TIMEOUT)

    def before_train_epoch(self, runner):
        distributed.barrier()  # stands for the first step's collective
        set_timeout(300)

    def after_val_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        set_timeout(TIMEOUT)

    def after_val(self, runner):
        distributed.barrier()
        set_timeout(300)


if __name__ == "__main__":
    config, folder = sys.argv[1:]
    HashTextEncoder.prepare_training = slowed(HashTextEncoder.prepare_training)
    Evaluator.score = slowed(Evaluator.score)
    runner = jobs.build_runner(jobs.read_config(config, ["train_cfg.max_epochs=1"]), folder)
    runner.register_hook(ShortTimeout())
    runner.train()
    launch.leave_job()
