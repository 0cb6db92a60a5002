"""Checks that the models learn. They take minutes each, and print their figures: run `make test-slow`."""

import json

import numpy as np
import pytest

from openvocab import Detector
from openvocab.apis.finetuning.job import finetune
from openvocab.apis.finetuning.recipe import NO_AUGMENTATION
from openvocab.apis.opening import open_backend
from openvocab.data.dataset import open_dataset
from openvocab.data.shapes import CLASSES, COLOURS, draw_dataset, draw_split, star_outline
from openvocab.engine import jobs
from openvocab.evaluation.evaluator import Evaluator
from tests.shared import shared

pytestmark = pytest.mark.slow
QUICKSTART, EDADET = "configs/yolo_world/quickstart.py", "configs/edadet/shapes.py"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    draw_dataset(folder := tmp_path_factory.mktemp("shapes"))
    return folder


def train(config, folder, train_set, val_set, **changes):
    settings = jobs.read_config(config, ["log_level=WARNING"])
    changes |= {"train_dataloader.dataset": train_set, "val_dataloader.dataset": val_set}
    settings.merge_from_dict(changes | {"train_cfg.val_interval": 1000, "default_hooks.checkpoint.interval": 1000})
    jobs.train(settings, folder)
    print(metrics := json.loads((folder / "metrics.json").read_text()))
    return metrics


def on_shapes(config, folder, data, **changes):
    return train(config, folder, *({"annotations": str(data / f"{name}.json")} for name in ("train", "val")), **changes)


def memorise(config, folder, dataset, epochs, **changes):
    dataset |= {"max_images": 16}
    changes |= {"train_cfg.max_epochs": epochs, "train_dataloader.augmentation": NO_AUGMENTATION}
    return train(config, folder, dataset, dataset, **changes)


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("quickstart")
    return folder / "model.safetensors", on_shapes(QUICKSTART, folder, data)


def test_the_quickstart_finds_novel_shapes(quickstart):
    assert quickstart[1]["AP50_novel"] >= 0.9


def test_tiles_from_a_window_train_as_well_as_independent_ones(quickstart, data, tmp_path):
    independent = on_shapes(QUICKSTART, tmp_path, data, **{"train_dataloader.augmentation.window": None})
    assert quickstart[1]["AP"] > independent["AP"] - 0.02


def test_int8_costs_at_most_a_point(quickstart, data, tmp_path, cli):
    assert cli("export", quickstart[0], "--out", tmp_path / "a.xml", "--int8", data, "--prompts", *CLASSES)[0] == 0
    metrics = json.loads(cli("evaluate", tmp_path / "a.xml", data / "val.json")[1])
    assert metrics["AP"] >= quickstart[1]["AP"] - 0.01


def test_novel_shapes_get_masks(data, tmp_path):
    assert on_shapes(QUICKSTART, tmp_path, data, **{"model.masks": True})["mask_AP50_novel"] >= 0.85


def test_yolo_world_memorises_photos_with_masks(tmp_path):
    coco = shared("data/coco")
    dataset = {"annotations": str(coco / "annotations/train_masks.json"), "images": str(coco / "train2017")}
    changes = {"model.masks": True, "model.input_size": 448, "train_dataloader.total_batch_size": 4}
    metrics = memorise(QUICKSTART, tmp_path, dataset, 90, **changes, custom_hooks=[])
    assert metrics["AP50"] >= 0.8
    assert metrics["mask_AP50"] >= 0.6


def test_edadet_memorises_pictures(data, tmp_path):
    assert memorise(EDADET, tmp_path, {"annotations": str(data / "train.json")}, 100)["AP50"] >= 0.8


def test_edadet_finds_novel_shapes(data, tmp_path):
    assert on_shapes(EDADET, tmp_path, data)["AP50_novel"] >= 0.7


def test_extend_learns_new_shapes_and_keeps_the_old(quickstart, tmp_path):
    """The new shapes come in the old colours, and lie among old shapes, which training has no labels for."""
    outlines = {"blicket": np.array([(0, -1), (0.6, 0), (0, 1), (-0.6, 0)]), "wug": star_outline(3, 0.25)}
    new = {f"{name} {colour}": (COLOURS[colour], outline) for name, outline in outlines.items() for colour in COLOURS}
    names = [*CLASSES, *(name.split()[0] for name in new)]

    def draw(split, labelled, seed):
        path = draw_split(tmp_path / "data", split, CLASSES | new, 300, seed)
        content = json.loads(path.read_text())
        named = [each | {"category_id": names[each["category_id"] - 1]} for each in content["annotations"]]
        content["annotations"] = [each for each in named if each["category_id"] in labelled]
        path.write_text(json.dumps(content | {"categories": [{"id": name, "name": name} for name in labelled]}))
        return path

    training, mixed = draw("train", outlines, 3), open_dataset(draw("test", [*CLASSES, *outlines], 4))

    def scores(model):
        evaluator = Evaluator(mixed)
        rows = evaluator.score([evaluator.detect_all(open_backend(model, precision="fp32"))]).classes
        return [
            np.mean([row["AP50"] for row in rows if (row["name"] in outlines) == is_new]) for is_new in (False, True)
        ]

    found = {"before": scores(quickstart[0])}
    for mode in ("extend", "full"):
        folder, *_ = finetune(str(quickstart[0]), training, work_dir=tmp_path / mode, mode=mode)
        found[mode] = scores(folder / "model.safetensors")
    print("AP50 of the old classes and the new:", found)
    assert found["extend"][1] >= 0.9
    assert found["extend"][0] >= found["before"][0] - 0.02


def test_an_example_box_becomes_a_prompt(quickstart, data):
    dataset, detector = open_dataset(data / "val.json"), Detector(quickstart[0], "blue square")
    table = dataset.table
    regions = np.flatnonzero(table.labels == table.names.index("yellow cross"))
    rows, boxes = (
        table.regions["image"].to_numpy()[regions],
        table.boxes[regions].reshape(-1, 2, 2).cumsum(1).reshape(-1, 4),
    )
    detector.learn_prompt("dax", [(dataset.path(row), boxes[rows == row]) for row in rows[:2]])
    hits = 0
    for row, box in zip(rows[2:], boxes[2:], strict=True):
        found = detector(dataset.path(row))
        hits += (np.abs(found.xyxy[found.class_id == 1] - box).max(1) < 6).any()
    print(f"Found {hits} of {len(rows) - 2}")
    assert hits >= 0.8 * (len(rows) - 2)
