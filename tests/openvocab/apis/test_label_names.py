"""`label` with class names. pycocotools and PyYAML read what it writes, and `Detector` says what that should be."""

import json
import logging
import shutil

import cv2
import numpy as np
import pytest
import torch
import torchvision
import yaml
from PIL import ExifTags, Image
from pycocotools.coco import COCO

from openvocab import Detector
from openvocab.apis.finetuning.job import finetune
from openvocab.apis.labelling import detections, names, ranks
from openvocab.apis.labelling.names import label_by_names
from openvocab.apis.opening import open_torch_backend
from openvocab.cli import build_parser
from openvocab.data.dataset import open_dataset
from openvocab.data.writers.image_files import distinct_names
from openvocab.errors import UserError
from openvocab.media.detections import ImageDetections
from openvocab.media.images import read_image, register_heif, write_image
from tests.builders import random_image

PROMPTS = ["cat", "dog", "red bus"]
ANNOTATIONS = "annotations/instances_default.json"


class ScriptedTeacher:
    """Stands in for a `Predictor`'s network. An image that is not blank has two objects, and one has two classes."""

    def __init__(self):
        self.images = 0

    def __call__(self, inputs, score_thr):
        boxes = np.float32([[8, 6, 40, 30], [8, 6, 40, 31], [44, 20, 60, 44], [2, 35, 12, 45]])
        scores, labels = np.float32([0.8, 0.4, 0.3, 0.03]), np.array([0, 1, 2, 2])
        for each in inputs:
            self.images += 1
            kept = (scores > score_thr) & each.pixels[64, 64].any()
            yield ImageDetections(boxes[kept], scores[kept], labels[kept])


@pytest.fixture(scope="module")
def backend(model_file):
    return open_torch_backend(model_file, "cpu")


@pytest.fixture
def label(tmp_path, model_file, backend, monkeypatch):
    """Labels tmp_path/photos into tmp_path/out, without converting the model."""
    monkeypatch.setattr(detections, "open_backend", lambda *_: backend)
    defaults = {"out": tmp_path / "out", "prompts": PROMPTS, "teacher": str(model_file)}
    return lambda **options: label_by_names(tmp_path / "photos", **defaults | options)


@pytest.fixture
def teacher(tmp_path, monkeypatch):
    for name in ("a.jpg", "b.jpg"):
        write_image(tmp_path / "photos" / name, random_image(64, 48))
    write_image(tmp_path / "photos/blank.png", np.zeros((48, 64, 3), np.uint8))
    monkeypatch.setattr(detections.Predictor, "detect", scripted := ScriptedTeacher())
    monkeypatch.setattr(names, "contact_sheet", lambda _: random_image(8, 8))
    return scripted


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_pycocotools_reads_the_teachers_boxes_and_masks_with_one_class_each(label, tmp_path, model_file):
    write_image(tmp_path / "photos/a.png", image := random_image(240, 160))
    found = Detector(model_file, PROMPTS, score_thr=0.5, engine="torch", precision="fp32")(image)
    kept = torchvision.ops.nms(torch.tensor(found.xyxy), torch.tensor(found.confidence), 0.7).tolist()
    kept = [at for at in kept if (found.xyxy[at, 2:] - found.xyxy[at, :2]).min() >= 1]
    assert 1 < len(kept) < len(found)

    label(score_thr=0.5)
    coco = COCO(tmp_path / "out" / ANNOTATIONS)
    assert coco.dataset["info"]["model_labelled"]
    records = coco.loadAnns(coco.getAnnIds())
    assert [coco.cats[each["category_id"]]["name"] for each in records] == list(found["class_name"][kept])
    corners = np.reshape([each["bbox"] for each in records], (-1, 2, 2)).cumsum(1).reshape(-1, 4)
    np.testing.assert_allclose(corners, found.xyxy[kept], atol=0.02)
    masks = [(coco.annToMask(each) > 0, found.mask[at]) for each, at in zip(records, kept, strict=True)]
    assert sum((ours & theirs).sum() for ours, theirs in masks) > 0.95 * sum(theirs.sum() for _, theirs in masks) > 0
    assert all((tmp_path / "out" / name).exists() for name in ("boxes.sheet.jpg", "scores.sheet.jpg"))


def test_thresholds_and_formats_change_without_the_teacher(label, teacher, tmp_path, monkeypatch):
    def labels_of_first_image(**options):
        label(**options)
        table = open_dataset(tmp_path / "out", split="default").table
        assert table.images["count"][2].as_py() == 0
        return [table.names[each] for each in table.labels[table.region_slice(0)]]

    assert labels_of_first_image() == ["cat", "red bus"]
    with monkeypatch.context() as patch:
        patch.setattr(detections, "open_backend", None)
        assert labels_of_first_image(score_thr=0.5) == ["cat"]
        assert labels_of_first_image(score_thr={"*": 0.5, "dog": 0.2}) == ["dog"]  # twice its threshold, against 1.6
        before = contents(tmp_path / "out")
        with pytest.raises(UserError, match=r"The best score is 0\.800"):
            label(score_thr=0.9)
        assert contents(tmp_path / "out") == before
        label(dataset_format="yolo")
        assert {each.name for each in (tmp_path / "out").glob("*/")} == {".journal", "images", "labels"}
        assert (tmp_path / "out/labels/train/blank.txt").read_text() == ""
    assert teacher.images == 3
    assert labels_of_first_image(score_thr=0.01) == ["cat", "red bus", "red bus"]  # below what the journal kept
    assert teacher.images == 6

    (tmp_path / "photos/b.jpg").unlink()
    write_image(tmp_path / "photos/c.jpg", random_image(64, 48))
    write_image(tmp_path / "photos/a.jpg", random_image(80, 48))
    label()
    assert teacher.images == 8
    assert contents(tmp_path / "out/images/default") == contents(tmp_path / "photos")


def test_ranks_share_the_images_and_the_first_writes_them_all(label, teacher, tmp_path, monkeypatch):
    for rank, seen, counted in ((1, 1, None), (0, 3, 3)):
        monkeypatch.setattr(ranks, "get_dist_info", lambda rank=rank: (rank, 2))
        assert label().get("images") == counted
        assert teacher.images == seen


def test_nothing_of_the_users_is_replaced(label, teacher, tmp_path):
    for out, cause in ((tmp_path / "photos", "which is written to"), (tmp_path / "mine", "is not empty")):
        write_image(tmp_path / "mine/a.jpg", random_image(8, 8))
        with pytest.raises(UserError, match=cause):
            label(out=out)
    label(dataset_format="yolo")
    (mine := tmp_path / "out/labels/train/c.txt").write_text("mine")
    shutil.copy(tmp_path / "photos/a.jpg", tmp_path / "photos/c.jpg")
    with pytest.raises(UserError, match="did not write it"):
        label(dataset_format="yolo")
    (corrected := tmp_path / "out/labels/train/a.txt").write_text("1 0.5 0.5 0.1 0.1\n")
    with pytest.raises(UserError, match=r"edited .*a\.txt"):
        label()
    corrected.unlink()
    label()
    assert mine.read_text() == "mine"


def test_the_last_copy_of_a_photo_is_kept(label, teacher, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("openvocab"), "propagate", True)
    photos, removed = tmp_path / "photos", tmp_path / "out/.removed"
    label()
    (photos / "a.jpg").rename(photos / "renamed.jpg")
    label(dataset_format="yolo")
    assert not removed.exists()

    before = contents(photos)
    (photos / "renamed.jpg").unlink()
    write_image(photos / "b.jpg", random_image(80, 48))  # as on a camera's card that is used again
    label()
    assert contents(removed / "images/train") == {name: before[name] for name in ("b.jpg", "renamed.jpg")}
    assert f"Their copies are in {removed}" in caplog.text
    assert len(open_dataset(tmp_path / "out")) == 2


def test_an_earlier_dataset_among_the_photos_is_not_labelled(label, teacher, tmp_path):
    assert [label(out=tmp_path / "photos" / name)["images"] for name in ("first", "second")] == [3, 3]


def test_damaged_files_cost_no_more_than_their_images(label, teacher, tmp_path, monkeypatch):
    (tmp_path / "photos/corrupt.jpg").write_bytes(b"junk")
    counts = label()
    (journal,) = (tmp_path / "out/.journal").rglob("*.jsonl")
    journal.write_bytes(bytes(20) + journal.read_bytes()[20:-9])  # its first and last lines, after a power cut
    assert (label(), teacher.images) == (counts, 5)
    monkeypatch.setattr(detections, "open_backend", None)
    assert label(score_thr=0.5)["images skipped"] == 1


def test_the_status_tells_that_a_photo_was_skipped(label, teacher, tmp_path, model_file, cli):
    command = ["label", tmp_path / "photos", "--out", tmp_path / "out", "--teacher", model_file, "--prompts", *PROMPTS]
    assert cli(*command)[0] == 0
    (tmp_path / "photos/corrupt.jpg").write_bytes(b"junk")
    assert cli(*command)[0] == 1


def test_copies_have_names_that_windows_takes():
    files = ["aux/con.jpg", "end./a?.png", "end./a*.png", "\udcff.jpg"]
    assert distinct_names(files, flat=False) == ["_aux/_con.jpg", "end_/a_.png", "end_/a_-2.png", "_.jpg"]


def test_an_interrupted_writing_is_completed(label, teacher, tmp_path, monkeypatch):
    label()
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(names, "write_image", lambda: None)
        label(dataset_format="yolo")
    label(dataset_format="yolo", score_thr=0.5)
    assert open_dataset(tmp_path / "out").table.regions.num_rows == 2


@pytest.mark.parametrize("dataset_format", ["coco", "yolo"])
def test_awkward_photos_and_names_are_read_back_alike(
    label, teacher, tmp_path, dataset_format, cli, caplog, monkeypatch
):
    photos, upright = tmp_path / "photos", cv2.GaussianBlur(random_image(64, 48), (0, 0), 3)
    for name in ("a.png", "A.bmp", "a-2.jpg", "images/a.jpg", "cam 1/a.jpg", "é:x.tiff"):
        write_image(photos / name, upright)
    write_image(photos / "deep.png", upright.astype(np.uint16) * 257)
    register_heif()
    Image.fromarray(upright[..., ::-1]).save(photos / "phone.HEIC")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright[..., ::-1])).save(photos / "turned.jpg", exif=exif)
    (photos / "corrupt.jpg").write_bytes(b"junk")
    classes, before = {"no": "cat", "007": "dog", 'a: "b" #犬': "red bus"}, contents(photos)

    monkeypatch.setattr(logging.getLogger("openvocab"), "propagate", True)
    counts = label(prompts=classes, dataset_format=dataset_format, out=(out := photos / "dataset"))
    assert (counts["images"], counts["images skipped"], counts["boxes"]) == (12, 1, 22)
    assert "corrupt.jpg is damaged" in caplog.text
    assert {name: content for name, content in contents(photos).items() if "dataset" not in name} == before
    copies = [path for path in (out / "images").rglob("*") if path.is_file()]
    assert len({str(path.with_suffix("")).lower() for path in copies}) == 12
    for path in copies:
        with Image.open(path) as image:
            assert (image.size, image.format in ("JPEG", "PNG"), len(image.getexif())) == ((64, 48), True, 0)
    assert np.abs(read_image(next(out.rglob("turned.jpg"))).astype(int) - upright).mean() < 4

    splits = ["default"] if dataset_format == "coco" else ["train", "val"]
    tables = [open_dataset(out, split=split).table for split in splits]
    assert [len(table) for table in tables] in ([12], [10, 2])
    boxes = np.concatenate([table.boxes for table in tables])
    np.testing.assert_allclose(boxes, [[8, 6, 32, 24], [44, 20, 16, 24]] * 11, atol=1e-3)
    assert all(table.names == list(classes) and table.regions["pseudo"].to_numpy().all() for table in tables)
    if dataset_format == "yolo":
        assert yaml.safe_load((out / "data.yaml").read_bytes())["names"] == dict(enumerate(classes))
    assert cli("inspect", out, "--out", tmp_path / "found.json")[0] == 0
    assert json.loads((tmp_path / "found.json").read_text())["problems"] == []


@pytest.mark.parametrize(
    "kind", [*(pytest.param(each, marks=pytest.mark.slow) for each in ("coco", "yolo")), "captions"]
)
def test_finetune_learns_the_boxes_of_model_labels(label, teacher, tmp_path, model_file, kind, monkeypatch):
    data = tmp_path / "out"
    label(dataset_format="yolo" if kind == "yolo" else "coco")
    if kind == "captions":
        content = json.loads((data / ANNOTATIONS).read_text())
        content["images"] = [image | {"caption": "a dog"} for image in content["images"]]
        content["annotations"] = [each | {"tokens_positive": [[2, 5]]} for each in content["annotations"]]
        (data / ANNOTATIONS).write_text(json.dumps(content))
    assert open_dataset(data).table.regions["pseudo"].to_pylist() == [True] * 4  # so `train` would learn no box
    monkeypatch.undo()  # the real network from here on
    finetune(str(model_file), data, work_dir=tmp_path / "work", epochs=1, size=64, mode="full")
    (log,) = (tmp_path / "work").glob("*/vis_data/scalars.json")
    assert json.loads(log.read_text().splitlines()[0])["loss_bbox"] > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["photos"], "--prompts"),
        (["captions.tsv", "photos", "--prompts", "dog"], "Give one folder"),
        (["--prompts", "dog", "photos"], "Give one folder"),
        (["photos", "--prompts", "dog", "--region-thr", "0.3"], "--region-thr is for"),
        (["captions.tsv", "photos", "--format", "yolo"], "--format is for"),
        (["photos/a.jpg", "--prompts", "dog"], "is not a folder"),
        (["photos", "--prompts", "dog", "--score-thr", "dgo=0.3"], "not a class's name"),
        (["photos", "--prompts", "dog", "dog|hound"], "Two classes are named"),
    ],
)
def test_mistakes_are_refused(label, teacher, tmp_path, monkeypatch, refused, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in refused("label", *arguments, "--out", "out")
    assert not (tmp_path / "out").exists()


def test_an_option_may_stand_between_captions_and_images():
    options = build_parser().parse_args(["label", "a.tsv", "--out", "b.json", "images"])
    assert (options.first.name, options.second.name) == ("a.tsv", "images")
