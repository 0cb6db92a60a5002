"""What earlier releases stored still opens, and what a later one stores is refused by name."""

import json

import pytest
import torch

from openvocab.models.loading import load_model
from tests.stored.make import RUNS, detect


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_file_gives_the_detections_that_it_gave(stored, name, monkeypatch):
    monkeypatch.chdir(stored)
    scores, names = json.loads((stored / "expected.json").read_text())[name]
    found = detect(name, RUNS[name])
    assert len(found) == 3
    assert found.confidence.tolist() == pytest.approx(scores, rel=1e-3)
    assert sorted(found.data["class_name"]) == sorted(names)


def test_a_stored_checkpoint_resumes(stored, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(stored)
    options = ["--resume", "work/epoch_1.pth", "--cfg-options", "train_cfg.max_epochs=2"]
    assert cli("train", "config.py", "--work-dir", tmp_path, *options)[0] == 0
    assert [path.name for path in tmp_path.glob("*.pth")] == ["epoch_2.pth"]
    assert load_model(tmp_path / "model.safetensors").config == load_model("work/epoch_1.pth").config


@pytest.mark.parametrize("name", ["model.safetensors", "export.onnx", "prompts.safetensors", "work/epoch_1.pth"])
def test_a_newer_version_is_refused(stored, tmp_path, refused, name):
    newer = tmp_path / (stored / name).name
    if newer.suffix == ".pth":
        checkpoint = torch.load(stored / name)
        checkpoint["openvocab"]["format_version"] = 7
        torch.save(checkpoint, newer)
    else:
        content = (stored / name).read_bytes()
        newer.write_bytes(content.replace(b'version":1', b'version":7').replace(b'version\\":1', b'version\\":7'))
    model = [stored / "model.safetensors", "--prompts-file", newer] if "prompts" in name else [newer]
    assert f"{newer} has format version 7" in refused(
        "predict", model[0], stored / "shapes/train/00000.png", *model[1:]
    )
