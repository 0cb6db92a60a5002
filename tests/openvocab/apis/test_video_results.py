"""`--every`, `--track`, `--save-crops` and CSV, through the command and `Detector.stream`."""

import csv
import json
import math
import sys
from collections import Counter

import av
import cv2
import numpy as np
import pytest
import supervision

from openvocab import Detector
from openvocab.apis.records import as_text_cell
from openvocab.errors import UserError
from openvocab.media.crops import CropWriter
from openvocab.media.detections import ImageDetections
from openvocab.media.frames import Frame
from openvocab.media.sources import Source, find_sources
from tests.builders import random_image
from tests.video_servers import RATE, encode_video, number_in

FEW = ["--score-thr", 0, "--max-detections", 3]


@pytest.fixture
def model(stored, tmp_path, monkeypatch):
    """An export, in a current folder that has a photo and a video of 11 frames."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip.mp4").write_bytes(encode_video(11, "mp4"))
    cv2.imwrite("=1+1.png", random_image(96, 64))
    return stored / "export.onnx"


def records_of(output):
    return [json.loads(line) for line in output.splitlines()]


def test_every_keeps_frame_numbers_and_the_videos_length(model, cli):
    read = [(frame.number, number_in(frame.image)) for frame in find_sources(["clip.mp4"])[0].timed_frames(4)]
    assert read == [(0, 0), (4, 4), (8, 8)]
    status, output, _ = cli("predict", model, "clip.mp4", "--every", 4, "--save-dir", "out")
    assert (status, [each["frame"] for each in records_of(output)]) == (0, [0, 4, 8])
    with av.open("out/clip.mp4") as saved:
        assert saved.duration / av.time_base == pytest.approx(11 / RATE)
        assert [round(frame.time * RATE) for frame in saved.decode(video=0)] == [0, 4, 8]


def test_tracks_are_counted_for_each_video_and_streamed_alike(model, cli):
    status, output, errors = cli("predict", model, "clip.mp4", "clip.mp4", "--track", "--every", 2, *FEW)
    records = records_of(output)
    assert status == 0
    assert records[:6] == records[6:]
    frames = Counter((found["prompt"], found["track"]) for each in records[:6] for found in each["detections"])
    counts = Counter(prompt for (prompt, track), count in frames.items() if count > 1 and track != -1)
    first, second = (line.removeprefix("Tracked in clip.mp4: ") for line in errors.splitlines() if "Tracked" in line)
    assert set(first.split(", ")) == set(second.split(", ")) == {f"{count} {name}" for name, count in counts.items()}

    streamed = list(Detector(model, max_detections=3).stream("clip.mp4", 0, every=2, track=True))
    assert [each.tracker_id.tolist() for each in streamed] == [
        [found["track"] for found in each["detections"]] for each in records[:6]
    ]
    assert set(supervision.Detections.merge(streamed).data["frame"]) == {0, 2, 4, 6, 8, 10}


def test_csv_has_what_json_has_and_no_formula(model, tmp_path, cli):
    names = Detector(model).predictor.vocabulary.prompts
    (tmp_path / "names.json").write_text(json.dumps({'@狗, "x"': names}))
    command = ["predict", model, "=1+1.png", "clip.mp4", "--prompts-file", "names.json", "--track", "--every", 9, *FEW]
    (tmp_path / "a.CSV").write_text(output := cli(*command)[1], "utf-8")  # as 0.1.0 wrote it
    for _ in range(2):
        assert cli(*command, "--out", "a.CSV")[0] == 0
    assert (tmp_path / "a.CSV").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "a.CSV").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert " ".join(header) == "source frame width height label prompt score x1 y1 x2 y2 track"
    assert len(rows) == 9
    assert rows == [
        [
            *(each["source"].replace("=", "'="), each["frame"], each["width"], each["height"]),
            *(0, '\'@狗, "x"', found["score"], *found["box"], found["track"]),
        ]
        for each in records_of(output)
        for found in each["detections"]
    ]


def test_only_what_could_be_a_formula_is_escaped():
    for text in ("=1", "+1", "-1", "@A", " =1", "\t1", "＝1"):
        assert as_text_cell(text) == f"'{text}"
    assert as_text_cell("t-shirt = 1") == "t-shirt = 1"


def test_crops_are_the_boxes_undrawn_pixels(model, tmp_path, cli):
    status, output, _ = cli("predict", model, "=1+1.png", "clip.mp4", "--save-dir", "out", "--save-crops", *FEW)
    photo, *frames = records_of(output)
    assert status == 0
    for index, found in enumerate(photo["detections"]):
        x1, y1, x2, y2 = found["box"]
        expected = random_image(96, 64)[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)]
        assert np.array_equal(cv2.imread(f"out/crops/{found['prompt']}/=1+1_{index}.png"), expected)
    assert (tmp_path / "out/crops" / frames[10]["detections"][2]["prompt"] / "clip_000010_2.jpg").exists()
    assert len(list(tmp_path.glob("out/crops/*/*"))) == 3 * 12


def test_crops_of_two_sources_of_one_name_are_told_apart(model, tmp_path, cli):
    (tmp_path / "b").mkdir()
    cv2.imwrite("a.png", random_image(64, 64))
    cv2.imwrite("b/a.png", random_image(64, 64, 1))
    output = cli("predict", model, "a.png", "b/a.png", "--save-dir", "out", "--save-crops", *FEW)[1]
    assert set(tmp_path.glob("out/crops/*/*")) == {
        tmp_path / "out/crops" / found["prompt"] / f"{stem}_{index}.png"
        for stem, each in zip(["a", "a-2"], records_of(output), strict=True)
        for index, found in enumerate(each["detections"])
    }


def test_any_class_name_gets_a_folder_of_its_own_inside(tmp_path):
    names = ["../up", "/root", "..", "a/b", "a:b", "Cat", "cat", "NUL", "狗" * 200]
    boxes = np.tile(np.float32([8, 8, 8, 8]), (len(names), 1))  # without area, in the last corner
    writer = CropWriter(tmp_path / "crops", names)
    for _ in range(2):
        found = ImageDetections(boxes, np.ones(len(names)), np.arange(len(names)))
        writer.add(Source("a.jpg"), Frame(random_image(8, 8)), found, "a")
    folders = {"_._up", "_root", "__", "a_b", "a_b-2", "Cat", "cat-2", "_NUL", "狗" * 40}
    assert {path.name for path in (tmp_path / "crops").iterdir()} == folders
    assert len(list(tmp_path.glob("crops/*/a_*.jpg"))) == 2 * len(names)


def test_mistakes(model, tmp_path, refused, monkeypatch):
    (tmp_path / "mine.csv").write_text("source,frame\n")
    assert "not a result of `predict`" in refused("predict", model, "clip.mp4", "--out", "mine.csv")
    assert "needs a --save-dir" in refused("predict", model, "clip.mp4", "--save-crops")
    assert "--every is 0" in refused("predict", model, "clip.mp4", "--every", 0)
    assert "--every needs a video" in refused("predict", model, "=1+1.png", "--every", 2)
    assert "--track needs a video" in refused("predict", model, "=1+1.png", "--track")
    assert "--maps needs images" in refused("predict", model, "clip.mp4", "--maps", "--save-dir", "out")
    with (tmp_path / "=1+1.png").open("rb") as file, pytest.raises(UserError, match="Give its bytes"):
        Detector(model)(file)
    with pytest.raises(UserError, match="frames' times"):
        Detector(model).stream([random_image(64, 64)], track=True)
    monkeypatch.setitem(sys.modules, "trackers", None)
    assert "pip install 'openvocab[track]'" in refused("predict", model, "clip.mp4", "--track")
