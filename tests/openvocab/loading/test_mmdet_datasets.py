"""MMDetection's datasets, beside our own readers on the same files."""

import numpy as np
import pytest
from mmdet.datasets import BaseDetDataset
from mmengine.registry import DATASETS, DefaultScope
from pycocotools import mask as rle

from openvocab.data.dataset import open_dataset
from openvocab.data.masks import encode_mask, parse_mask
from openvocab.engine.loader import build_datasets
from openvocab.errors import UserError
from tests import datasets

NAMES = ["dog", "cat", "bus"]


@pytest.fixture
def coco(tmp_path):
    """A CocoDataset's config. Its classes are in another order than the file's."""
    content = datasets.detection(tmp_path / "images", NAMES)
    content["annotations"][1] |= {"iscrowd": 1, "area": 7}
    del content["annotations"][-2:]
    datasets.write_json(tmp_path / "a.json", content)
    paths = {"data_root": str(tmp_path), "ann_file": "a.json", "data_prefix": {"img": "images"}}
    return {"type": "CocoDataset", "metainfo": {"classes": sorted(NAMES)}, **paths}


def annotations(dataset):
    """Each image's id, and the names and boxes on it."""
    table = dataset.table
    spans = map(table.region_slice, range(len(table)))
    return [
        (image_id, [table.names[label] for label in table.labels[span]], table.boxes[span].tolist())
        for image_id, span in zip(table.images["id"].to_pylist(), spans, strict=True)
    ]


@pytest.mark.parametrize("scope", ["mmdet", "mmyolo"])
@pytest.mark.parametrize("name", ["CocoDataset", "mmdet.CocoDataset", "YOLOv5CocoDataset"])
def test_coco_dataset_equals_our_reader(tmp_path, coco, name, scope):
    steps = [{"type": "LoadImageFromFile", "backend_args": None}, {"type": "LoadAnnotations", "with_bbox": True}]
    with DefaultScope.overwrite_default_scope(scope):
        (theirs,) = build_datasets(coco | {"type": name, "pipeline": steps})
    ours = open_dataset(tmp_path / "a.json")
    assert theirs.table.classes == ours.table.classes
    assert annotations(theirs) == annotations(ours)
    assert theirs.table.regions.select(["area", "crowd"]) == ours.table.regions.select(["area", "crowd"])
    masks = ([parse_mask(text) for text in each.table.regions["mask"].to_pylist()] for each in (theirs, ours))
    assert next(masks) == next(masks)
    np.testing.assert_array_equal(theirs.read_image(2), ours.read_image(2))


def test_lvis_dataset_keeps_its_lists_of_absent_classes(tmp_path):
    content = datasets.federated(tmp_path / "val2017")
    for image in content["images"]:
        image["coco_url"] = image["coco_url"].replace("images.example", "images.cocodataset.org")
    path = datasets.write_json(tmp_path / "lvis.json", content)
    (theirs,) = build_datasets({"type": "LVISV1Dataset", "ann_file": str(path), "data_prefix": {"img": str(tmp_path)}})
    ours = open_dataset(path).table
    assert (theirs.table.kind, theirs.table.classes) == ("federated", ours.classes)
    assert theirs.table.images.drop("file") == ours.images.drop("file")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda coco: {"type": "RepeatDataset", "times": 2, "dataset": coco | {"indices": 3}},
        lambda coco: {"type": "ClassBalancedDataset", "oversample_thr": 0.9, "dataset": coco},
        lambda coco: {"type": "ConcatDataset", "datasets": [coco | {"indices": [3]}, coco]},
    ],
)
def test_wrappers_give_each_image_as_often_as_in_mmdetection(tmp_path, coco, wrap):
    with DefaultScope.overwrite_default_scope("mmdet"):
        stock = DATASETS.build(wrap(coco))
    by_id = {each[0]: each for each in annotations(open_dataset(tmp_path / "a.json"))}
    expected = [by_id[stock.get_data_info(index)["img_id"]] for index in range(len(stock))]
    (dataset,) = build_datasets(wrap(coco))
    assert len(expected) > 4
    assert sorted(annotations(dataset)) == sorted(expected)


def test_voc_dataset_joins_one_with_other_classes(tmp_path, coco):
    folder = datasets.as_voc(datasets.detection(tmp_path / "images", NAMES), tmp_path / "images", tmp_path / "VOC2007")
    file = folder / "Annotations/2.xml"
    file.write_text(file.read_text().replace("<bndbox>", "<difficult>1</difficult><bndbox>", 1))
    (folder / "ids.txt").write_text("2\n0\n")
    voc = {"type": "VOCDataset", "ann_file": str(folder / "ids.txt"), "data_prefix": {"sub_data_root": str(folder)}}
    first, second = build_datasets({"type": "ConcatDataset", "datasets": [voc, coco]})
    assert (len(first.table.names), len(second.table.names), first.metainfo["dataset_type"]) == (20, 3, "VOC2007")
    assert [each[:2] for each in annotations(first)] == [("2", NAMES), ("0", NAMES)]
    assert first.table.regions["crowd"].to_pylist() == [True, False, False, False, False, False]


def test_a_users_dataset_needs_only_paths_and_instances(tmp_path, coco):
    mask = np.asfortranarray(np.eye(64, 96, dtype=np.uint8))

    class Mine(BaseDetDataset):
        def load_data_list(self):
            instance = {"bbox": [1, 2, 30, 50], "bbox_label": 1, "mask": rle.encode(mask)}
            return [{"img_path": str(tmp_path / "images/1.jpg"), "instances": [instance]}]

    (dataset,) = build_datasets({"type": Mine, "metainfo": {"classes": ["a", "b"]}, "lazy_init": True})
    assert (annotations(dataset), dataset.size(0)) == ([(0, ["b"], [[1, 2, 29, 48]])], datasets.SIZE)
    stored = parse_mask(dataset.table.regions["mask"][0].as_py())
    np.testing.assert_array_equal(rle.decode(encode_mask(stored, 96, 64)), mask)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pipeline": [{"type": "RandomFlip", "prob": 0.5}]}, "RandomFlip. Move .* `train_dataloader.pipeline`"),
        ({"proposal_file": "a.pkl"}, "model_boxes"),
        ({"annotations": "a.json"}, "_delete_=True"),
        ({"type": "CocoDatset"}, "Did you mean CocoDataset"),
        ({"metainfo": {"classes": ["yak"]}}, "none of the classes"),
        ({"ann_file": "b.json"}, "b.json"),
        ({"data_prefix": {"img": "elsewhere"}}, "data_prefix"),
        ({"type": "RegionTextDataset"}, "goes in no wrapper"),
    ],
)
def test_nothing_in_the_config_is_ignored(coco, changes, message):
    with pytest.raises(UserError, match=message):
        build_datasets({"type": "RepeatDataset", "times": 1, "dataset": coco | changes})
