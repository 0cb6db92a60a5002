"""What each release stored still opens, and what a later one stores is refused by name."""

import json
import re
import shutil
from pathlib import Path

import msgspec
import onnx
import pytest
import safetensors
import torch

from openvocab.inference import graph_backend, saved_prompts
from openvocab.inference.info import ModelInfo, Settings
from openvocab.models.loading import load_model
from openvocab.models.model_file import SavedModel
from tests.stored.make import RUNS, THRESHOLDS, detect


@pytest.fixture(scope="module")
def folders(stored, tmp_path_factory):
    """Each fixture's files, by its number."""
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).parent / "2.zip", folder)
    return {1: stored, 2: folder}


def metadata(path, key):
    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()[key])


@pytest.mark.parametrize(("number", "name"), [(number, name) for number in RUNS for name in RUNS[number]])
def test_a_stored_file_gives_the_detections_that_it_gave(folders, number, name, monkeypatch):
    monkeypatch.chdir(folders[number])
    scores, names = json.loads(Path("expected.json").read_text())[name]
    found = detect(number, name)
    assert len(found) == 3
    assert found.confidence.tolist() == pytest.approx(scores, rel=1e-3)
    assert sorted(found.data["class_name"]) == sorted(names)


@pytest.mark.parametrize(("number", "thresholds"), [(1, {}), (2, THRESHOLDS)])
def test_a_stored_model_is_written_again_in_the_current_version(folders, number, thresholds, tmp_path):
    load_model(folders[number] / "model.safetensors").write(tmp_path / "again.safetensors")
    before = metadata(folders[number] / "model.safetensors", "openvocab")
    assert before["format_version"] == number
    after = metadata(tmp_path / "again.safetensors", "openvocab")
    assert after == before | {"format_version": 2, "class_thresholds": thresholds}


@pytest.mark.parametrize(
    ("number", "notice"), [(1, "has no record of its settings"), (2, "Changed train_cfg.max_epochs from 1 to 2")]
)
def test_a_stored_checkpoint_resumes(folders, number, notice, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(folders[number])
    options = ["--resume", "work/epoch_1.pth", "--cfg-options", "train_cfg.max_epochs=2"]
    status, output, errors = cli("train", "config.py", "--work-dir", tmp_path, *options)
    assert status == 0
    assert notice in output + errors
    assert [path.name for path in tmp_path.glob("*.pth")] == ["epoch_2.pth"]
    assert load_model(tmp_path / "model.safetensors").config == load_model("work/epoch_1.pth").config
    written, newest = torch.load(tmp_path / "epoch_2.pth"), torch.load(folders[max(RUNS)] / "work/epoch_1.pth")
    assert written["openvocab"]["format_version"] == newest["openvocab"]["format_version"]
    assert written["meta"]["run"].keys() == newest["meta"]["run"].keys()


def test_the_newest_fixture_has_todays_versions_and_fields(folders):
    """If not, a format has changed, and needs a new version, a migration and a fixture."""
    folder, today = folders[max(RUNS)], SavedModel({}, {}).description()
    model = metadata(folder / "model.safetensors", "openvocab")
    assert (model["format_version"], model.keys()) == (today["format_version"], today.keys())

    export = json.loads(
        {each.key: each.value for each in onnx.load(folder / "export.onnx").metadata_props}["openvocab"]
    )
    assert export["format_version"] == graph_backend.FORMAT_VERSION
    for held, kind in ((export["info"], ModelInfo), (export["info"]["settings"], Settings)):
        assert held.keys() == {field.name for field in msgspec.structs.fields(kind)}

    prompts = metadata(folder / "prompts.safetensors", "openvocab_prompts")
    assert prompts["format_version"] == saved_prompts.FORMAT_VERSION


@pytest.mark.parametrize("name", ["model.safetensors", "export.onnx", "prompts.safetensors", "work/epoch_1.pth"])
def test_a_newer_version_is_refused(folders, tmp_path, refused, name):
    folder = folders[max(RUNS)]
    newer = tmp_path / Path(name).name
    if newer.suffix == ".pth":
        checkpoint = torch.load(folder / name)
        checkpoint["openvocab"]["format_version"] = 7
        torch.save(checkpoint, newer)
    else:
        newer.write_bytes(re.sub(rb'(format_version\\?":)\d', rb"\g<1>7", (folder / name).read_bytes()))
    model = [folder / "model.safetensors", "--prompts-file", newer] if "prompts" in name else [newer]
    assert f"{newer} has format version 7" in refused(
        "predict", model[0], folder / "shapes/train/00000.png", *model[1:]
    )
