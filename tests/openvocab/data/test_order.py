from collections import Counter

import numpy as np
import pytest

from benchmarks.decodes import count_decodes
from openvocab.loading.order import BatchPlan, TileOrder


@pytest.mark.parametrize(("ranks", "workers"), [(1, 4), (4, 4), (8, 4), (32, 4), (1, 0), (4, 2), (8, 8), (4, 3)])
def test_a_total_batch_of_512_decodes_each_image_once_in_bounded_memory(ranks, workers):
    found = count_decodes(BatchPlan(12_000, 512, 16, ranks, workers))
    assert found.per_sample < 1.05
    assert found.most_cached <= 2048 / (ranks * max(1, workers)) + 64
    assert np.median(found.distinct) == 4 * 512
    assert found.distinct.min() >= 2 * 512


@pytest.mark.parametrize(("total", "batch_size", "ranks"), [(128, 16, 1), (96, 12, 2), (16, 16, 1), (512, 4, 1)])
def test_other_batches_decode_each_image_once(total, batch_size, ranks):
    assert count_decodes(BatchPlan(6_000, total, batch_size, ranks, 4)).per_sample < 1.05


@pytest.mark.parametrize(("images", "total", "workers"), [(5, 5, 0), (704, 16, 0), (704, 16, 4), (6144, 512, 4)])
def test_every_image_is_once_in_each_place_of_a_mosaic(images, total, workers):
    plan, order = BatchPlan(images, total, min(total, 16), 1, workers), TileOrder(images, 128)
    tiles = np.array([order.tiles(key) for batch in plan.batches(0, 0, 0, 1) for key in batch])
    assert all(Counter(place.tolist()) == dict.fromkeys(range(images), 1) for place in tiles.T)
    assert np.mean([len(set(mosaic)) for mosaic in tiles[:, :4].tolist()]) > 3.5


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("window", [6, 128])
def test_steps_hold_the_same_samples_on_any_number_of_ranks_and_after_a_resume(workers, window):
    def steps(world_size, first=0):
        plan = BatchPlan(100, 8, 2, world_size, workers, window)
        ranks = [list(plan.batches(rank, 0, first, 2)) for rank in range(world_size)]
        size = plan.accumulation
        return [sorted(batch for own in ranks for batch in own[at : at + size]) for at in range(0, len(ranks[0]), size)]

    assert steps(1) == steps(2) == steps(4)
    assert steps(2, first=17) == steps(1)[17:]
    assert sorted(key.position for step in steps(1)[:13] for batch in step for key in batch) == list(range(104))
