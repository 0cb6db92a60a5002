"""How many images a training plan decodes: the real plan, tile order and cache, over a dataset without files."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from openvocab.data.dataset import RegionTextDataset
from openvocab.data.table import AnnotationTable, Faults
from openvocab.loading.samples import Augmentation, TrainingSamples


class Decodes(NamedTuple):
    """per_sample: decodes a sample, on all ranks.
    most_cached: the most images that a worker kept.
    distinct: (steps,) the number of different images in each step's mosaics.
    """

    per_sample: float
    most_cached: int
    distinct: np.ndarray


class _CountingDataset(RegionTextDataset):
    image_root, reads = Path(), 0

    def __init__(self, count):
        images = {"file": [""] * count, "width": [1] * count, "height": [1] * count}
        regions = {"image": [0], "label": [0], "box": [[0, 0, 1, 1]]}
        super().__init__(AnnotationTable.build("", "detection", {"name": ["dot"]}, images, regions, Faults()), [])

    def read_image(self, row, long_side=None):
        self.reads += 1
        return np.empty((1, 1, 3), np.uint8)


def count_decodes(plan):
    """For an epoch of a `BatchPlan`."""
    dataset, shown, most_cached = _CountingDataset(plan.images), defaultdict(set), 0
    for rank in range(plan.world_size):
        workers = defaultdict(lambda: TrainingSamples([dataset], 640, Augmentation(window=plan.window)))
        for number, (worker, keys) in enumerate(plan.assignments(rank, 0, 0, 1)):
            samples = workers[worker]
            samples.cache.capacity = plan.images_per_worker
            for key in keys:
                shown[number // plan.accumulation].update(samples.read_tiles(key, 4)[0])
            most_cached = max(most_cached, len(samples.cache))
    distinct = np.array([len(tiles) for tiles in shown.values()])
    return Decodes(dataset.reads / (plan.steps * plan.total_batch), most_cached, distinct)
