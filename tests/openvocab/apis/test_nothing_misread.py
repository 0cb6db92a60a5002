"""Cases in which a command could lose a file or misread an input, and still end with status 0."""

import io
import json
import os
import tarfile

import cv2
import numpy as np
import pytest

from openvocab import Detector
from openvocab.apis.finetuning.job import choose_splits
from openvocab.apis.inspection import inspect
from openvocab.apis.labelling.job import label
from openvocab.apis.opening import open_torch_backend
from openvocab.data.dataset import open_dataset
from openvocab.engine import jobs
from openvocab.errors import UserError
from openvocab.export.writing import export
from openvocab.media.depth import to_8_bits
from openvocab.text.prompt_files import read_prompts
from tests import datasets
from tests.builders import random_image, write_config, yolo_config
from tests.openvocab.media.test_video import write as write_video

IMAGE = random_image(120, 80)


def write_split(folder, name="a", labelled=True):
    for each in ("images", "labels"):
        (folder / each).mkdir(parents=True)
    cv2.imwrite(str(folder / f"images/{name}.jpg"), IMAGE)
    if labelled:
        (folder / f"labels/{name}.txt").write_text("0 .5 .5 .2 .2\n")


def test_label_keeps_the_images_of_other_shards_and_finds_its_own(tmp_path, model_file):
    for width in (120, 90):
        with tarfile.open(tmp_path / f"{width}.tar", "w") as shard:
            for name, content in {
                "0.jpg": cv2.imencode(".jpg", IMAGE[:, :width])[1].tobytes(),
                "0.txt": b"a dog",
            }.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    for width in (120, 120, 90):
        label(tmp_path / f"{width}.tar", tmp_path / "images", tmp_path / f"{width}.json", str(model_file), 0, 0)
    assert len(list(tmp_path.glob("images/*/*"))) == 2
    for width in (120, 90):
        assert open_dataset(tmp_path / f"{width}.json", tmp_path / "images").read_image(0).shape == (80, width, 3)


@pytest.mark.parametrize("name", ["config.py", "finetune.json"])
def test_finetune_keeps_a_users_files(tmp_path, model_file, shapes, refused, name):
    (tmp_path / name).write_text("{}")
    assert f"{name} exists" in refused("finetune", model_file, shapes, "--work-dir", tmp_path)
    assert (tmp_path / name).read_text() == "{}"


def test_finetune_names_no_scratch_file(tmp_path, model_file, cli):
    write_split(tmp_path / "set/train")
    (tmp_path / "set/data.yaml").write_text("names: [cat]")
    options = ["--epochs", 1, "--size", 64, "--mode", "prompts", "--work-dir", tmp_path / "work"]
    status, output, errors = cli("finetune", model_file, tmp_path / "set", *options)
    assert status == 0, errors
    assert "The masks are in" not in output + errors


def test_a_test_replaces_only_its_own_metrics(tmp_path, shapes, model_file):
    def run():
        config = jobs.read_config(write_config(tmp_path, shapes), ["test_dataloader.dataset.max_images=1"])
        config.model = yolo_config(masks=True)
        return jobs.test(config, model_file, tmp_path / "work")

    (tmp_path / "work").mkdir()
    for name in ("metrics.json", "metrics_by_class.json"):
        (foreign := tmp_path / "work" / name).write_text('{\n "accuracy": 0.9\n}')
        with pytest.raises(UserError, match=f"{name} exists"):
            run()
        assert "accuracy" in foreign.read_text()
        foreign.unlink()
    assert run() == run()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("val: {root}/real/val/images", "real"),
        ("val: ../real/val/images", "real"),
        ("path: {root}/real\nval: val/images", "real"),
        ("path: ../real\nval: val/images", "real"),
        ("val: list.txt", "real"),
        ("val: ../val/images", "above"),
        ("val: ../val/images\nroboflow: {{version: 1}}", "beside"),
        ("val: /another/computer/val/images", "beside"),
    ],
)
def test_a_path_that_exists_as_written_beats_a_look_alike(tmp_path, settings, expected):
    for folder, name in {"real/val": "real", "set/val": "beside", "val": "above"}.items():
        write_split(tmp_path / folder, name)
    cv2.imwrite(str(tmp_path / "set/real.jpg"), IMAGE)
    (tmp_path / "set/list.txt").write_text(f"{tmp_path}/real/val/images/real.jpg")
    (tmp_path / "set/data.yaml").write_text(settings.format(root=tmp_path) + "\nnames: [cat]")
    dataset = open_dataset(tmp_path / "set/data.yaml")
    assert dataset.path(0).parts[-2:] == ("images", f"{expected}.jpg")
    assert dataset.table.regions.num_rows == 1


@pytest.mark.parametrize(
    ("dtype", "scale", "outlier", "side"),
    [
        *[(np.float32, 1 / 255, value, 1) for value in (2.5, 300, -9999, -3.4e38, np.nan)],
        (np.float32, 1 / 255, -9999, 50),
        (np.int16, 16, -9999, 50),
        *[(np.uint16, 16, 65535, side) for side in (1, 50)],
    ],
)
def test_outliers_do_not_set_an_images_range(dtype, scale, outlier, side):
    plain = np.random.default_rng(0).integers(0, 256, (80, 120, 3))
    deep = (plain * scale).astype(dtype)
    deep[:side, :side] = outlier
    read = to_8_bits(deep)
    assert np.array_equal(read[side:], plain[side:])
    assert read[0, 0, 0] == (255 if outlier > 0 else 0)


def test_a_small_thing_on_a_flat_background_is_no_outlier():
    deep = np.zeros((100, 100), np.uint16)
    deep[0, :2] = 2048, 4095
    assert to_8_bits(deep)[0, :3].tolist() == [128, 255, 0]


def test_a_file_name_that_is_not_utf8_loses_nothing(tmp_path, stored, cli):
    (tmp_path / "in").mkdir()
    for name in (b"a.jpg", b"caf\xe9.jpg"):
        (tmp_path / "in" / os.fsdecode(name)).write_bytes(cv2.imencode(".jpg", IMAGE)[1].tobytes())
    write_video(tmp_path / "a.mp4", [0]).rename(tmp_path / "in" / os.fsdecode(b"v\xe9.mp4"))
    options = ["--out", tmp_path / "out.jsonl", "--save-dir", tmp_path / "out"]
    assert cli("predict", stored / "export.onnx", tmp_path / "in", *options)[0] == 0
    sources = [json.loads(line)["source"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [each.rpartition("/")[2] for each in sources] == ["a.jpg", r"caf\xe9.jpg", r"v\xe9.mp4"]
    assert len(list((tmp_path / "out").iterdir())) == 3


@pytest.mark.parametrize(
    ("suffixes", "text", "expected"),
    [
        ("txt csv", "1,000 yen note\n5,000 yen note", ["1,000 yen note", "5,000 yen note"]),
        ("txt", "1:24 model car\n1:18 model car", ["1:24 model car", "1:18 model car"]),
        ("txt csv", "0,1,000 yen note\n1,coin", ["1,000 yen note", "coin"]),
        ("txt csv", "/m/011k07,Tortoise\n/m/011q46kg,Container", ["Tortoise", "Container"]),
        ("txt csv", "/m/011k07,Tortoise", ["Tortoise"]),
        ("txt", "n01440764 tench\nn01443537 goldfish", ["tench", "goldfish"]),
        ("json", '{"/m/011k07": "Tortoise"}', ["Tortoise"]),
    ],
)
def test_ids_are_dropped_and_numbers_in_prompts_are_kept(tmp_path, suffixes, text, expected):
    for suffix in suffixes.split():
        (path := tmp_path / f"prompts.{suffix}").write_text(text)
        vocabulary = read_prompts(path)
        assert vocabulary.names == vocabulary.prompts == expected


def test_a_mappings_ids_are_not_names(model_file):
    detector = Detector(model_file, engine="torch")
    detector.set_prompts({0: "cat", 1: "dog"})
    assert detector.names == ["cat", "dog"]
    with pytest.raises(UserError, match="mix names and ids"):
        detector.set_prompts({0: "cat", "hound": "dog"})


def test_a_split_without_boxes_gives_results_and_no_score(tmp_path, model_file, cli, refused):
    write_split(tmp_path / "set/test", labelled=False)
    (tmp_path / "set/data.yaml").write_text("test: test/images\nnames: [cat]")
    command = ["evaluate", model_file, tmp_path / "set", "--engine", "torch"]
    assert "no boxes" in refused(*command)
    status, _, errors = cli(*command, "--results", tmp_path / "results.json")
    assert status == 0
    assert "results.segm.json" in errors
    assert json.loads((tmp_path / "results.json").read_text())
    assert "no boxes" in refused("score", tmp_path / "results.json", tmp_path / "set")


def test_a_yaml_of_names_does_not_hide_cocos_labels(tmp_path):
    content = datasets.detection(tmp_path / "images", ["cat", "dog"], count=2)
    datasets.write_json(tmp_path / "labels.json", content)
    (tmp_path / "data.yaml").write_text("names: [cat, dog]")
    assert open_dataset(tmp_path).table.regions.num_rows == len(content["annotations"]) > 0


@pytest.mark.parametrize(("present", "missing"), [("train", "val"), ("val", "train")])
def test_finetune_refuses_a_missing_split(tmp_path, present, missing):
    write_split(tmp_path / present)
    (tmp_path / "data.yaml").write_text("train: train/images\nval: val/images\nnames: [cat]")
    with pytest.raises(UserError, match=f"`{missing}` names"):
        choose_splits(tmp_path, None)


def test_inspect_takes_neither_captions_nor_metrics_for_labels(tmp_path):
    write_split(tmp_path / "train")
    (tmp_path / "data.yaml").write_text("names: [cat]")
    captions = {"images": [{"id": 1}] * 10_000, "annotations": [{"image_id": 1, "caption": "a box"}]}
    datasets.write_json(tmp_path / "train_captions.json", captions)
    datasets.write_json(tmp_path / "stats.json", {"bbox": [0.5] * 12, "coco/bbox_mAP": 0.5})
    assert inspect(tmp_path).problems == []
    datasets.write_json(tmp_path / "more.json", [{"caption": "a cat", "bbox": [1, 2, 3, 4]}])
    assert "more.json" in inspect(tmp_path).problems[0]


@pytest.mark.parametrize("damage", ["hole", "cut"])
def test_stream_names_a_damaged_video_after_the_frames_that_decode(tmp_path, stored, damage):
    path = write_video(tmp_path / "a.mkv", range(0, 3000, 100), "mpeg4", noise=30)
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + (bytes(2000) + content[middle + 2000 :] if damage == "hole" else b""))
    found = []
    with pytest.raises(UserError, match=r"a\.mkv is damaged"):
        for each in Detector(stored / "export.onnx").stream(path):
            found.append(each)
    assert len(found) > (18 if damage == "hole" else 5)


def test_an_export_refuses_more_prompts_than_fit_in_memory(tmp_path, model_file):
    export(open_torch_backend(model_file, "cpu"), tmp_path / "a.onnx", size=64, standalone=False)
    with pytest.raises(UserError, match=r"at most 10,000.*Bake them in"):
        Detector(tmp_path / "a.onnx", [f"thing {number}" for number in range(10_001)])
