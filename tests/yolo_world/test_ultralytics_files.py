"""Files that five releases of Ultralytics saved, against its own results on them. It need not be installed."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import supervision
import torch

from openvocab import Detector
from openvocab.errors import UserError
from openvocab.models.building import build_detector, load_state
from openvocab.models.loading import load_model
from openvocab.models.pickled_modules import PickledObject, read_module_checkpoint
from openvocab.text.encoders import ClipTextEncoder
from tests.builders import HashTextEncoder, assert_same_detections, write_config, yolo_config
from tests.yolo_world.ultralytics_files.make import IMAGE, NAMES, NEW_PROMPTS, PIXELS
from yolo_world.ultralytics_files import convert


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ultralytics")
    shutil.unpack_archive(Path(__file__).parent / "ultralytics_files/files.tar.xz", folder)
    return folder


@pytest.fixture(autouse=True)
def encoded(monkeypatch, tmp_path):
    """Lists the prompts that reach CLIP, which gives way to the encoder that the files' results were made with."""
    prompts = []

    def encode(self, some, device=None):
        prompts.extend(some)
        return HashTextEncoder(512).encode(some)

    monkeypatch.setenv("OPENVOCAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(ClipTextEncoder, "encode", encode)
    monkeypatch.setattr(ClipTextEncoder, "find_tokenizer", lambda self: None)
    return prompts


def expected(path, prompts="own"):
    rows = np.array(json.loads(path.with_suffix(".json").read_text())[prompts])
    return supervision.Detections(rows[:, :4], confidence=rows[:, 4], class_id=rows[:, 5].astype(int))


def assert_agrees(found, wanted):
    """Ultralytics gives a box only its best class."""
    is_best = [not (found.xyxy[:at] == box).all(1).any() for at, box in enumerate(found.xyxy)]
    assert_same_detections(found[np.array(is_best)], wanted, score=1e-4)


@pytest.mark.parametrize("name", ["dill-world", "clip-worldv2", "last-worldv2", "fresh-world"])
def test_a_file_gives_ultralytics_detections(files, encoded, name):
    path = files / f"{name}.pt"
    detector = Detector(path, engine="torch", precision="fp32")
    assert detector.predictor.vocabulary.names == NAMES
    assert_agrees(detector(IMAGE), expected(path))
    assert not encoded
    if name != "dill-world":  # it keeps its background prompt, where Ultralytics would replace it
        detector.set_prompts(NEW_PROMPTS)
        assert_agrees(detector(IMAGE), expected(path, "new"))


def test_a_converted_graph_has_the_files_embeddings(files):
    path = files / "fresh-world.pt"
    detector = Detector(path, engine="onnx")
    detector.predictor.backend._original = None  # as in an export, which has only its metadata
    detector.set_prompts(NAMES)
    assert_agrees(detector(IMAGE), expected(path))


def test_training_sees_the_files_embeddings_and_a_config_may_do_without(files):
    saved = load_model(files / "fresh-world.pt")
    encoder = saved.build().text_encoder
    encoder.prepare_training(["dog", NAMES[1]], torch.device("cpu"))
    wanted = HashTextEncoder(512).encode(["dog", NAMES[1]]) * [[1], [3]]
    np.testing.assert_allclose(encoder.look_up(np.array([[0, 1]]))[0][0], wanted, atol=1e-6)
    load_state(build_detector(saved.config | {"stored_prompts": []}), saved.state, "The file")


def with_backbone(path, **changes):
    config = yolo_config()
    config["backbone"] |= {"init_cfg": {"type": "Pretrained", "checkpoint": str(path)}, **changes}
    model = build_detector(config)
    model.backbone_adapter.init_weights_of(model.backbone)
    return model.eval()


def test_a_plain_yolov8_starts_a_backbone(files):
    features = with_backbone(files / "yolov8n.pt").backbone(PIXELS)[-1].mean((0, 2, 3))
    np.testing.assert_allclose(features.detach(), json.loads((files / "yolov8n.json").read_text()), atol=1e-4)
    for name, changes, message in (
        ("yolov8n", {"widen_factor": 0.5}, "does not fit the backbone"),
        ("yolo11n", {}, "lacks YOLOv8's backbone"),
        ("last-worldv2", {}, "to 'LinearSPPFDarknet'"),
        ("clip-worldv2", {}, "BatchNorms merged"),
    ):
        with pytest.raises(UserError, match=message):
            with_backbone(files / f"{name}.pt", **changes)


def test_finetune_reads_the_backbone_that_a_config_names(files, tmp_path, shapes, refused):
    weights = {"type": "Pretrained", "checkpoint": str(files / "yolo11n.pt")}
    config = write_config(tmp_path, shapes, f"model.update(backbone=dict(init_cfg={weights}))")
    assert "lacks YOLOv8's backbone" in refused("finetune", config, shapes, "--work-dir", tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("yolov8n", "a plain YOLOv8 that takes no prompts. It can start the backbone"),
        ("yolo11n", "DetectionModel (yolo11n.yaml), which is not YOLO-World"),
        ("yoloe-v8n", "YOLOEModel (yoloe-v8n.yaml), which is not YOLO-World"),
    ],
)
def test_other_models_are_refused_by_name(files, refused, name, message):
    assert message in refused("info", files / f"{name}.pt")


def test_a_changed_model_is_refused(files):
    checkpoint = read_module_checkpoint(files / "last-worldv2.pt")
    modules = dict(checkpoint.model.named_modules())
    relu = type("ReLU", (PickledObject,), {"class_name": "ReLU"})()
    for target, change, message in (
        (modules["model.3."].attributes["_modules"], {"act": relu}, "Layer 3 .* the activation ReLU"),
        (modules["model.2.m.0."].attributes, {"add": False}, "Layer 2 .* shortcut=False"),
        (modules["model.11."].attributes, {"f": [-1, 5]}, "layers that differ"),
        (modules["model.12.attn."].attributes["_parameters"], {"scale": torch.ones(1)}, "unexpected: .*scale"),
        (checkpoint.model.attributes, {"names": ["one"]}, "call `set_classes`"),
    ):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=message):
            for key, value in change.items():
                patch.setitem(target, key, value)
            convert(checkpoint).build()


def test_a_file_without_names_has_cocos(files):
    checkpoint = read_module_checkpoint(files / "last-worldv2.pt")
    del checkpoint.model.attributes["names"]
    checkpoint.model.attributes["txt_feats"] = torch.eye(80, 512)[None]
    assert convert(checkpoint).classes[::79] == ["person", "toothbrush"]


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def test_nothing_in_a_pickled_module_runs(tmp_path):
    marker, path = str(tmp_path / "ran"), tmp_path / "a.pt"
    for call, message in (
        (Call(os.mkdir, marker), "was refused"),
        (Call(exec, f"open({marker!r}, 'w')"), "was refused"),
        (Call(subprocess.call, ["touch", marker]), "was refused"),
        (Call(torch.save, 0, marker), "not a checkpoint of any installed detector"),
    ):
        torch.save({"model": torch.nn.SiLU(), "train_args": call}, path)
        # Not even what the program has allowed for files of its own.
        with torch.serialization.safe_globals([torch.save, torch.nn.SiLU]):
            with pytest.raises(UserError, match=message):
                load_model(path)
            assert torch.save in torch.serialization.get_safe_globals()
    assert not Path(marker).exists()
