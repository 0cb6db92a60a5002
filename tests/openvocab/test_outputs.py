import json
import os
import shutil
import signal
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

from openvocab import Detector
from openvocab.apis import prediction
from openvocab.data.dataset import open_dataset
from openvocab.errors import UserError
from openvocab.evaluation.evaluator import Evaluator
from openvocab.export.writing import check_export_path
from tests.builders import random_image


@pytest.fixture
def model(stored, tmp_path, monkeypatch):
    """An export, in a current folder that has the dataset `ds` and photos in `day1` and `day2`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(stored / "shapes", "ds")
    shutil.copy("ds/train.json", "labels.json")
    for seed, folder in enumerate(["day1", "day2"]):
        (tmp_path / folder).mkdir()
        cv2.imwrite(f"{folder}/a.png", random_image(64, 64, seed))
    return stored / "export.onnx"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate MODEL ds/train.json --out labels.json", "is not a file of metrics"),
        ("evaluate MODEL ds/train.json --results labels.json", "is not a results file"),
        ("evaluate MODEL ds/train.json --results theirs.json", "theirs.segm.json exists"),
        ("evaluate MODEL ds/train.json --out x --results ds/../x", "two outputs"),
        ("evaluate MODEL ds/train.json --out x.segm.json --results x.json", "two outputs"),
        ("evaluate MODEL ds/train.json --out labels.json/x.json", "a folder is needed"),
        ("score none.json ds/train.json --out labels.json", "is not a file of metrics"),
        ("predict MODEL day1/a.png --out day2/a.png", "is not a result of `predict`"),
        ("predict MODEL day1 --out x --save-dir x", "two outputs"),
        ("predict MODEL day1 --save-dir labels.json", "a folder is needed"),
        ("inspect ds/train.json --out labels.json", "is not a result of `inspect`"),
        ("info MODEL --out labels.json", "is not a result of `info`"),
        ("export none --out theirs.onnx --prompts dog", "is not an export"),
        ("export none --out open.onnx", "open.text.onnx exists"),
        ("export none --out theirs.xml --prompts dog", "theirs.bin exists"),
    ],
)
def test_a_file_of_another_kind_is_never_replaced(model, tmp_path, refused, command, message):
    for name in ("theirs.segm.json", "theirs.onnx", "open.text.onnx", "theirs.bin"):
        (tmp_path / name).write_text("somebody's work")
    before = contents(tmp_path)
    assert message in refused(*(model if word == "MODEL" else word for word in command.split()))
    assert contents(tmp_path) == before


def test_saved_prompts_and_a_configs_results_file_follow_the_rule(model, stored, tmp_path):
    detector = Detector(model)
    detector.save_prompts(shutil.copy(stored / "prompts.safetensors", tmp_path))
    with pytest.raises(UserError, match="is not a file of saved prompts"):
        detector.save_prompts(shutil.copy(stored / "edadet.safetensors", tmp_path))
    with pytest.raises(UserError, match="is not a results file"):
        Evaluator(open_dataset(tmp_path / "ds/train.json"), results_file="labels.json")


def test_a_command_replaces_its_own_result(model, model_file, stored, tmp_path, cli):
    (tmp_path / "p").touch()
    for command in 2 * [
        ["predict", model, "day1", "--out", "p"],
        ["evaluate", model_file, "ds/train.json", "--out", "m", "--results", "r"],
        ["score", "r", "ds/train.json", "--out", "m"],
        ["inspect", "ds/train.json", "--out", "i"],
        ["info", model, "--out", "s"],
    ]:
        status, _, errors = cli(*command)
        assert status == 0, errors
    for name in ("export.onnx", "export.xml"):
        check_export_path(stored / name, baked=True)


def test_standard_output_is_added_to(model, capfd):
    os.write(1, b"earlier\n")
    prediction.predict_sources(model, ["day1"], Path("/dev/stdout"))
    earlier, line = capfd.readouterr().out.splitlines()
    assert (earlier, json.loads(line)["width"]) == ("earlier", 64)


def test_saved_images_get_a_number(model, tmp_path, cli):
    before = contents(tmp_path)
    for _ in range(2):
        assert cli("predict", model, "day1", "--save-dir", "day2")[0] == 0
    assert sorted(path.name for path in (tmp_path / "day2").iterdir()) == ["a-2.png", "a-3.png", "a.png"]
    assert before.items() <= contents(tmp_path).items()


def test_an_image_that_cannot_be_saved_loses_nothing_else(model, tmp_path, cli):
    cv2.imwrite("day1/0.bmp", np.zeros((30, 70_000, 3), np.uint8))
    status, _, errors = cli("predict", model, "day1", "--out", "p", "--save-dir", "out")
    assert status == 1
    assert "0.jpg (70,000x30) could not be saved" in errors
    assert len((tmp_path / "p").read_text().splitlines()) == 2
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.png"]


@pytest.mark.parametrize("in_finaliser", [False, True])
def test_sigterm_leaves_no_partial_file(model, tmp_path, cli, monkeypatch, in_finaliser):
    class Finalised:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def terminate(*_):
        assert list(tmp_path.glob(".partial-*"))
        assert callable(signal.getsignal(signal.SIGTERM))  # or the signal would end the tests
        if in_finaliser:
            Finalised()
        else:
            signal.raise_signal(signal.SIGTERM)
        time.sleep(10)

    monkeypatch.setattr(prediction, "detect_frames", terminate)
    before = contents(tmp_path)
    assert cli("predict", model, "day1", "--out", "p")[0] == 143
    assert contents(tmp_path) == before
