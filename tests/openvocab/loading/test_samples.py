import multiprocessing
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from openvocab.data import dataset as dataset_module
from openvocab.data.dataset import open_dataset
from openvocab.engine.loader import TrainingLoader
from openvocab.errors import UserError
from openvocab.loading.batch import collate
from openvocab.loading.order import SampleKey
from openvocab.loading.samples import Augmentation, TrainingSamples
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


def keys(count, epochs_left=9):
    return [SampleKey(0, 0, position, epochs_left) for position in range(count)]


@pytest.mark.parametrize("changes", [{}, {"mosaic": False}, {"refit_boxes": True, "scale": 0.7}, {"window": None}])
def test_boxes_masks_and_texts_follow_the_pixels(patches, changes):
    samples = TrainingSamples([patches], 192, Augmentation(**changes), masks=True)
    checked = 0
    for sample in (samples[key] for key in keys(40)):
        for box, label, mask, has_mask in zip(sample.boxes, sample.labels, sample.masks, sample.has_mask, strict=True):
            colour = COLOURS[samples.vocabulary.prompts[sample.prompt_ids[label]]]
            is_colour = np.abs(sample.pixels.astype(int) - colour).max(2) < 100
            (x1, y1), (x2, y2) = np.ceil(box[:2] + 1).astype(int), np.floor(box[2:] - 1).astype(int)
            assert is_colour[y1:y2, x1:x2].all()
            if len(sample.tile_boxes) == 1:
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
    assert [len(plain[key].boxes) for key in keys(20)] == [len(refitted[key].boxes) for key in keys(20)]


def test_mosaic_ends_at_the_stated_epoch_in_mixed_datasets(patches):
    samples = TrainingSamples([patches, patches], 128, Augmentation(mosaic_off_epochs=2, mixup=0.5))
    assert max(len(samples[key].tile_boxes) for key in keys(24, epochs_left=3)) == 8
    assert {len(samples[key].tile_boxes) for key in keys(24, epochs_left=2)} == {1}


def test_a_sample_depends_only_on_its_draw_and_an_image_is_decoded_once(patches, monkeypatch):
    reads, read = [], dataset_module.read_image
    monkeypatch.setattr(dataset_module, "read_image", lambda *arguments: reads.append(1) or read(*arguments))
    used = TrainingSamples([patches], 128, Augmentation())
    last = [used[key] for key in keys(12)][-1]
    assert len(reads) == 12
    fresh = TrainingSamples([patches], 128, Augmentation())[keys(12)[-1]]
    np.testing.assert_equal(fresh, last)


def test_workers_follow_the_plan_and_decode_each_image_once(tmp_path, monkeypatch):
    path = datasets.write_json(tmp_path / "a.json", datasets.detection(tmp_path / "images", ["dog"], count=48))
    model = SimpleNamespace(settings=SimpleNamespace(input_size=64, resize="letterbox"), trains_masks=False)
    loader = TrainingLoader(model, {"annotations": path}, 2, 6, num_workers=2, augmentation={"window": 8})
    expected = [[loader.dataset[key].pixels for key in batch] for batch in loader.plan.batches(0, 0, 0, 1)]

    loader = TrainingLoader(model, {"annotations": path}, 2, 6, num_workers=2, augmentation={"window": 8})
    reads, read = multiprocessing.Value("i"), dataset_module.read_image

    def counted(*arguments):
        with reads.get_lock():
            reads.value += 1
        return read(*arguments)

    monkeypatch.setattr(dataset_module, "read_image", counted)
    np.testing.assert_equal([list(batch.pixels.numpy()) for batch in loader.stream(0, 0, 1)], expected)
    assert reads.value == 48
    np.testing.assert_equal([list(batch.pixels.numpy()) for batch in loader.stream(0, 5, 1)], expected[15:])


def test_vocabulary_has_the_positives_and_at_most_80_prompts(tmp_path):
    content = datasets.detection(tmp_path / "images", [f"class {index}" for index in range(200)])
    samples = TrainingSamples([open_dataset(datasets.write_json(tmp_path / "a.json", content))], 64, Augmentation())
    seen = set()
    for sample in (samples[key] for key in keys(20)):
        assert len(set(sample.prompt_ids)) == len(sample.prompt_ids) == 80
        assert all(int(samples.vocabulary.prompts[sample.prompt_ids[label]][6:]) < 12 for label in sample.labels)
        seen |= set(sample.prompt_ids)
    assert len(seen) == 200


def test_boxes_whose_class_finds_no_room_are_left_out(patches):
    narrow, wide = (TrainingSamples([patches], 128, Augmentation(flip=0), vocabulary_size=size) for size in (1, 80))
    for few, every in ((narrow[key], wide[key]) for key in keys(12)):
        assert len(few.boxes) > 0 or len(every.boxes) == 0
        np.testing.assert_equal(few.boxes, every.boxes[every.prompt_ids[every.labels] == few.prompt_ids.item()])


def test_negatives_are_only_what_each_tile_is_known_to_lack(tmp_path):
    lvis = open_dataset(datasets.write_json(tmp_path / "lvis.json", datasets.federated(tmp_path / "train2017")))
    phrases = open_dataset(datasets.write_json(tmp_path / "gqa.json", datasets.grounding(tmp_path / "images")))
    vocabulary = TrainingSamples([lvis, phrases], 64, Augmentation(), synonyms=False).vocabulary
    labels = np.concatenate([lvis.table.labels[:3], phrases.table.labels[:3]])
    sample = vocabulary.sample(np.repeat([0, 1], 3), labels, [(0, 0), (1, 0)], np.random.default_rng(0))
    known = [
        {vocabulary.prompts[each] for each in sample.prompt_ids[~ignore_mask]} for ignore_mask in sample.ignore_mask
    ]
    # The first image has bats (not all labelled), a cat and a yak, and is known to lack zebras.
    assert known[0] == {"cat", "yak", "zebra"}
    assert known[1] == {"red hat", "grass", "dog0", "dog1", "dog2", "dog3"}


def test_batches_pad_with_the_blank_and_know_each_tile(patches):
    samples = TrainingSamples([patches], 64, Augmentation(hsv=(0, 0, 0)))
    sample = samples[keys(1)[0]]._replace(
        tile_boxes=np.float32([[0, 0, 32, 64]]), ignore_mask=np.array([[False, True, False]])
    )
    batch = collate([sample], 80)
    assert batch.prompt_weights.tolist() == [[1, 1, 1, 77]]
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


def test_model_boxes_without_a_class_go_with_phrases_and_never_gain_one(tmp_path):
    path = datasets.write_json(tmp_path / "gqa.json", datasets.grounding(tmp_path / "images"))
    found = [{"image_id": 10, "category_id": 0, "bbox": [70, 2, 20, 20], "score": 0.9}]
    dataset = open_dataset(
        path, model_boxes=[{"results": datasets.write_json(tmp_path / "b.json", found), "score_thr": 0}]
    )
    samples = TrainingSamples([dataset], 64, Augmentation(mosaic=False, scale=0, translate=0))
    assert sum((samples[key].labels < 0).sum() for key in keys(4)) == 1
    last = len(dataset.table.names) - 1
    assert len(dataset.table.take_classes([last]).labels) == (dataset.table.labels == last).sum()
