"""Which images make which training sample. All of it follows from the seed, so resuming is exact.

An epoch is a shuffle of the dataset, cut into windows. The samples of a window take all their tiles from it, and one
loader worker makes them all. So an image is decoded once an epoch, and is shown in four mosaics.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

TILES = 8  # a mosaic's four, and four more for MixUp
WINDOW = 128
CACHED_IMAGES = 2048


class SampleKey(NamedTuple):
    """All that determines a sample.

    position: its place in the epoch's shuffle. Past the end, the shuffle starts again.
    window: the positions that its tiles come from. By default, all windows of an epoch have one size.
    """

    seed: int
    epoch: int
    position: int
    epochs_left: int
    window: range | None = None


@dataclass(frozen=True)
class TileOrder:
    """Chooses a sample's tiles, so that each image of a window is used as often as any other.

    count: the number of images.
    window: the size of a window, for a key that names none. None draws tiles independently from the whole dataset.
    """

    count: int
    window: int | None

    def tiles(self, key: SampleKey) -> list[int]:
        """Choose a sample's TILES image indices. The first ones of an epoch's samples are a shuffle of the dataset."""
        shuffle = _shuffle(self.count, key.seed, key.epoch)
        if self.window is None:
            random = np.random.default_rng([key.seed, key.epoch, key.position, 1])
            return [int(shuffle[key.position % self.count]), *random.integers(self.count, size=TILES - 1).tolist()]
        size = min(self.window, self.count)
        start = key.position // size * size
        window = key.window or range(start, start + size)
        positions = _tile_positions(window, key.seed, key.epoch)[key.position - window.start]
        return shuffle[positions % self.count].tolist()

    def finished(self, key: SampleKey) -> list[int]:
        """List the image indices of the key's window if it is the window's last sample, and otherwise none."""
        if key.window is None or key.position != key.window[-1]:
            return []
        return _shuffle(self.count, key.seed, key.epoch).take(key.window, mode="wrap").tolist()


@lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(np.arange(count, dtype=np.int32))


@lru_cache(maxsize=256)
def _tile_positions(window: range, seed: int, epoch: int) -> np.ndarray:
    """(len(window), TILES): each column is a permutation of the window, and the first is the window itself.

    A mosaic takes a tile from each quarter of the window, so each quarter of the mosaics shows every image once.
    """
    size, random = len(window), np.random.default_rng([seed, epoch, window.start, 2])
    quarters = np.arange(size) * 4 // size
    shuffles = np.argsort(quarters + random.random((TILES, size)))  # within each quarter
    columns = [np.roll(shuffles[tile], -(tile * size // 4)) for tile in range(1, TILES)]
    return window.start + np.stack([np.arange(size), *columns], 1)


@dataclass(frozen=True)
class BatchPlan:
    """How a total batch is shared among ranks, accumulation and loader workers.

    An epoch's positions are cut into lanes, and its batches come from the lanes in turn. Each lane goes through its
    windows one by one. The lanes do not depend on the number of ranks, and so neither do the samples of a step.

    images: the samples of an epoch.
    total_batch, batch_size: the samples of an optimizer step on all ranks, and of one batch.
    world_size, workers: the ranks, and the loader processes of each.
    window: the most images in a window, which is a whole number of batches.
    cached_images: the most images in the windows of all lanes, or `total_batch` if that is more. The workers of all
        ranks together keep this many decoded.
    """

    images: int
    total_batch: int
    batch_size: int
    world_size: int
    workers: int
    window: int = WINDOW
    cached_images: int = CACHED_IMAGES

    @property
    def accumulation(self) -> int:
        """The batches that each rank takes in an optimizer step."""
        return self.total_batch // (self.batch_size * self.world_size)

    @property
    def steps(self) -> int:
        """The optimizer steps per epoch. The last is filled up from the epoch's first images."""
        return -(-self.images // self.total_batch)

    @cached_property
    def window_batches(self) -> int:
        """The batches in a whole window."""
        return max(1, min(self.window // self.batch_size, self.cached_images // self.total_batch))

    @cached_property
    def lanes(self) -> int:
        """The number of lanes: one for each batch of a step.

        Small steps take turns among several such sets, which spreads out repeats.
        """
        whole_windows = min(self.steps, self.cached_images // self.total_batch) // self.window_batches
        return self.total_batch // self.batch_size * max(1, min(self.workers, whole_windows))

    @property
    def windows_per_worker(self) -> int:
        """The most windows that a worker is in the middle of."""
        return -(-self.lanes // (self.world_size * max(1, self.workers)))

    @property
    def images_per_worker(self) -> int:
        """The decoded images that a worker must keep."""
        return self.windows_per_worker * self.window_batches * self.batch_size

    @property
    def prefetched_batches(self) -> int:
        """How far a worker runs ahead. If workers take turns at the lanes, each prepares a window while it waits."""
        take_turns = self.lanes % (self.world_size * max(1, self.workers)) > 0
        return max(2, self.window_batches) if take_turns else 2

    def batches(self, rank: int, seed: int, first_step: int, epochs: int) -> Iterator[list[SampleKey]]:
        """Yield one rank's batches from `first_step` to the end of training."""
        return (keys for _, keys in self.assignments(rank, seed, first_step, epochs))

    def assignments(self, rank: int, seed: int, first_step: int, epochs: int) -> Iterator[tuple[int, list[SampleKey]]]:
        """Yield `batches`, each after the index of the worker that makes it. A window stays with one worker."""
        per_step = self.total_batch // self.batch_size
        free = deque(list(range(max(1, self.workers))) * self.windows_per_worker)
        worker_of_lane: dict[int, int] = {}
        for number in range(first_step * per_step + rank, epochs * self.steps * per_step, self.world_size):
            epoch, index = divmod(number, self.steps * per_step)
            turn, lane = divmod(index, self.lanes)
            positions, window = self._batch(lane, turn)
            if lane in worker_of_lane and positions.start == window.start:
                free.append(worker_of_lane.pop(lane))
            if lane not in worker_of_lane:
                worker_of_lane[lane] = free.popleft()
            yield worker_of_lane[lane], [SampleKey(seed, epoch, at, epochs - epoch, window) for at in positions]

    def _batch(self, lane: int, turn: int) -> tuple[range, range]:
        """The positions of a lane's batch number `turn`, and of its window."""
        shortest, longer_lanes = divmod(self.steps * self.total_batch // self.batch_size, self.lanes)
        lane_start, length = lane * shortest + min(lane, longer_lanes), shortest + (lane < longer_lanes)

        def positions(start: int, stop: int) -> range:
            return range((lane_start + start) * self.batch_size, (lane_start + stop) * self.batch_size)

        # Long lanes change windows at different steps, so that every step decodes equally many images.
        shift = lane * self.window_batches // self.lanes if length > 2 * self.window_batches else 0
        first = turn - (turn + shift) % self.window_batches
        return positions(turn, turn + 1), positions(max(first, 0), min(first + self.window_batches, length))
