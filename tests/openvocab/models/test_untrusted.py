import json
import os

import pytest
import safetensors.torch
import torch

from openvocab.models.model_file import SavedModel
from tests.builders import yolo_config


class Hostile:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_hostile_pickle_is_refused_and_runs_nothing(tmp_path, shapes, refused, zipped):
    torch.save(
        {"state_dict": {}, "meta": Hostile(tmp_path / "ran")}, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped
    )
    assert "a.pth was refused" in refused("predict", tmp_path / "a.pth", shapes / "val/00000.png")
    assert "a.pth was refused" in refused(
        "train", "configs/yolo_world/quickstart.py", "--work-dir", tmp_path, "--resume", tmp_path / "a.pth"
    )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"type": "os.system"},
        {"backbone": {"type": "os.system", "command": "mkdir ran"}},
        {"loss": {"assigner": {"type": "os.mkdir", "path": "ran"}}},
        {"backbone": {"type": "YOLOv8CSPDarknet", "plugins": [{"cfg": {"type": "os.system"}}]}},
        {"backbone": {"type": "YOLOv8CSPDarknet", "_scope_": "antigravity"}},
        {"backbone": {"type": "KnowledgeDistillationSingleStageDetector", "teacher_config": "a.py"}},
        {"text_encoder": {"type": "ClipTextEncoder", "name": "local-dir:."}},
    ],
)
def test_metadata_can_name_only_model_parts(tmp_path, shapes, refused, monkeypatch, change, model_file):
    monkeypatch.chdir(tmp_path)
    description = SavedModel({}, {}).description() | {"model": yolo_config(masks=True) | change}
    safetensors.torch.save_file(
        {"text_encoder.tower.x": torch.ones(1)}, "a.safetensors", {"openvocab": json.dumps(description)}
    )
    message = refused("predict", "a.safetensors", shapes / "val/00000.png", "--prompts", "dog")
    assert any(text in message for text in ("not a model part", "no model file may have", "not one of open_clip's"))
    assert not (tmp_path / "ran").exists()


def test_damaged_and_foreign_files(tmp_path, shapes, model_file, refused):
    path, image = tmp_path / "a.safetensors", shapes / "val/00000.png"
    for content in (model_file.read_bytes()[:-1000], b"", b"<html>Not found</html>"):
        path.write_bytes(content)
        assert "a.safetensors is damaged" in refused("predict", path, image)
    safetensors.torch.save_file({"a": torch.ones(1)}, path)
    assert "not an openvocab model file" in refused("predict", path, image)
    torch.save({"a": torch.ones(1)}, path := tmp_path / "a.pth")
    assert "not a checkpoint of any installed detector" in refused("predict", path, image)
    assert "Did you mean yolo-world-v2-s?" in refused("predict", "yolo_world-v2-s", image)
