import errno
import json
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import pytest
from pycocotools import mask as rle

from openvocab import Detector
from openvocab.apis import prediction
from tests.builders import random_image

FP32 = ["--precision", "fp32", "--engine", "torch"]


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(["a/x.jpg", "b/x.jpg", "é y.PNG"]):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(tmp_path / "in" / name), random_image(160, 100, seed))
    return tmp_path / "in"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_folder_with_one_corrupt_file(folder, tmp_path, model_file, cli):
    (folder / "cut.jpg").write_bytes((folder / "a/x.jpg").read_bytes()[:-900])
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    out = tmp_path / "out.jsonl"
    status, _, errors = cli(
        "predict", model_file, folder, "--prompts", "dog", "cat", "--out", out, "--save-dir", folder, *FP32
    )
    assert status == 1
    assert "cut.jpg is damaged" in errors
    assert all(path.read_bytes() == content for path, content in before.items())
    assert len(set(folder.rglob("*.*")) - before.keys()) == 3

    records = lines(out)
    assert [Path(each["source"]).name for each in records] == ["x.jpg", "x.jpg", "é y.PNG"]
    expected, first = (
        Detector(model_file, ["dog", "cat"], precision="fp32", engine="torch")(folder / "a/x.jpg"),
        records[0],
    )
    assert (first["frame"], first["width"], first["height"]) == (0, 160, 100)
    assert [each["label"] for each in first["detections"]] == expected.class_id.tolist()
    best = first["detections"][0]
    assert best["box"] == pytest.approx(expected.xyxy[0], abs=0.01)
    assert best["prompt"] == ["dog", "cat"][best["label"]]
    assert (rle.decode(best["mask"]) == expected.mask[0]).all()


def test_a_video_and_a_pattern_with_a_caption(folder, tmp_path, model_file, cli):
    writer = cv2.VideoWriter(str(folder / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 12, (160, 96))
    for seed in range(7):
        writer.write(random_image(160, 96, seed))
    writer.release()
    sources = [folder / "clip.avi", folder / "*/x.jpg"]
    status, output, _ = cli(
        "predict", model_file, *sources, "--caption", "A dog on a red bus.", "--save-dir", tmp_path / "out"
    )
    records = [json.loads(line) for line in output.splitlines()]
    assert status == 0
    assert [each["frame"] for each in records] == [*range(7), 0, 0]
    assert {found["prompt"] for each in records for found in each["detections"]} == {"dog", "red bus"}
    video = cv2.VideoCapture(str(tmp_path / "out/clip.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (7, 12)


def test_a_camera_ends_with_ctrl_c_and_keeps_its_results(tmp_path, model_file, cli, monkeypatch):
    class Camera:
        def __init__(self, number):
            self.frames = (random_image(64, 64, seed) for seed in range(20))

        def read(self):
            if (frame := next(self.frames, None)) is None:
                raise KeyboardInterrupt
            return True, frame

        get, release = staticmethod(lambda _: 0), staticmethod(lambda: None)

    monkeypatch.setattr(cv2, "VideoCapture", Camera)
    assert cli("predict", model_file, "0", "--out", tmp_path / "out.jsonl", *FP32)[0] == 0
    assert len(lines(tmp_path / "out.jsonl")) > 10


def test_mistakes(folder, tmp_path, model_file, refused):
    image, empty = folder / "a/x.jpg", tmp_path / "empty.txt"
    empty.touch()
    assert "nothing.jpg does not exist" in refused("predict", model_file, "nothing.jpg")
    assert "empty.txt is not in a format that we read" in refused("predict", model_file, empty, *FP32)
    assert "prompt list is empty" in refused("predict", model_file, image, "--prompts")
    assert "empty.txt: The prompt list is empty" in refused("predict", model_file, image, "--prompts-file", empty)
    assert "no.txt: No such file" in refused("predict", model_file, image, "--prompts-file", "no.txt")
    assert "is one of the inputs" in refused("predict", model_file, image, "--out", image)
    assert "no device cuda:7" in refused("predict", model_file, image, "--device", "cuda:7")


@pytest.mark.parametrize(
    ("fault", "status"), [(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 2), (KeyboardInterrupt(), 130)]
)
def test_a_full_disk_or_ctrl_c_leaves_the_earlier_file(folder, tmp_path, model_file, cli, monkeypatch, fault, status):
    def fail_later(source, *rest, record=prediction.record):
        if source.name.endswith("PNG"):
            raise fault
        return record(source, *rest)

    monkeypatch.setattr(prediction, "record", fail_later)
    (out := tmp_path / "out.jsonl").write_text(
        earlier := '{"source":"a.jpg","frame":0,"width":1,"height":1,"detections":[]}'
    )
    assert cli("predict", model_file, folder, "--out", out, *FP32)[0] == status
    assert out.read_text() == earlier
    assert not list(tmp_path.glob(".partial*"))


def test_huge_inputs_are_refused_under_a_cap_on_memory_and_time(tmp_path, stored):
    png = bytearray(cv2.imencode(".png", random_image(8, 8))[1])
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "huge.png").write_bytes(png)
    (tmp_path / "many.txt").write_text("dog\n" * 1_000_000)
    (tmp_path / "deep.json").write_text('{"images": [], "info": ' + "[" * 1_000_000 + "]" * 1_000_000 + "}")
    capped = "import resource as r; r.setrlimit(r.RLIMIT_DATA, (1 << 30,) * 2); import openvocab.__main__"
    model = stored / "export.onnx"
    for message, arguments in {
        "more than 178,956,970 pixels": ["predict", model, "huge.png"],
        "limit is 100,000": ["predict", model, "huge.png", "--prompts-file", "many.txt"],
        "deep.json is nested too deeply": ["inspect", "deep.json"],
    }.items():
        run = subprocess.run(
            [sys.executable, "-c", capped, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=30
        )
        assert run.returncode == 2
        assert message in run.stderr
