"""CopyPaste, against MMYOLO's on the same input."""

import cv2
import numpy as np
import pytest

from openvocab.data.dataset import open_dataset
from openvocab.errors import UserError
from openvocab.loading.order import SampleKey
from openvocab.loading.registries import build_part
from openvocab.loading.samples import Augmentation, TrainingSamples
from tests import datasets

SIZE = 128
# Four have room at their mirror position. One would cover itself, two each other, and one a small box wholly.
BOXES = [[4, 4, 28, 20], [32, 4, 48, 20], [100, 28, 124, 44], [72, 28, 92, 44], [52, 48, 80, 64]]
BOXES += [[8, 68, 32, 88], [92, 68, 116, 88], [4, 92, 44, 124], [100, 100, 108, 108]]
TRIANGLES = [[x1, y1, x2, y1, x1, y2] for x1, y1, x2, y2 in BOXES]
STILL = {"mosaic": False, "scale": 0, "translate": 0, "flip": 0}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triangles")
    cv2.imwrite(str(folder / "a.png"), np.random.default_rng(0).integers(0, 256, (SIZE, SIZE, 3), np.uint8))
    content = {
        "images": [{"id": 0, "file_name": "a.png", "width": SIZE, "height": SIZE}],
        "categories": [{"id": at, "name": str(at)} for at in range(len(BOXES))],
        "annotations": [
            {"image_id": 0, "category_id": at, "bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": [TRIANGLES[at]]}
            for at, (x1, y1, x2, y2) in enumerate(BOXES)
        ],
    }
    return open_dataset(datasets.write_json(folder / "a.json", content))


def mmyolo_copy_paste(image, prob):
    from mmdet.structures.bbox import HorizontalBoxes
    from mmdet.structures.mask import PolygonMasks
    from mmengine.registry import TRANSFORMS

    transform = build_part(TRANSFORMS, {"type": "mmyolo.YOLOv5CopyPaste", "prob": prob}, "pipeline")
    masks = PolygonMasks([[np.array(each, float)] for each in TRIANGLES], SIZE, SIZE)
    boxes = HorizontalBoxes(np.float32(BOXES))
    return transform({"img": image, "gt_bboxes": boxes, "gt_bboxes_labels": np.arange(len(BOXES)), "gt_masks": masks})


def test_boxes_labels_masks_and_pixels_are_mmyolo_s(dataset):
    samples = TrainingSamples([dataset], SIZE, Augmentation(copy_paste=1, **STILL), masks=True)
    ours, theirs = samples[SampleKey(0, 0, 0, 9)], mmyolo_copy_paste(dataset.read_image(0).copy(), 1)
    labels = np.array([int(samples.vocabulary.prompts[each]) for each in ours.prompt_ids[ours.labels]])
    order, their_order = labels.argsort(stable=True), theirs["gt_bboxes_labels"].argsort(stable=True)
    assert len(labels) == len(BOXES) + 5
    np.testing.assert_equal(labels[order], theirs["gt_bboxes_labels"][their_order])
    np.testing.assert_allclose(ours.boxes[order], theirs["gt_bboxes"].numpy()[their_order], atol=1e-4)

    bitmaps = theirs["gt_masks"].to_ndarray().astype(np.uint8)
    coverage = bitmaps[their_order].reshape(-1, SIZE // 4, 4, SIZE // 4, 4).mean((2, 4))
    np.testing.assert_allclose(ours.masks[order] / 255, coverage, atol=0.13)
    # MMYOLO fills a polygon's outline too, where we paste the very pixels of its mask.
    pasted = bitmaps[len(BOXES) :].max(0)
    outline = cv2.morphologyEx(pasted, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) > 0
    assert pasted[~outline].sum() > 100
    np.testing.assert_equal(ours.pixels[~outline], theirs["img"][~outline])


@pytest.mark.parametrize("share", [0.05, 0.3, 0.6])
def test_as_many_are_copied_as_by_mmyolo_and_none_in_the_last_epochs(dataset, share):
    samples = TrainingSamples([dataset], SIZE, Augmentation(copy_paste=share, mosaic_off_epochs=1, **STILL))
    theirs = mmyolo_copy_paste(dataset.read_image(0).copy(), share)
    assert len(samples[SampleKey(0, 0, 0, 2)].boxes) == len(theirs["gt_bboxes"])
    assert len(samples[SampleKey(0, 0, 0, 1)].boxes) == len(BOXES)


def test_a_sample_depends_only_on_its_key(dataset):
    def make():
        return TrainingSamples([dataset], SIZE, Augmentation(copy_paste=0.5, mixup=0.5, refit_boxes=True), masks=True)

    used = make()
    for key in (SampleKey(0, epoch, 0, 9) for epoch in range(8)):
        np.testing.assert_equal(used[key], make()[key])


def test_a_share_above_one_is_refused_and_data_without_masks_is_warned_of(tmp_path, caplog):
    with pytest.raises(UserError, match="from 0 to 1"):
        Augmentation(copy_paste=30)
    phrases = open_dataset(datasets.write_json(tmp_path / "a.json", datasets.grounding(tmp_path / "images")))
    TrainingSamples([phrases], 64, Augmentation(copy_paste=0.3))
    assert "no dataset has any" in caplog.text
