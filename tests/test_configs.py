"""Every packaged config builds and takes a step, on tiny data in its real format and from its `load_from`."""

import json
import math
from pathlib import Path

import pytest
import torch

from openvocab.engine import jobs
from openvocab.files import CONFIGS
from openvocab.models.building import build_detector
from openvocab.models.loading import load_model
from openvocab.models.model_file import SavedModel
from tests import builders, datasets

NAMES = sorted(str(path.relative_to(CONFIGS)) for path in CONFIGS.rglob("*.py") if "_base_" not in path.parts)
# The commands of docs/experiments.md: a config to train, or a config and the model to test with it.
CHAINS = {
    "coco": [
        ("edadet/coco/detr.py", None),
        ("edadet/coco/rpn.py", None),
        ("edadet/coco/rpn.py", "work_dirs/coco_rpn/model.safetensors"),
        ("edadet/coco/edadet.py", None),
        ("edadet/coco/novel_labels.py", "work_dirs/coco_edadet/model.safetensors"),
        ("edadet/coco/self_training.py", None),
    ],
    "small": [
        ("edadet/small/edadet.py", None),
        ("edadet/small/novel_labels.py", "work_dirs/small_edadet/model.safetensors"),
        ("edadet/small/self_training.py", None),
    ],
    "lvis": [("edadet/lvis/detr.py", None), ("edadet/lvis/edadet.py", None)],
}
CHAINED = {name for chain in CHAINS.values() for name, _ in chain}


@pytest.fixture(scope="module")
def root(tmp_path_factory, shapes):
    folder = tmp_path_factory.mktemp("root")
    datasets.write_data_root(folder / "data")
    (folder / "data/shapes").symlink_to(shapes)
    boxes = [{"image_id": 10, "category_id": 11, "bbox": [70, 40, 20, 20], "score": 0.99}]
    for name in ("coco_rpn/boxes.json", "coco_novel_labels.json"):
        datasets.write_json(folder / "work_dirs" / name, boxes)
    return folder


def shrink(model, name):
    """Pretrained parts give way to small random ones. Only the configs that are about a part keep it."""
    model.input_size = 64
    if model.text_encoder.type != "NoTextEncoder" and not name.endswith(("bert_frozen.py", "_tuned.py")):
        model.text_encoder = {"type": "HashTextEncoder"}
    if model.type == "YOLOWorld" and model.backbone.type == "TimmBackbone":
        model.backbone.update(name="resnet10t", pretrained=False)
    elif model.type == "YOLOWorld" and name not in ("yolo_world/pretrain/v1_m.py", "yolo_world/pretrain/v2_xl.py"):
        model.backbone.update(widen_factor=0.25, deepen_factor=0.33)
    if model.type == "EdaDet":
        model.clip = {"type": "RandomDenseClip"}
        if model.proposer.type == "PublicDetrProposer":  # it has one size, and fetches its weights
            model.proposer = {"type": "DeformableProposer", "backbone": dict(builders.TINY_BACKBONE)}
        vit = {"name": "vit_tiny_patch16_224"} if "vit" in model.proposer.backbone.name else {}
        model.proposer.backbone.update(builders.TINY_BACKBONE | vit)
        model.proposer.update(
            builders.TINY_DETR if "Deformable" in model.proposer.type else {"queries": 10, "width": 32}
        )


def test_no_two_configs_share_a_work_folder():
    assert len({jobs.default_work_dir(CONFIGS / name) for name in NAMES}) == len(NAMES)


def shorten(config):
    """One epoch, on two images of each dataset."""
    config.default_hooks.checkpoint = None
    config.train_dataloader.update(batch_size=2, total_batch_size=2, num_workers=0)
    config.train_cfg.update(max_epochs=1)
    sets = config.train_dataloader.dataset
    for each in sets if isinstance(sets, list) else [sets]:
        each.max_images = 2


def small_config(name):
    config = jobs.read_config(CONFIGS / name, ["log_level=WARNING"])
    shrink(config.model, name)
    if config.get("feature_cache") and config.model.classifier.get("own_layers"):
        config.feature_cache = None  # it serves those layers only with the public DETR
    return config


def first_stage(load_from):
    """The config whose training gives the model that `load_from` names."""
    if load_from.startswith("yolo-world-"):
        return f"yolo_world/pretrain/{load_from.removeprefix('yolo-world-').replace('-', '_')}.py"
    (name,) = (name for name in NAMES if jobs.default_work_dir(CONFIGS / name) == Path(load_from).parent)
    return name


def write_stand_in(load_from):
    """A small random model of the first stage's architecture. A file takes the place of a model of its name."""
    model = jobs.read_config(CONFIGS / first_stage(load_from)).model
    shrink(model, "")
    model = model.to_dict() | ({"learned": ["cup"]} if "learned" in model else {})
    torch.manual_seed(7)
    detector = builders.lively(model, seed=7) if model["type"] == "EdaDet" else build_detector(model)
    SavedModel(model, detector.state_dict()).write(Path(load_from))


def assert_takes_a_step(config, work_dir=None):
    shorten(config)
    runner = jobs.train(config, work_dir)
    assert 0 < runner.message_hub.get_scalar("train/grad_norm").current() < math.inf
    assert {"AP", "AR300"} & json.loads(Path(runner.work_dir, "metrics.json").read_text()).keys()
    if config.get("load_from"):  # a step moves the first convolution far less than a new initialisation would
        start, end = (load_model(each).state for each in (config.load_from, Path(runner.work_dir, "model.safetensors")))
        stem = next(key for key in sorted(start) if "backbone" in key and start[key].shape[1:2] == (3,))
        torch.testing.assert_close(end[stem], start[stem], rtol=0, atol=0.005)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in CHAINED])
def test_a_config_takes_a_step(name, root, tmp_path, monkeypatch):
    monkeypatch.chdir(root)
    config = small_config(name)
    if "dataset" not in config.train_dataloader:  # it is only tested
        model = config.model.to_dict()
        SavedModel(model, build_detector(model).state_dict()).write(tmp_path / "model.safetensors")
        assert "AP" in jobs.test(config, tmp_path / "model.safetensors", tmp_path)
        return
    if config.get("load_from") and not Path(config.load_from).exists():
        write_stand_in(config.load_from)
    assert_takes_a_step(config, tmp_path)


def test_a_second_stage_is_as_large_as_its_first():
    """Shrinking would hide it if they differed."""
    configs = {name: jobs.read_config(CONFIGS / name) for name in NAMES}
    for name, config in configs.items():
        if config.get("load_from"):
            models = config.model, configs[first_stage(config.load_from)].model
            second, first = (model.get("proposer", model).backbone for model in models)
            assert second == first, name


@pytest.mark.parametrize("chain", CHAINS)
def test_each_stage_finds_what_the_earlier_ones_wrote(chain, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENVOCAB_DATA", str(root / "data"))
    for name, model in CHAINS[chain]:
        if model:
            jobs.test(small_config(name), model)
        else:
            assert_takes_a_step(small_config(name))
