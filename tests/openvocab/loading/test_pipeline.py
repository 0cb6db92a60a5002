"""`train_dataloader.pipeline`, on images whose pixels tell where each box and mask must be."""

import random
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from mmengine.registry import TRANSFORMS, DefaultScope

from openvocab.data.dataset import open_dataset
from openvocab.data.table import with_columns
from openvocab.errors import UserError
from openvocab.loading.batch import collate
from openvocab.loading.order import SampleKey
from openvocab.loading.samples import Augmentation, TrainingSamples
from tests import datasets

SIZE = 128
COLOURS = {"blue": (255, 0, 0), "green": (0, 255, 0), "red": (0, 0, 255), "white": (255, 255, 255)}
KEYS = [SampleKey(0, 0, position, 9) for position in range(8)]
FLIP = {"type": "RandomFlip", "prob": 1.0, "direction": "vertical"}
AFFINE = {"type": "RandomAffine", "max_rotate_degree": 0, "max_shear_degree": 0, "scaling_ratio_range": (0.5, 0.8)}
CROP = {"type": "mmdet.RandomCrop", "crop_size": (70, 90)}


@TRANSFORMS.register_module(force=True)
class Apply:
    """A user's transform."""

    def __init__(self, function, generators=()):
        self.function, self.generators = function, generators

    def __call__(self, results):
        return self.function(results)


def apply(function):
    return {"type": "Apply", "function": function}


def coloured(folder, names, background=0):
    """Each image has one rectangle whose colour is its class. Green ones have no mask."""
    folder.mkdir(exist_ok=True)
    content = {"images": [], "annotations": [], "categories": [{"id": name, "name": name} for name in names]}
    for index in range(8):
        name, (x, y, w, h) = names[index % len(names)], (10 + 4 * index, 40 - 4 * index, 60, 70)
        image = np.full((SIZE, SIZE, 3), background, np.uint8)
        image[y : y + h, x : x + w] = COLOURS[name]
        cv2.imwrite(str(folder / f"{index}.png"), image)
        content["images"].append({"id": index, "file_name": f"{index}.png", "width": SIZE, "height": SIZE})
        outline = [] if name == "green" else [[x, y, x + w, y, x + w, y + h, x, y + h]]
        content["annotations"].append(
            {"image_id": index, "category_id": name, "bbox": [x, y, w, h], "segmentation": outline}
        )
    return open_dataset(datasets.write_json(folder / "a.json", content))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Red boxes are pseudo-labels, and white ones have no class."""
    dataset = coloured(tmp_path_factory.mktemp("colours"), list(COLOURS))
    table = dataset.table
    labels = np.where(table.labels == 3, np.int32(-1), table.labels)
    return replace(dataset, table=table.with_regions(with_columns(table.regions, label=labels, pseudo=labels == 2)))


def samples_of(dataset, pipeline, masks=True):
    return TrainingSamples([dataset], SIZE, Augmentation(), masks, pipeline=pipeline)


@pytest.mark.parametrize(
    "pipeline",
    [
        [FLIP],
        [CROP],
        [AFFINE],
        [{"type": "Rotate", "min_mag": 90.0, "max_mag": 90.0}],
        [{"type": "Resize", "scale": (200, 300)}],
        [{"type": "Resize", "scale": (90, 90)}, {"type": "Pad", "size": (100, 120)}],
        [{"type": "FilterAnnotations", "min_gt_bbox_wh": (30, 30)}],
        [{"type": "RandomChoice", "transforms": [[FLIP], [CROP]]}],
    ],
    ids=lambda pipeline: pipeline[0]["type"],
)
def test_labels_flags_and_masks_follow_the_pixels(dataset, pipeline):
    masks = pipeline != [AFFINE]
    samples, plain, seen = samples_of(dataset, pipeline, masks), samples_of(dataset, None, masks), set()
    assert any(not np.array_equal(samples[key].boxes, plain[key].boxes) for key in KEYS)
    for sample in (samples[key] for key in KEYS):
        assert sample.pixels.shape == (SIZE, SIZE, 3)
        for at, (box, label) in enumerate(zip(sample.boxes, sample.labels, strict=True)):
            if (box[2:] - box[:2]).min() < 8:
                continue
            name = "white" if label < 0 else samples.vocabulary.prompts[sample.prompt_ids[label]]
            left, top, right, bottom = (box + np.array([2, 2, -2, -2])).round().astype(int)
            assert np.abs(sample.pixels[top:bottom, left:right].astype(int) - COLOURS[name]).max() < 100
            assert sample.pseudo[at] == (name == "red")
            assert sample.has_mask[at] == (masks and name != "green")
            if sample.has_mask[at]:
                weights = sample.masks[at] / sample.masks[at].sum()
                centre = [weights.sum(axis) @ (np.arange(SIZE // 4) * 4 + 2) for axis in (0, 1)]
                np.testing.assert_allclose(centre, (box[:2] + box[2:]) / 2, atol=1.5)
            seen.add(name)
    assert seen == set(COLOURS)


def test_steps_that_change_nothing_give_the_samples_of_the_fast_path(dataset):
    steps = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations", "with_mask": True}, {"type": "PackDetInputs"}]
    samples, plain = samples_of(dataset, [*steps, FLIP, FLIP]), samples_of(dataset, None)
    for key in KEYS:
        for name in ("pixels", "colour", "boxes", "labels", "pseudo", "masks", "has_mask", "prompt_ids"):
            np.testing.assert_allclose(getattr(samples[key], name), getattr(plain[key], name), atol=1e-4)


@pytest.mark.parametrize("scope", ["mmdet", "mmyolo"])
@pytest.mark.parametrize(
    "step",
    [
        {"type": "PhotoMetricDistortion"},
        {"type": "mmdet.CutOut", "n_holes": 3, "cutout_shape": (20, 20), "fill_in": (9, 9, 9)},
        {"type": "RandomErasing", "n_patches": 2, "ratio": 0.3},
        {"type": "RandomChoice", "transforms": [[{"type": "YOLOv5HSVRandomAug"}], [{"type": "Invert"}]]},
    ],
    ids=lambda step: step["type"],
)
def test_stock_transforms_change_the_pixels_under_either_scope(dataset, step, scope):
    with DefaultScope.overwrite_default_scope(scope):
        pixels = samples_of(dataset, [step])[KEYS[0]].pixels
    assert pixels.dtype == np.uint8
    assert (pixels != samples_of(dataset, None)[KEYS[0]].pixels).any()


def test_a_sample_depends_only_on_its_key_and_the_generators_are_left_alone(dataset):
    def numbers():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed(value):
        random.seed(value), np.random.seed(value), torch.manual_seed(value)

    def record(results):
        drawn.append((*numbers(), *(each.random() for each in held)))
        return results

    drawn, held = [], [np.random.default_rng(), np.random.RandomState(), random.Random()]
    samples = samples_of(dataset, [{"type": "RandomChoice", "transforms": [[apply(record) | {"generators": held}]]}])
    for value, key in enumerate([KEYS[0], KEYS[1], KEYS[0]]):
        seed(value)
        expected = numbers()
        seed(value)
        samples[key]
        assert numbers() == expected
    assert drawn[0] == drawn[2]
    assert not set(drawn[0]) & set(drawn[1])


def test_ignored_boxes_are_left_out_and_a_rejected_sample_is_replaced(dataset):
    def only_blue(results):
        results["gt_ignore_flags"] = results["gt_bboxes_labels"] != results["class_names"].index("blue")
        return None if results["gt_ignore_flags"].all() else results

    samples = samples_of(dataset, [apply(only_blue)])
    for sample in (samples[key] for key in KEYS):
        assert {samples.vocabulary.prompts[each] for each in sample.prompt_ids[sample.labels]} == {"blue"}


@pytest.mark.parametrize(
    ("step", "followed"),
    [(FLIP, True), (AFFINE, True), (CROP, True), (apply(lambda each: each | {"img": each["img"][::-1]}), False)],
)
def test_a_prompt_is_no_negative_on_the_tiles_of_a_dataset_that_lacks_it(tmp_path, step, followed):
    if not followed:  # as a transform that moves pixels and drops the boxes that it does not know
        no_boxes = {"gt_bboxes": np.zeros((0, 4)), "gt_bboxes_labels": [], "gt_ignore_flags": []}
        step = {"type": "Compose", "transforms": [step, apply(lambda each: each | no_boxes)]}
    mixed = [coloured(tmp_path / name, [name], COLOURS[name]) for name in ("blue", "red")]
    samples = TrainingSamples(mixed, SIZE, Augmentation(), pipeline=[step])
    points = torch.cartesian_prod(torch.arange(2, SIZE, 4), torch.arange(2, SIZE, 4))
    known_on_red = []
    for sample in (samples[key] for key in KEYS):
        prompts, known = [samples.vocabulary.prompts[each] for each in sample.prompt_ids], collate([sample], None).known
        if len(prompts) == 2:
            red_is_known = known(points + 0.5)[0, :, prompts.index("red")].numpy()
            colours = sample.pixels[points[:, 1], points[:, 0]]
            assert not red_is_known[(colours == COLOURS["blue"]).all(1)].any()
            known_on_red += red_is_known[(colours == COLOURS["red"]).all(1)].tolist()
    assert np.mean(known_on_red) > 0.9 if followed else not any(known_on_red)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"type": "RandomFlop"}, "Did you mean RandomFlip"),
        ({"type": "RandomFlip", "probability": 1}, "probability"),
        ({"type": "RandomChoice", "transforms": [[{"type": "CachedMixUp"}]]}, "`mixup` in `augmentation`"),
        ({"type": "mmyolo.Mosaic"}, "needs several images"),
        ({"type": "LoadAnnotations", "with_seg": True}, "with_seg"),
        ({"type": "Normalize", "mean": [0, 0, 0], "std": [1, 1, 1]}, "twice"),
        (AFFINE, "With masks use Rotate"),
        (apply(lambda results: results | {"gt_bboxes": results["gt_bboxes"][:0]}), "filter all alike"),
        (apply(lambda results: None), "returned None"),
    ],
)
def test_mistakes_are_explained(dataset, step, message, monkeypatch):
    monkeypatch.setattr("openvocab.loading.samples._MAX_REFETCH", 12)
    with pytest.raises(UserError, match=message):
        samples_of(dataset, [step])[KEYS[0]]
