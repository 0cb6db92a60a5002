from collections import Counter

import cv2
import numpy as np
import pytest
import torch

from openvocab.data import dataset as dataset_module
from openvocab.data.batch import collate
from openvocab.data.dataset import open_dataset
from openvocab.data.order import BatchPlan, Draw, TileOrder
from openvocab.data.samples import Augmentation, TrainingSamples
from openvocab.errors import UserError
from tests import datasets

COLOURS = {"blue": (255, 0, 0), "green": (0, 255, 0), "red": (0, 0, 255)}


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    """Black images of many sizes, each with one rectangle whose colour is its class. Every second has a mask."""
    folder, random = tmp_path_factory.mktemp("patches"), np.random.default_rng(0)
    content = {"images": [], "annotations": [], "categories": [{"id": name, "name": name} for name in COLOURS]}
    for index in range(12):
        size, name = random.integers(80, 600, 2), list(COLOURS)[index % 3]
        x, y, w, h = (np.tile(size, 2) * random.uniform([0, 0, 0.3, 0.3], [0.4, 0.4, 0.55, 0.55])).astype(int).tolist()
        image = np.zeros((*size[::-1], 3), np.uint8)
        image[y : y + h, x : x + w] = COLOURS[name]
        cv2.imwrite(str(folder / f"{index}.png"), image)
        content["images"].append(
            {"id": index, "file_name": f"{index}.png", "width": int(size[0]), "height": int(size[1])}
        )
        outline = [[x, y, x + w, y, x + w, y + h, x, y + h]] * (index % 2)
        content["annotations"].append(
            {"image_id": index, "category_id": name, "bbox": [x, y, w, h], "segmentation": outline}
        )
    return open_dataset(datasets.write_json(folder / "a.json", content))


def draws(count, epochs_left=9):
    return [Draw(0, 0, position, epochs_left) for position in range(count)]


@pytest.mark.parametrize("changes", [{}, {"mosaic": False}, {"refit_boxes": True, "scale": 0.7}, {"window": None}])
def test_boxes_masks_and_texts_follow_the_pixels(patches, changes):
    samples = TrainingSamples([patches], 192, Augmentation(**changes), masks=True)
    checked = 0
    for sample in (samples[draw] for draw in draws(40)):
        for box, label, mask, has_mask in zip(sample.boxes, sample.labels, sample.masks, sample.has_mask, strict=True):
            colour = COLOURS[samples.vocabulary.prompts[sample.prompt_ids[label]]]
            is_colour = np.abs(sample.pixels.astype(int) - colour).max(2) < 100
            (x1, y1), (x2, y2) = np.ceil(box[:2] + 1).astype(int), np.floor(box[2:] - 1).astype(int)
            assert is_colour[y1:y2, x1:x2].all()
            if len(sample.areas) == 1:
                np.testing.assert_allclose(
                    np.reshape(cv2.boundingRect(is_colour.astype(np.uint8)), (2, 2)).cumsum(0).ravel(), box, atol=2
                )
            if has_mask:
                x, y, w, h = cv2.boundingRect(np.ascontiguousarray(mask))
                np.testing.assert_allclose(np.array([x, y, x + w, y + h]) * 4, box, atol=5)
            checked += 1
    assert checked >= 40


def test_refitting_keeps_the_boxes_without_a_mask(patches):
    plain, refitted = (TrainingSamples([patches], 128, Augmentation(refit_boxes=each)) for each in (False, True))
    assert [len(plain[draw].boxes) for draw in draws(20)] == [len(refitted[draw].boxes) for draw in draws(20)]


def test_mosaic_ends_at_the_stated_epoch_in_mixed_datasets(patches):
    samples = TrainingSamples([patches, patches], 128, Augmentation(mosaic_off_epochs=2, mixup=0.5))
    assert max(len(samples[draw].areas) for draw in draws(24, epochs_left=3)) == 8
    assert {len(samples[draw].areas) for draw in draws(24, epochs_left=2)} == {1}


def test_a_sample_depends_only_on_its_draw_and_an_image_is_decoded_once(patches, monkeypatch):
    reads, read = [], dataset_module.read_image
    monkeypatch.setattr(dataset_module, "read_image", lambda *arguments: reads.append(1) or read(*arguments))
    used = TrainingSamples([patches], 128, Augmentation())
    last = [used[draw] for draw in draws(12)][-1]
    assert len(reads) == 12
    fresh = TrainingSamples([patches], 128, Augmentation())[draws(12)[-1]]
    np.testing.assert_equal(fresh, last)


@pytest.mark.parametrize("count", [5, 128, 700])
def test_every_image_is_used_equally_often_within_windows_of_128(count):
    order = TileOrder(count, 128)
    tiles = np.array([order.tiles(draw)[:4] for draw in draws(count)])
    assert Counter(tiles.ravel().tolist()) == dict.fromkeys(range(count), 4)
    assert len(set(tiles[:128].ravel())) >= min(count, 128)
    assert len(set(tiles[:128].ravel())) <= order.largest_window < 256


@pytest.mark.parametrize("workers", [0, 3])
def test_steps_hold_the_same_images_on_any_number_of_ranks(workers):
    def steps(world_size, first=0):
        plan = BatchPlan(100, 8, 2, world_size, workers)
        ranks = [list(plan.batches(rank, 0, first, 2)) for rank in range(world_size)]
        size = plan.accumulation
        return [sorted(batch for own in ranks for batch in own[at : at + size]) for at in range(0, len(ranks[0]), size)]

    assert steps(1) == steps(2) == steps(4)
    assert steps(2, first=17) == steps(1)[17:]
    assert sorted(draw.position for step in steps(1)[:13] for batch in step for draw in batch) == list(range(104))


def test_vocabulary_has_the_positives_and_at_most_80_prompts(tmp_path):
    content = datasets.detection(tmp_path / "images", [f"class {index}" for index in range(200)])
    samples = TrainingSamples([open_dataset(datasets.write_json(tmp_path / "a.json", content))], 64, Augmentation())
    seen = set()
    for sample in (samples[draw] for draw in draws(20)):
        assert len(set(sample.prompt_ids)) == len(sample.prompt_ids) == 80
        assert all(int(samples.vocabulary.prompts[sample.prompt_ids[label]][6:]) < 12 for label in sample.labels)
        seen |= set(sample.prompt_ids)
    assert len(seen) == 200


def test_negatives_are_only_what_each_tile_is_known_to_lack(tmp_path):
    lvis = open_dataset(datasets.write_json(tmp_path / "lvis.json", datasets.federated(tmp_path / "train2017")))
    phrases = open_dataset(datasets.write_json(tmp_path / "gqa.json", datasets.grounding(tmp_path / "images")))
    vocabulary = TrainingSamples([lvis, phrases], 64, Augmentation(), synonyms=False).vocabulary
    positives = [(0, label) for label in lvis.table.labels[:3]] + [(1, label) for label in phrases.table.labels[:3]]
    sample = vocabulary.sample(positives, [(0, 0), (1, 0)], np.random.default_rng(0))
    known = [{vocabulary.prompts[each] for each in sample.prompt_ids[~unknown]} for unknown in sample.unknown]
    # The first image has bats (not all labelled), a cat and a yak, and is known to lack zebras.
    assert known[0] == {"cat", "yak", "zebra"}
    assert known[1] == {"red hat", "grass", "dog0", "dog1", "dog2", "dog3"}


def test_batches_pad_with_the_blank_and_know_each_tile(patches):
    samples = TrainingSamples([patches], 64, Augmentation(hsv=(0, 0, 0)))
    sample = samples[draws(1)[0]]._replace(areas=np.float32([[0, 0, 32, 64]]), unknown=np.array([[False, True, False]]))
    batch = collate([sample], 80)
    assert batch.copies.tolist() == [[1, 1, 1, 77]]
    assert samples.vocabulary.prompts[batch.prompt_ids[0, 3]] == ""
    assert batch.known(torch.tensor([[8.0, 8], [40, 8]]))[0, :, 1].tolist() == [False, True]
    torch.testing.assert_close(batch.images()[0], batch.pixels[0].flip(2).permute(2, 0, 1) / 255)


def test_balance_repeats_the_images_of_scarce_classes(tmp_path):
    content = datasets.detection(tmp_path / "images", ["common", "scarce"], count=9)
    for annotation in content["annotations"]:
        annotation["category_id"] = 5 if annotation["id"] == 1 else 2
    dataset = open_dataset(datasets.write_json(tmp_path / "a.json", content))
    assert len(TrainingSamples([dataset], 64, Augmentation(), balance=1.0)) == 8 + 3  # √(1 / (1 / 9))


def test_unusable_boxes_are_counted_and_none_at_all_is_an_error(tmp_path):
    content = datasets.detection(tmp_path / "images", ["dog"])
    content["annotations"][0]["iscrowd"], content["annotations"][1]["bbox"] = 1, [5, 5, 0, 9]
    samples = TrainingSamples([open_dataset(datasets.write_json(tmp_path / "a.json", content))], 64, Augmentation())
    assert "10 boxes; left out: 1 crowds, 1 empty" in samples.summary()[0]
    del content["annotations"][2:]
    with pytest.raises(UserError, match="no box to train on: all 2 are crowds"):
        TrainingSamples([open_dataset(datasets.write_json(tmp_path / "a.json", content))], 64, Augmentation())
