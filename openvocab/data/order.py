"""Which images make which training sample. All of it follows from the seed, so resuming is exact."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

TILES = 8  # a mosaic's four, and four more for MixUp
_MAX_WINDOWS_KEPT = 4


class Draw(NamedTuple):
    """All that determines a sample."""

    seed: int
    epoch: int
    position: int
    epochs_left: int


@dataclass(frozen=True)
class TileOrder:
    """Cuts each epoch's shuffle into windows, and takes a sample's tiles from one window.

    A worker that goes through a window decodes each of its images once, and uses each as often as any other.

    count: the number of images.
    window: the least number of images in a window. None draws tiles independently from the whole dataset.
    """

    count: int
    window: int | None

    @property
    def _windows(self) -> int:
        return max(1, self.count // (self.window or self.count))

    @property
    def largest_window(self) -> int:
        return -(-self.count // self._windows) if self.window else 0

    def tiles(self, draw: Draw) -> list[int]:
        """TILES image indices. The first ones of an epoch's samples are a shuffle of the dataset."""
        shuffle = _shuffle(self.count, draw.seed, draw.epoch)
        position = draw.position % self.count
        if self.window is None:
            others = np.random.default_rng([draw.seed, draw.epoch, draw.position, 1]).integers(
                self.count, size=TILES - 1
            )
            return [int(shuffle[position]), *others.tolist()]
        window = position * self._windows // self.count
        start, stop = (-(-edge * self.count // self._windows) for edge in (window, window + 1))
        return shuffle[start + _partners(stop - start, draw.seed, draw.epoch, window)[position - start]].tolist()


@lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(np.arange(count, dtype=np.int32))


@lru_cache(maxsize=2)
def _partners(size: int, seed: int, epoch: int, window: int) -> np.ndarray:
    """(size, TILES): each column is a permutation, and the first is the identity."""
    random = np.random.default_rng([seed, epoch, window, 2])
    return np.stack([np.arange(size), *(random.permutation(size) for _ in range(TILES - 1))], 1)


@dataclass(frozen=True)
class BatchPlan:
    """How a total batch is shared among ranks, accumulation and loader workers."""

    images: int
    total_batch: int
    batch_size: int
    world_size: int
    workers: int

    @property
    def accumulation(self) -> int:
        return self.total_batch // (self.batch_size * self.world_size)

    @property
    def steps(self) -> int:
        """Optimizer steps an epoch. The last is filled up from the epoch's first images."""
        return -(-self.images // self.total_batch)

    @property
    def windows_a_worker(self) -> int:
        """How many windows of decoded images a worker keeps. It takes turns among one for each accumulated batch."""
        return self.accumulation if self.accumulation <= _MAX_WINDOWS_KEPT else 1

    def batches(self, rank: int, seed: int, first_step: int, epochs: int) -> Iterator[list[Draw]]:
        """One rank's batches from `first_step` to the end of training."""
        count = self.steps * self.accumulation * self.world_size
        # Batches are dealt to the workers in turn. Give each a run of neighbouring positions, so it stays in a window.
        # The runs don't depend on the number of ranks, and so neither do the images of a step.
        lanes = self.total_batch // self.batch_size * max(1, self.workers)
        place = np.argsort(np.argsort(np.arange(count) % lanes, kind="stable"))
        for number in range(first_step * count // self.steps + rank, epochs * count, self.world_size):
            epoch, index = divmod(number, count)
            start = int(place[index]) * self.batch_size
            yield [Draw(seed, epoch, at, epochs - epoch) for at in range(start, start + self.batch_size)]
