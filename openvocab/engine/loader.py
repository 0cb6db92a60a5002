"""Training batches, from a config's `train_dataloader`."""

import gc
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from itertools import tee
from typing import Any, cast

import torch
from mmengine.dist import get_dist_info
from mmengine.registry import DATASETS
from torch.utils.data import DataLoader, Dataset

from openvocab.data.dataset import RegionTextDataset, open_dataset
from openvocab.errors import UserError, check_keys
from openvocab.loading.batch import Batch, collate
from openvocab.loading.order import CACHED_IMAGES, BatchPlan, SampleKey
from openvocab.loading.samples import Augmentation, Sample, TrainingSamples
from openvocab.models.base import OpenVocabularyDetector

DATASETS.register_module("RegionTextDataset", module=open_dataset)

LOADER_KEYS = (
    *("dataset", "batch_size", "total_batch_size", "num_workers", "augmentation", "cached_images"),
    *("pipeline", "vocabulary_size", "synonyms", "min_negative_count", "balance"),
)


def build_datasets(configs: dict[str, Any] | Sequence[dict[str, Any]]) -> list[RegionTextDataset]:
    """Open a dataloader's `dataset`: one config or a list. One with a `type` may be any dataset of MMDetection."""
    each = [configs] if isinstance(configs, dict) else configs
    return [dataset for config in each for dataset in _build_dataset(dict(config))]


def _build_dataset(config: dict[str, Any]) -> list[RegionTextDataset]:
    if config.get("type", "RegionTextDataset") != "RegionTextDataset":
        from openvocab.loading.mmdet_datasets import read_mmdet_dataset  # slow to import, and seldom needed

        return read_mmdet_dataset(config)
    config.pop("type", None)
    if "pipeline" in config:
        raise UserError("A dataset has no `pipeline`. Training transforms go in `train_dataloader.pipeline`.")
    check_keys("dataset", config, signature(open_dataset).parameters)
    return [open_dataset(**config)]


class TrainingLoader:
    """Makes the training batches. Its length is the number of optimizer steps in an epoch.

    dataset: one dataset's config, or a list of them to mix.
    batch_size: the most images that a GPU takes at a time.
    total_batch_size: the images of an optimizer step, on all GPUs together; `batch_size` on each by default.
    num_workers: the loader processes of each rank.
    augmentation: the fields of `Augmentation`.
    cached_images: the decoded images that the workers of all ranks keep together; see `BatchPlan`.
    samples: `pipeline` and the other options of `TrainingSamples`.
    """

    def __init__(
        self,
        model: OpenVocabularyDetector,
        dataset: dict[str, Any] | Sequence[dict[str, Any]],
        batch_size: int,
        total_batch_size: int | None = None,
        num_workers: int = 0,
        augmentation: dict[str, Any] | None = None,
        cached_images: int = CACHED_IMAGES,
        **samples: Any,
    ) -> None:
        check_keys("train_dataloader.augmentation", augmentation or (), signature(Augmentation).parameters)
        self.rank, world_size = get_dist_info()
        total = total_batch_size or batch_size * world_size
        if total % world_size:
            raise UserError(f"The total batch of {total} can't be shared by {world_size} processes. Change either.")
        share = total // world_size
        batch_size = max(size for size in range(1, batch_size + 1) if share % size == 0)
        size, settings = model.settings.input_size, Augmentation(**augmentation or {})
        self.dataset = TrainingSamples(
            build_datasets(dataset), size, settings, model.trains_masks, resize=model.settings.resize, **samples
        )
        window = settings.window or batch_size
        self.plan = BatchPlan(len(self.dataset), total, batch_size, world_size, num_workers, window, cached_images)
        if settings.mosaic and settings.window:
            self.dataset.cache.capacity = self.plan.images_per_worker

    def __len__(self) -> int:
        return self.plan.steps

    def stream(self, seed: int, first_step: int, epochs: int) -> Iterator[Batch]:
        """Yield this rank's batches from `first_step` to the end of training, with no pause between epochs."""
        # A DataLoader deals batches to its workers in turn. The plan chooses the worker, so each has its own loader.
        order, *copies = tee(self.plan.assignments(self.rank, seed, first_step, epochs), 1 + max(1, self.plan.workers))
        with ExitStack() as stack:
            workers = [stack.enter_context(self._worker(_assigned_to(at, copy))) for at, copy in enumerate(copies)]
            for worker, _ in order:
                yield next(workers[worker])

    @contextmanager
    def _worker(self, keys: Iterable[list[SampleKey]]) -> Iterator[Iterator[Batch]]:
        """The batches of one worker process, or of this process if the plan has no workers."""
        loader = DataLoader(
            cast(Dataset[Sample], self.dataset),
            batch_sampler=keys,
            num_workers=min(1, self.plan.workers),
            prefetch_factor=self.plan.prefetched_batches if self.plan.workers else None,
            collate_fn=partial(collate, vocabulary_size=self.dataset.vocabulary.size),
            pin_memory=torch.cuda.is_available(),
            worker_init_fn=_outlast_preemption,
        )
        # A forked worker must not collect our garbage: freeing a runtime or a decoder there waits for its lost threads.
        gc.freeze()
        try:
            batches = iter(loader)
        finally:
            gc.unfreeze()
        try:
            yield batches
        finally:  # at exit Python would wait for ever for workers that ignore SIGTERM
            getattr(batches, "_shutdown_workers", lambda: None)()


def _assigned_to(worker: int, assignments: Iterable[tuple[int, list[SampleKey]]]) -> Iterator[list[SampleKey]]:
    return (keys for assigned, keys in assignments if assigned == worker)


def _outlast_preemption(worker: int) -> None:
    """SIGTERM goes to every process of a job, and the step in progress still needs its batches."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
