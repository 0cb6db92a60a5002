"""How often the host waits for the GPU's queue to drain, as `torch.cuda.set_sync_debug_mode` reports it.

It does not report a wait for one event, which is how results are read late.
"""

import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager

import torch
from mmengine.hooks import Hook

from benchmarks.gpu.setup import short_run, small_models
from openvocab import Detector
from openvocab.engine import jobs
from tests.builders import random_image

_WATCHED_STEPS = range(2, 5)  # after the warm-up, and before the end of the epoch is logged


def check_synchronisation(setup):
    if setup.on_gpu:
        with _recording_syncs(setup) as places:
            torch.ones(1, device="cuda").item()
        assert places, "PyTorch does not report synchronisations, so this check would pass whatever happens."
    images, passed = [random_image(300, 200, seed) for seed in range(2)], []
    for name, model in small_models().items():
        config = short_run(setup, model, {"optim_wrapper.precision": setup.precision})
        runner, watcher = jobs.build_runner(config, setup.folder / name, setup.device), _StepWatcher(setup)
        runner.register_hook(watcher, "LOWEST")
        runner.train()
        limit = 2 if name == "EdaDet" else 0
        passed.append(_report(f"{name}, a whole training step", watcher.places, len(_WATCHED_STEPS), limit))

        options = {"device": setup.device, "precision": setup.precision, "engine": "torch", "score_thr": 0.01}
        detector = Detector(config.load_from, **options)
        detector(images)
        with _recording_syncs(setup) as places:
            detector(images)
        passed.append(_report(f"{name}, predicting a batch", places, 1, limit=2))
    assert all(passed), "The host waits for the GPU too often."


def _report(what, places, repeats, limit):
    """Print where the host waited, and return whether that was within the limit."""
    print(f"{what}: {len(places) / repeats:.3g} synchronisations (at most {limit})")
    for place, times in Counter(places).most_common():
        print(f"  {times} at {place}")
    return len(places) <= limit * repeats


@contextmanager
def _recording_syncs(setup):
    """Yields a list, which has the file and line of each synchronisation once the block ends."""
    places, set_mode = [], torch.cuda.set_sync_debug_mode if setup.on_gpu else lambda mode: None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_mode("warn")
        try:
            yield places
        finally:
            set_mode("default")
    places += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


class _StepWatcher(Hook):
    """Records all that happens in the watched steps: loading, the optimizer and the other hooks too."""

    def __init__(self, setup):
        self.setup, self.places, self._recording = setup, None, ExitStack()

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if batch_idx == _WATCHED_STEPS.start:
            self.places = self._recording.enter_context(_recording_syncs(self.setup))
        elif batch_idx == _WATCHED_STEPS.stop:
            self._recording.close()
