"""Datasets as labelling tools export them: every file is used, or `inspect` reports it."""

import json
import random

import numpy as np
import pytest
from pycocotools import mask as rle

from openvocab.data.dataset import open_dataset
from openvocab.data.masks import encode_mask, parse_mask
from openvocab.errors import UserError
from tests.openvocab.data import formats
from tests.openvocab.data.formats import put
from tests.shared import shared

SIZE = (128, 96)
BOX = [32, 24, 32, 48]
LINE = "0 0.375 0.5 0.25 0.5"
ONE = [("a.png", SIZE, [("cat", BOX)])]
YOLO = {"images/val/a.png": SIZE, "labels/val/a.txt": LINE, "data.yaml": "val: images/val\nnames: [cat]\n"}
RLE = {"size": [96, 128], "counts": [32 * 96 + 24, *[48, 48] * 31, 48, 64 * 96 + 24]}


@pytest.fixture
def inspected(cli, tmp_path):
    def run(data):
        status, output, errors = cli("inspect", data, "--out", tmp_path / "report.json")
        assert status == 0, errors
        report = json.loads((tmp_path / "report.json").read_text())
        assert ("No problems" in output) == (not report["problems"])
        counts = {name: (split["images"], split["boxes"]) for name, split in report["splits"].items()}
        return counts, "\n".join(report["problems"]), "\n".join(report.get("notes", []))

    return run


def coco(**changes):
    content = formats.coco_content(ONE)
    content["annotations"][0] |= changes
    return content


@pytest.mark.parametrize("write", formats.WRITERS)
def test_random_datasets_are_read_alike_in_every_format_and_strays_are_reported(tmp_path, write, inspected):
    for seed in range(3):
        choices = random.Random(seed)
        dataset = formats.random_dataset(choices)
        files = write(dataset)
        folder = put(tmp_path / str(seed), files | {"README.txt": "Resized to 416 416 1 1", ".cache/a.png": SIZE})
        known = [file for images in dataset.values() for file, *_ in images]
        assert formats.read_back(folder, known) == formats.meaning(dataset)
        assert not inspected(folder)[1]

        name, content = choices.choice([("stray.TXT", LINE), ("stray.Json", [{"bbox": BOX}]), ("stray.csv", "1,2,3,4")])
        put(folder, {f"old/copy/{name}": content})
        assert name in inspected(folder)[1]


@pytest.mark.parametrize(
    ("files", "reported"),
    [
        (YOLO | {"labels/val/gone.txt": LINE}, "gone.txt"),
        (YOLO | {"labels/val/a.TXT": LINE}, "a.TXT"),
        (YOLO | {"images/extra/deep/b.PNG": SIZE}, "b.PNG"),
        (YOLO | {"images/val/b.jp2": SIZE}, "b.jp2"),
        (YOLO | {"labels/val/a.txt": f"{LINE}\n{LINE}"}, "Repeated lines, which were left out: 1"),
        (YOLO | {"labels/val/a.txt": f"{LINE} .3 .4 .4 .6"}, "kpt_shape"),
        (YOLO | {"data.yaml": "val: [images/val, images/night]\nnames: [cat]"}, "images/night"),
        (YOLO | {"x/y/a.XML": formats.voc_xml(*ONE[0])}, "a.XML"),
        (formats.coco({"val": ONE}) | {"images/val/b.png": SIZE}, "b.png"),
        (formats.coco({"val": ONE}) | {"found.json": coco(score=0.4)}, "found.json"),
        (formats.voc({"val": ONE}) | {"found.json": coco(score=0.4)}, "found.json"),
        (formats.voc({"val": ONE}) | {"Annotations/b.xml": formats.voc_xml(*ONE[0])}, "b.xml"),
        ({"a.png": SIZE, "val.json": coco(score=0.4)}, "may be detections"),
        ({"a.png": SIZE, "val.json": coco(iscrowd=1, segmentation=RLE)}, "every box is marked as a crowd"),
    ],
)
def test_what_goes_unused_is_reported(tmp_path, inspected, files, reported):
    counts, problems, _ = inspected(put(tmp_path / "set", files))
    assert counts == {"val": (1, 1)}
    assert reported in problems


def test_a_data_yaml_answers_for_its_dataset_and_not_for_the_project_around_it(tmp_path, inspected):
    put(tmp_path / "project/set", {"images/val/a.png": SIZE, "labels/val/a.txt": LINE, "labels/val/gone.txt": LINE})
    put(tmp_path / "project", {"data.yaml": "path: set\nval: images/val\nnames: [cat]", "runs/plot.png": SIZE})
    (tmp_path / "project/set/loop").symlink_to(tmp_path)
    problems = inspected(tmp_path / "project/data.yaml")[1]
    assert "gone.txt" in problems
    assert "plot.png" not in problems


def test_a_missing_split_is_named_and_no_other_is_scored_in_its_place(tmp_path, inspected):
    folder = put(tmp_path / "set", YOLO | {"data.yaml": "val: images/gone\ntest: images/val\nnames: [cat]"})
    assert "`val` names images/gone" in inspected(folder)[1]
    with pytest.raises(UserError, match="images/gone"):
        open_dataset(folder)
    assert len(open_dataset(folder, split="test")) == 1


@pytest.mark.parametrize(
    "files",
    [
        YOLO | {"data.yaml": "night: images/val\nnames: [cat]\nauthor: me\ntest_size: 0.2\ntest:"},
        YOLO | {"data.yaml": "names: [cat]\nnc: 1"},
        YOLO | {"data.yaml": YOLO["data.yaml"] + "kpt_shape: [2, 3]", "labels/val/a.txt": f"{LINE} .1 .1 2 0 0 0"},
        YOLO | {"labels/val/a.txt": f"{LINE} 17"},
        {"a.png": SIZE, "a.txt": LINE, "classes.txt": "cat"},
        {"a.png": SIZE, "a.json": coco(iscrowd=0.0)},
        {"a.png": SIZE, "a.json": coco(bbox=[24, 32, 48, 32], attributes={"rotation": 270.0})},
        {"a.png": SIZE, "a.json": coco(iscrowd=1, segmentation=RLE, attributes={"occluded": False})},
        {"a b.png": SIZE, "a.json": coco() | {"images": [{"id": 0, "file_name": "/x/?d=a%20b.png", "width": None}]}},
        {
            "a.png": SIZE,
            "a.xml": formats.voc_xml(
                *ONE[0][:2],
                [("cat", [24, 32, 48, 32])],
                "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>",
            ),
        },
    ],
)
def test_habits_of_exporters_give_the_right_box(tmp_path, inspected, files):
    folder = put(tmp_path / "set", files)
    table = open_dataset(folder).table
    assert (table.boxes.tolist(), table.image_size(0)) == ([BOX], SIZE)
    assert table.regions["crowd"].to_pylist() == [False]
    assert inspected(folder)[1:] == ("", "")


def test_file_names_in_mixed_styles(tmp_path, inspected):
    names = ["images/a.png", "b.png", "C:\\set\\images\\c.png", "./d.PNG", "Cafe\u0301/a.png"]
    content = formats.coco_content([(name, SIZE, [("cat", BOX)]) for name in names])
    folder = put(tmp_path / "set", {f"images/{stem}.png": SIZE for stem in "abcd"} | {"result.json": content})
    put(folder, {"images/café/a.png": SIZE})
    assert inspected(folder) == ({"result": (5, 5)}, "", "")


def test_the_official_coco_folder_keeps_its_crowds_and_notes_its_other_files(tmp_path, inspected):
    files, instances = {}, coco()
    instances["annotations"] += coco(iscrowd=1, segmentation=RLE)["annotations"]
    for split in ("train2017", "val2017"):
        files |= {f"{split}/a.png": SIZE, f"annotations/instances_{split}.json": instances}
        files[f"annotations/panoptic_{split}/a.png"] = (8, 8)
        files[f"annotations/person_keypoints_{split}.json"] = coco(keypoints=[1, 1, 2])
        files[f"annotations/captions_{split}.json"] = {"images": [], "annotations": [{"caption": "A cat."}]}
    counts, problems, notes = inspected(put(tmp_path / "coco", files))
    assert (counts, problems) == ({"train2017": (1, 2), "val2017": (1, 2)}, "")
    assert "person_keypoints_train2017.json" in notes
    assert open_dataset(tmp_path / "coco").table.regions["crowd"].to_pylist() == [False, True]


def test_cvat_shapes(tmp_path, inspected):
    shapes = """
        <box label="cat" xtl="10" ytl="20" xbr="50" ybr="30" rotation="90"/>
        <polygon label="cat" points="5,6;25,6;15,36"/>
        <ellipse label="cat" cx="60" cy="50" rx="20" ry="10" rotation="90"/>
        <mask label="cat" rle="1, 3, 2" left="7" top="9" width="3" height="2"/>
        <points label="nose" points="1,2"/><tag label="night"/>"""
    text = f'<annotations><image id="0" name="a.png" width="128" height="96">{shapes}</image></annotations>'
    folder = put(tmp_path / "set", {"annotations.xml": text, "images/a.png": SIZE})
    table = open_dataset(folder).table
    assert table.names == ["cat"]
    assert table.boxes.tolist() == [[25, 5, 10, 40], [5, 6, 20, 30], [50, 30, 20, 40], [7, 9, 3, 2]]
    ellipse, brush = (encode_mask(parse_mask(mask), *SIZE) for mask in table.regions["mask"].to_pylist()[2:])
    assert rle.toBbox(ellipse).tolist() == [50, 30, 20, 40]
    assert np.argwhere(rle.decode(brush)).tolist() == [[9, 8], [9, 9], [10, 7]]
    problems = inspected(folder)[1]
    assert "<points>" in problems
    assert "<tag>" in problems


def test_cvat_tracks(tmp_path, inspected):
    meta = """<meta><task><size>4</size><start_frame>10</start_frame><frame_filter>step=5</frame_filter>
        <original_size><width>128</width><height>96</height></original_size></task></meta>"""
    boxes = "".join(
        f'<box frame="{frame}" outside="{outside}" xtl="{frame}" ytl="1" xbr="40" ybr="9"/>'
        for frame, outside in ((15, 0), (20, 0), (25, 1))
    )
    files = {f"images/frame_{frame:06}.PNG": SIZE for frame in (10, 15, 20, 25)}
    files["annotations.xml"] = f'<annotations>{meta}<track id="0" label="cat">{boxes}</track></annotations>'
    table = open_dataset(put(tmp_path / "set", files)).table
    assert table.images["count"].to_pylist() == [0, 1, 1, 0]
    assert table.boxes.tolist() == [[15, 1, 25, 8], [20, 1, 20, 8]]
    assert not inspected(tmp_path / "set")[1]


@pytest.mark.parametrize(("other_box", "ap50"), [(None, 1), ([80, 40, 40, 40], 1), ([80, 40, 10, 10], 0.5)])
def test_a_difficult_object_is_neither_hit_nor_missed_and_excuses_no_other_box(tmp_path, cli, other_box, ap50):
    difficult = formats.voc_xml("a.png", SIZE, [("cat", [80, 40, 40, 40])], "<difficult>1</difficult>")
    text = formats.voc_xml(*ONE[0]).replace("</annotation>", difficult.partition("</size>")[2])
    found = [(box, score) for box, score in ((BOX, 0.5), (other_box, 0.9)) if box]
    results = [{"image_id": 0, "category_id": 0, "bbox": box, "score": score} for box, score in found]
    put(tmp_path, {"a.png": SIZE, "a.xml": text, "results.json": results})
    assert json.loads(cli("score", tmp_path / "results.json", tmp_path)[1])["AP50"] == pytest.approx(ap50)


def test_the_reported_inputs_give_their_right_results(inspected, cli):
    inputs, square = shared("inputs"), [32, 24, 32, 32]
    expected = {  # the images and boxes of each split, the first box, and a part of the problems
        "yolo_classes_txt": ({"all": (1, 1)}, square, ""),
        "yaml_names_only": ({"all": (1, 1)}, square, ""),
        "cvat_subset_keys": ({"Train": (1, 1), "Validation": (1, 1)}, square, ""),
        "missing_val_path": ({"train": (1, 1), "test": (1, 1)}, square, "images/val,"),
        "pose_as_polygon": ({"val": (1, 1)}, square, "with_visibility"),
        "pose_as_polygon/with_visibility": ({"val": (1, 1)}, square, ""),
        "duplicate_label_lines": ({"val": (1, 1)}, square, "Repeated lines"),
        "cvat_rotated_box": ({"default": (1, 1)}, [56, 16, 16, 64], ""),
        "cvat_masks_iscrowd": ({"default": (1, 1)}, square, ""),
        "label_studio_null_size": ({"result": (2, 1)}, square, ""),
        "detections_as_truth": ({"boxes": (1, 1)}, square, "found.json"),
        "voc_difficult": ({"all": (1, 2)}, square, ""),
    }
    for name, (counts, box, problem) in expected.items():
        found, problems, _ = inspected(inputs / "datasets" / name)
        assert found == counts, name
        assert problem in problems if problem else not problems, name
        table = open_dataset(inputs / "datasets" / name, split=next(iter(counts))).table
        assert table.boxes[0].tolist() == pytest.approx(box, abs=1e-3), name
    voc = inputs / "datasets/voc_difficult"
    assert json.loads(cli("score", voc / "results.json", voc)[1])["AP50"] == pytest.approx(1)

    truth = {
        split: [
            (each["image"], (each["width"], each["height"]), [(b["class"], tuple(b["xywh"])) for b in each["boxes"]])
            for each in images
        ]
        for split, images in json.loads((inputs / "datumaro/truth.json").read_text()).items()
    }
    for folder in (inputs / "datumaro").glob("*/"):
        assert formats.read_back(folder, [each[0] for own in truth.values() for each in own]) == formats.meaning(truth)
        assert not inspected(folder)[1]
