import codecs
import json
import random
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from openvocab.data.dataset import open_dataset
from openvocab.data.readers import coco
from openvocab.errors import UserError
from openvocab.files import cache_path
from tests import datasets
from tests.shared import shared

NAMES = ["crème brûlée", "dog", "no"]


@pytest.fixture
def content(tmp_path):
    return datasets.detection(tmp_path / "coco/images", NAMES)


def regions(data, **options):
    """What a dataset means, whatever its ids and order."""
    dataset = open_dataset(data, **options)
    table = dataset.table
    assert all(dataset.read_image(row).shape[1::-1] == dataset.size(row) for row in range(len(table)))
    stems = [dataset.path(row).stem for row in table.regions["image"].to_pylist()]
    return sorted(zip(stems, np.take(table.names, table.labels), map(tuple, table.boxes.round(6)), strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_three_formats_give_the_same_table(tmp_path, seed):
    content = datasets.detection(tmp_path / "coco/images", NAMES, count=2 + seed, seed=seed)
    names = {category["id"]: category["name"] for category in content["categories"]}
    expected = sorted(
        (str(each["image_id"] - 10), names[each["category_id"]], tuple(each["bbox"])) for each in content["annotations"]
    )
    for records in content.values():
        random.Random(seed).shuffle(records)
    assert regions(datasets.write_json(tmp_path / "coco/a.json", content)) == expected
    assert regions(datasets.as_voc(content, tmp_path / "coco/images", tmp_path / "voc")) == expected
    assert regions(datasets.as_yolo(content, tmp_path / "coco/images", tmp_path / "yolo")) == expected


def test_files_as_windows_and_macos_save_them(tmp_path, content):
    clean = regions(datasets.write_json(tmp_path / "coco/a.json", content))
    folder = tmp_path / "mes données"
    voc, yolo = (
        write(content, tmp_path / "coco/images", folder / write.__name__)
        for write in (datasets.as_voc, datasets.as_yolo)
    )
    (yolo / "data.yaml").write_text(
        "val: C:\\Users\\me\\set\\valid\\images\nnames:\n  0: crème brûlée\n  1: dog\n  2: no\n"
    )
    for image in content["images"]:
        image |= {"file_name": "D:\\work\\images\\" + image["file_name"], "width": "96", "id": str(image["id"])}
    for annotation in content["annotations"]:
        annotation |= {
            "bbox": [str(side) for side in annotation["bbox"]],
            "category_id": str(annotation["category_id"]),
        }
    content["categories"][0]["name"] = unicodedata.normalize("NFD", NAMES[0])
    content["categories"].append({"id": 0, "name": "__background__"})
    messy = datasets.write_json(tmp_path / "coco/b.json", content)
    for path in [messy, *folder.rglob("*.txt"), *folder.rglob("*.xml"), yolo / "data.yaml"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    for path in list(tmp_path.rglob("*.jpg")):
        path.rename(path.with_suffix(".JPG"))
    assert regions(messy) == regions(voc) == regions(yolo) == clean
    assert open_dataset(messy).table.names == NAMES


@pytest.mark.parametrize(
    ("line", "cause"), [("0 40 30 20 20", "pixels"), ("7 .5 .5 .1 .1", "class id 7"), ("0 .5 .5", "2 numbers")]
)
def test_a_doubtful_yolo_line_is_named(tmp_path, content, line, cause):
    folder = datasets.as_yolo(content, tmp_path / "coco/images", tmp_path / "yolo")
    (folder / "valid/labels/1.txt").write_text(f"\n{line}\n")
    with pytest.raises(UserError, match=rf"1\.txt, line 2: .*{cause}"):
        open_dataset(folder)


def test_yolo_polygons_and_empty_files(tmp_path, content):
    folder = datasets.as_yolo(content, tmp_path / "coco/images", tmp_path / "yolo")
    (folder / "valid/labels/0.txt").write_text("1 0.25 0.25 0.75 0.25 0.5 1\n")
    (folder / "valid/labels/1.txt").write_text("")
    table = open_dataset(folder).table
    assert table.images["count"].to_pylist() == [1, 0, 3, 3]
    assert table.boxes[0].tolist() == [24, 16, 48, 48]
    assert json.loads(table.regions["mask"][0].as_py()) == [[24, 16, 72, 16, 48, 64]]


def test_faulty_json_is_reported_with_file_and_record(tmp_path, content, cli, refused):
    path = datasets.write_json(tmp_path / "coco/a.json", content)
    path.write_text(path.read_text()[:-40])
    assert "a.json is not whole, valid JSON" in refused("inspect", path)
    path.write_text('{"images": [], "info": ' + "[" * 1_000_000)
    assert "a.json" in refused("inspect", path)

    content["annotations"][5]["category_id"] = 99
    with pytest.raises(UserError, match=r"a\.json: annotations\[5\]: the category id 99"):
        open_dataset(datasets.write_json(path, content))
    cv2.imwrite(str(tmp_path / "coco/images/2.jpg"), np.zeros((10, 20, 3), np.uint8))
    assert cli("inspect", path, "--out", tmp_path / "out.json", "--save-dir", tmp_path / "samples")[0] == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["splits"] == {"a": {"images": 4, "boxes": 12, "classes": dict(zip(NAMES, [4, 4, 3], strict=True))}}
    assert len(report["problems"]) == 2
    assert "2.jpg is 20x10, but its annotations say 96x64" in report["problems"][1]
    assert len(list(tmp_path.glob("samples/*.jpg"))) == 8


def test_grounding_phrases_are_their_spans(tmp_path):
    content = datasets.grounding(tmp_path / "images")
    table = open_dataset(datasets.write_json(tmp_path / "a.json", content)).table
    assert [table.names[label] for label in table.labels[3:6]] == ["red hat", "dog1", "grass"]
    content["annotations"][4]["tokens_positive"] = [[20, 99]]
    with pytest.raises(UserError, match=r"annotations\[4\]: the spans .* outside the caption"):
        open_dataset(datasets.write_json(tmp_path / "a.json", content))


def test_a_box_without_spans_is_skipped_and_counted(tmp_path, caplog):
    content = datasets.grounding(tmp_path / "images")
    content["annotations"][0]["tokens_positive"] = content["annotations"][4]["tokens_positive"] = []
    table = open_dataset(datasets.write_json(tmp_path / "a.json", content)).table
    assert [table.names[label] for label in table.labels[:4]] == ["dog0", "grass", "red hat", "grass"]
    assert len(table.labels) == 10
    assert "skipped: 2. The first is at annotations[0]" in caplog.text


def test_cc3m_lite_s_phrases_are_its_tokens_and_are_model_labelled(tmp_path):
    table = open_dataset(datasets.write_json(tmp_path / "a.json", datasets.cc3m_lite(tmp_path / "images"))).table
    assert table.kind == "grounding"
    assert [table.names[label] for label in table.labels] == ["a red hat", "dog", "grass"] * 4
    assert all(table.regions["pseudo"].to_pylist())


def test_only_the_names_of_objects365_are_split_at_a_slash(tmp_path):
    from mmdet.datasets import Objects365V1Dataset

    theirs = [name.strip() for name in Objects365V1Dataset.METAINFO["classes"]]
    own = ["N/A", "1/2 inch", "on/off switch"]
    content = datasets.detection(tmp_path / "images", theirs + own)
    table = open_dataset(datasets.write_json(tmp_path / "a.json", content)).table
    assert table.names == theirs + own
    assert table.classes["prompts"].to_pylist() == [name.split("/") for name in theirs] + [[name] for name in own]


def test_base_classes_leave_no_trace_of_the_novel_ones(tmp_path):
    path = datasets.write_json(tmp_path / "lvis.json", datasets.federated(tmp_path / "train2017"))
    whole, base = open_dataset(path).table, open_dataset(path, classes="base").table
    assert base.names == ["bat_(animal)", "cat", "zebra", "sofa"]
    assert base.classes["prompts"][0].as_py() == ["bat", "bat animal", "other bat", "other bat animal"]
    assert regions(path, classes="base") == [each for each in regions(path) if each[1] != "yak"]
    for before, after in zip(whole.images["absent"].to_pylist(), base.images["absent"].to_pylist(), strict=True):
        assert [base.names[at] for at in after] == [whole.names[at] for at in before if whole.names[at] != "yak"]


def test_one_process_builds_the_cache_and_a_change_or_damage_rebuilds_it(tmp_path, content, monkeypatch):
    monkeypatch.setenv("OPENVOCAB_CACHE", str(tmp_path / "cache"))
    reads, read = [], coco.read
    monkeypatch.setattr(coco, "read", lambda path: reads.append(path) or read(path))
    path = datasets.write_json(tmp_path / "coco/a.json", content)
    with ThreadPoolExecutor(4) as pool:
        assert [len(dataset) for dataset in pool.map(open_dataset, [path] * 4)] == [4] * 4
    assert len(reads) == 1
    del content["annotations"][0]
    assert open_dataset(datasets.write_json(path, content)).table.regions.num_rows == 11
    (cached,) = cache_path("tables").glob("*.arrow")
    cached.write_bytes(cached.read_bytes()[:-100])
    assert open_dataset(path).table.regions.num_rows == 11
    monkeypatch.setenv("OPENVOCAB_CACHE", str(path / "no folder can be here"))
    assert open_dataset(path).table.regions.num_rows == 11


def test_real_exports_are_read_as_they_lie(tmp_path, cli):
    bccd, chess, aquarium = (shared(f"data/{name}") for name in ("bccd_voc", "chess_coco", "aquarium_yolo"))
    expected = {
        bccd: sum(path.read_text().count("<object>") for path in bccd.rglob("*.xml")),
        chess: sum(len(json.loads(path.read_text())["annotations"]) for path in chess.rglob("*.json")),
        aquarium: sum(len(path.read_text().split()) // 5 for path in aquarium.glob("**/labels/**/*.txt")),
    }
    for (folder, boxes), images, classes in zip(expected.items(), (364, 87, 190), (3, 13, 7), strict=True):
        assert cli("inspect", folder, "--out", tmp_path / "out.json")[0] == 0
        splits = json.loads((tmp_path / "out.json").read_text())["splits"].values()
        assert sum(split["boxes"] for split in splits) == sum(sum(each["classes"].values()) for each in splits) == boxes
        assert sum(split["images"] for split in splits) == images
        assert {len(split["classes"]) for split in splits} == {classes}
