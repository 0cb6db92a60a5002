"""The papers' configs have the values that docs/experiments.md states, and use the data as the authors did."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from openvocab.data.dataset import open_dataset
from openvocab.engine import jobs
from openvocab.engine.loader import build_datasets
from openvocab.errors import UserError
from openvocab.evaluation.protocols import PROTOCOLS
from openvocab.files import CONFIGS
from openvocab.loading.samples import Augmentation, TrainingSamples
from tests import datasets

YOLO_WORLD = CONFIGS / "yolo_world"
read_config = cache(jobs.read_config)


def documented_recipes():
    """Each config that the table names, with its row's values."""
    page = (Path(__file__).parents[1] / "docs/experiments.md").read_text(encoding="utf-8")
    section = page.partition("### Recipes")[2].partition("###")[0]
    for row in re.findall(r"^\| (`.*) \|$", section, re.M):
        patterns, *values = row.split(" | ")
        for pattern in re.findall("`(.*?)`", patterns):
            for path in YOLO_WORLD.glob(pattern):
                yield path, [float(value) for value in values]


def test_every_recipe_has_the_values_in_the_docs():
    recipes = list(documented_recipes())
    of_the_paper = [path for path in YOLO_WORLD.glob("*/*.py") if not path.name.startswith(("zero_shot", "resnet"))]
    assert sorted(path for path, _ in recipes) == sorted(of_the_paper)
    for path, documented in recipes:
        config = read_config(path)
        loader, optimizer = config.train_dataloader, config.optim_wrapper.optimizer
        schedule = [config.train_cfg.max_epochs, loader.total_batch_size, optimizer.lr, optimizer.weight_decay]
        mixing = Augmentation(**loader.augmentation)
        assert [*schedule, mixing.scale, mixing.mixup, mixing.copy_paste, mixing.mosaic_off_epochs] == documented, path


def test_the_recipes_have_the_authors_data_and_tower():
    with_cc3m = set()
    for path, _ in documented_recipes():
        for dataset in read_config(path).train_dataloader.dataset:
            assert dataset.get("federated", True) == ("lvis" not in dataset.annotations), path
            if "cc3m" in dataset.annotations:
                with_cc3m.add(path.stem)
    assert with_cc3m == {"v1_l_cc3m", "v1_x", "v2_l_cc3m", "v2_x", "v2_xl", "v2_x_1280"}
    assert read_config(YOLO_WORLD / "pretrain/v2_l_clip_large.py").model.text_encoder.name == "ViT-L-14-336-quickgelu"


@pytest.mark.parametrize("federated", [True, False])
def test_unlisted_classes_are_negatives_unless_federated(tmp_path, federated):
    path = datasets.write_json(tmp_path / "lvis.json", datasets.federated(tmp_path / "train2017"))
    dataset = open_dataset(path, federated=federated)
    vocabulary = TrainingSamples([dataset], 64, Augmentation(), synonyms=False).vocabulary
    sample = vocabulary.sample(np.zeros(3, int), dataset.table.labels[:3], [(0, 0)], np.random.default_rng(0))
    ignored = {vocabulary.prompts[each] for each in sample.prompt_ids[sample.ignore_mask[0]]}
    assert ignored == ({"bat", "sofa"} if federated else set())


@pytest.fixture
def coco_file(tmp_path):
    """Image 10 has base boxes, 11 novel ones, 12 those of neither kind, and 13 none."""
    content = datasets.detection(tmp_path / "images", ["person", "cat", "stop sign"])
    del content["annotations"][9:]
    for annotation in content["annotations"]:
        annotation["category_id"] = content["categories"][annotation["image_id"] - 10]["id"]
    return datasets.write_json(tmp_path / "a.json", content)


def test_ov_coco_trains_on_images_with_a_base_box_and_tests_on_those_that_are_scored(tmp_path, coco_file):
    found = [{"image_id": image, "category_id": 5, "bbox": [80, 50, 9, 9], "score": 0.99} for image in range(10, 14)]
    results = datasets.write_json(tmp_path / "results.json", found)

    def table(name, loader):
        dataset = read_config(CONFIGS / f"edadet/coco/{name}.py")[loader].dataset.to_dict()
        model_boxes = [each | {"results": results} for each in dataset.get("model_boxes", ())]
        changes = {"annotations": coco_file, "images": None, "model_boxes": model_boxes}
        return build_datasets(dataset | changes)[0].table

    for name in ("detr", "rpn", "edadet", "self_training"):
        assert table(name, "train_dataloader").images["id"].to_pylist() == [10]
    for name in ("rpn", "novel_labels"):  # they label the training images
        assert table(name, "test_dataloader").images["id"].to_pylist() == [10]
    assert table("edadet", "train_dataloader").labels.tolist() == [0, 0, 0, -1]
    for name in ("detr", "clip_rpn", "edadet", "self_training"):
        tested = table(name, "test_dataloader")
        assert tested.images["id"].to_pylist() == [10, 11]
        assert set(tested.labels) == set(PROTOCOLS["ov-coco"].labels(tested))


def test_the_filter_of_ov_coco_reaches_no_other_dataset():
    for path in CONFIGS.glob("edadet/*/*.py"):
        config = read_config(path)
        loaders = [config.get(f"{stage}_dataloader") or {} for stage in ("train", "val", "test")]
        for dataset in (loader["dataset"] for loader in loaders if "dataset" in loader):
            if "lvis" in dataset.annotations or "lvis" in path.name:
                assert dataset.get("images_with") is None, path


def test_a_filter_that_leaves_no_image_is_refused(tmp_path):
    content = datasets.detection(tmp_path / "images", ["person"])
    with pytest.raises(UserError, match=r"no image of .* has such a box"):
        open_dataset(datasets.write_json(tmp_path / "a.json", content), images_with="novel")
