"""Every packaged config builds and takes a step, on tiny data in its real format."""

import json
import math

import pytest

from openvocab.engine import jobs
from openvocab.files import CONFIGS
from openvocab.models.building import build_detector
from openvocab.models.model_file import SavedModel
from tests import builders, datasets

NAMES = sorted(str(path.relative_to(CONFIGS)) for path in CONFIGS.rglob("*.py") if "_base_" not in path.parts)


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
        vit = {"name": "vit_tiny_patch16_224"} if "vit" in model.proposer.backbone.name else {}
        model.proposer.backbone.update(builders.TINY_BACKBONE | vit)
        model.proposer.update(
            builders.TINY_DETR if "Deformable" in model.proposer.type else {"queries": 10, "width": 32}
        )


def test_no_two_configs_share_a_work_folder():
    assert len({jobs.default_work_dir(CONFIGS / name) for name in NAMES}) == len(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_a_config_takes_a_step(name, root, tmp_path, monkeypatch):
    monkeypatch.chdir(root)
    config = jobs.read_config(CONFIGS / name, ["log_level=WARNING"])
    shrink(config.model, name)
    if "dataset" not in config.train_dataloader:  # it is only tested
        model = config.model.to_dict()
        SavedModel(model, build_detector(model).state_dict()).write(tmp_path / "model.safetensors")
        assert "AP" in jobs.test(config, tmp_path / "model.safetensors", tmp_path)
        return
    config.update(load_from=None, default_hooks=config.default_hooks | {"checkpoint": None})
    config.train_dataloader.update(batch_size=2, total_batch_size=2, num_workers=0)
    config.train_cfg.update(max_epochs=1)
    sets = config.train_dataloader.dataset
    for each in sets if isinstance(sets, list) else [sets]:
        each.max_images = 2
    runner = jobs.train(config, tmp_path)
    assert 0 < runner.message_hub.get_scalar("train/grad_norm").current() < math.inf
    assert {"AP", "AR300"} & json.loads((tmp_path / "metrics.json").read_text()).keys()
