"""The report and the stored thresholds. The report is read as a phone's browser shows it."""

import base64
import json
import re
from collections import Counter
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from torchvision.ops import box_convert, box_iou

from openvocab import Detector
from openvocab.apis.finetuning.report import Comparison, Run, write_report
from openvocab.apis.finetuning.thresholds import Predictions, store_thresholds
from openvocab.data.dataset import open_dataset
from openvocab.data.model_boxes import with_pseudo
from openvocab.data.results import Results
from openvocab.evaluation.metrics import Scores, score
from openvocab.evaluation.mistakes import match, threshold_curve
from openvocab.evaluation.protocols import PROTOCOLS
from openvocab.models.loading import load_model
from tests import datasets
from tests.browser import open_page

PHONE = {"width": 360, "height": 740}
MARKUP, CJK = "<img src=x onerror=alert(1)>" + "long" * 12, "黑色的马"


@pytest.fixture(scope="module")
def page():
    with open_page(viewport=PHONE, is_mobile=True) as page:
        yield page


def show(page, folder, predictions, **changes):
    """Write the report of a run of 3 epochs, open it, and check that it stands alone and fits the screen."""
    (log := folder / "1/vis_data/scalars.json").parent.mkdir(parents=True, exist_ok=True)
    records = [{"step": 7 * epoch, "epoch": epoch, "loss_cls": 9 / epoch} for epoch in (1, 2, 3)]
    records += [{"step": epoch, "AP": epoch / 9, "AP50": epoch / 8} for epoch in (1, 2, 3)]
    log.write_text("\n".join(map(json.dumps, records)))
    table = predictions.dataset.table
    after = score(table, predictions.results, PROTOCOLS["coco"], ("bbox",))
    scores = Comparison("", Scores({"AP": 0, "AP50": 0}, []), after)
    run = Run(folder, "start", "data", "full", "", table, True, False, 3, 3, False, scores, None)
    write_report(folder / "report.html", run._replace(**changes), predictions)
    page.goto((folder / "report.html").as_uri())
    assert page.evaluate("[...document.images].every(each => each.src.startsWith('data:') && each.naturalWidth)")
    assert page.locator("script, link").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert page.locator("#classes table").first.bounding_box()["width"] < PHONE["width"]


def cells(page, table):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    return page.locator(f"{table} tbody tr").evaluate_all(script)


def scripted(folder, names, objects, detections, has_learned=True):
    """Predictions on one image, from the (class, xywh box) of each object and of each detection."""
    content = datasets.detection(folder / "images", names, count=1)
    content["annotations"] = [
        {"id": at + 1, "image_id": 10, "category_id": 3 * label + 2, "bbox": box}
        for at, (label, box) in enumerate(objects)
    ]
    dataset = open_dataset(datasets.write_json(folder / "a.json", content))
    labels, boxes = np.array([each[0] for each in detections], int), np.array([each[1] for each in detections], float)
    results = Results(labels * 0, labels, np.linspace(0.9, 0.6, len(labels)), boxes.reshape(-1, 4))
    curve = threshold_curve(dataset.table, results.scores, match(dataset.table, results))
    return Predictions(dataset, results, 0.5 if has_learned else 0.25, curve, has_learned, False, 64)


@pytest.mark.parametrize("exported", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_counts_are_those_of_predict(tmp_path, model_file, page, cli, exported):
    content = datasets.detection(tmp_path / "images", ["cat", "dog"], count=3)
    files = sorted((tmp_path / "images").iterdir())
    # The labels are some of the model's own best detections, so that it has learned and still makes mistakes.
    best = Detector(model_file, engine="torch", precision="fp32", score_thr={"*": 0.001, "red bus": 1})(files)
    truth = [found[[0, 1, 2, 4, 5, 40]] for found in best]
    content["annotations"] = [
        {"id": 9 * row + at + 1, "image_id": 10 + row, "category_id": 3 * int(label) + 2, "bbox": box.tolist()}
        for row, found in enumerate(truth)
        for at, (label, box) in enumerate(
            zip(found.class_id, box_convert(torch.tensor(found.xyxy), "xyxy", "xywh"), strict=True)
        )
    ]
    dataset = open_dataset(datasets.write_json(tmp_path / "a.json", content))
    model, earlier = tmp_path / "tuned.safetensors", {"red bus": 0.7, "cat": 0.99}

    load_model(model_file).write(model)
    assert not store_thresholds(model, dataset.table, dataset, None, 0.05, earlier, "cpu").has_learned
    assert load_model(model).class_thresholds == {"red bus": 0.7}

    load_model(model_file).write(model)
    show(page, tmp_path, store_thresholds(model, dataset.table, dataset, None, 0.5, earlier, "cpu"))
    threshold = float(page.inner_text("#threshold"))
    assert load_model(model).class_thresholds == {"red bus": 0.7, "cat": threshold, "dog": threshold}
    assert all(text in page.inner_text("#predict") for text in ("a little optimistic", "--precision fp32"))

    options = ["--precision", "fp32", "--engine", "torch"]
    if exported:
        assert cli("export", model, "--out", tmp_path / "a.onnx", "--prompts", "cat", "dog", "red bus")[0] == 0
        model, options = tmp_path / "a.onnx", []
    assert cli("predict", model, *files, *options, "--out", tmp_path / "a.jsonl")[0] == 0
    right, detected = Counter(), Counter()
    for line, objects in zip((tmp_path / "a.jsonl").read_text().splitlines(), truth, strict=True):
        is_free = np.ones(len(objects), bool)
        for each in json.loads(line)["detections"]:
            ious = box_iou(torch.tensor([each["box"]]), torch.tensor(objects.xyxy))[0].numpy()
            ious *= is_free & (objects["class_name"] == each["prompt"])
            is_free[ious.argmax()] &= ious.max() < 0.5
            right[each["prompt"]] += ious.max() >= 0.5
            detected[each["prompt"]] += 1
    del detected["red bus"]
    assert 0 < right.total() < detected.total()
    shown = {row[0]: (int(row[3]), int(row[5])) for row in cells(page, "#classes")}
    assert {name: each for name, each in shown.items() if any(each)} == {
        name: (right[name], detected[name] - right[name]) for name in detected
    }
    precision, recall, _ = (float(row[1]) for row in cells(page, "#predict"))
    assert (precision, recall) == pytest.approx((right.total() / detected.total(), right.total() / 18), abs=6e-4)


def test_mistakes_classes_metrics_and_charts(tmp_path, page):
    first, second, third = [0, 0, 10, 10], [20, 0, 10, 10], [40, 0, 10, 10]
    objects = [(0, first), (1, second), (2, third)]
    detections = [(0, first), (1, second), (0, first), (0, second), (2, [40, 0, 10, 4]), (3, [0, 30, 9, 9])]
    show(page, tmp_path, scripted(tmp_path, [MARKUP, CJK, "ox", "yak"], objects, detections))
    assert page.inner_text("h2 >> nth=0") == "The model has learned, but not every class."
    assert "In 1 of the 3 classes, it finds no object: ox." in page.inner_text("#verdict")
    assert page.locator("#verdict h2").bounding_box()["y"] < 150

    examples = {
        "wrong_class": (CJK, f"{CJK} 0.84, {MARKUP} 0.72"),
        "duplicate": (MARKUP, f"{MARKUP} 0.90, {MARKUP} 0.78"),
        "loose_box": ("ox", "ox 0.66"),
        "background": ("nothing", "yak 0.60"),
        "undetected": ("ox", "ox 0.66"),
    }
    assert [row[1] for row in cells(page, "#mistakes")] == ["1"] * 5
    for kind, (truth, detected) in examples.items():
        assert page.locator(f"#{kind} figure div").all_inner_texts() == [f"Truth: {truth}", f"Detected: {detected}"]
        left, right = (image.bounding_box() for image in page.locator(f"#{kind} img").all())
        assert left["y"] == right["y"]
        assert left["x"] + left["width"] <= right["x"]
    assert "--agnostic-nms" in page.inner_text("#wrong_class")
    assert page.inner_text("#mistakes").count("missing") == 1  # only the background may be a missing label
    assert cells(page, "#confusion") == [
        [MARKUP, "1", "", "", "", ""],
        [CJK, "1", "1", "", "", ""],
        ["ox", "", "", "", "", "1"],
        ["yak", "", "", "", "", ""],
        ["No object", "1", "", "1", "1", ""],
    ]

    assert [row[:6] for row in cells(page, "#classes")] == [
        ["ox", "1", "1", "0", "1", "1"],
        [MARKUP, "1", "1", "1", "0", "2"],
        [CJK, "1", "1", "1", "0", "0"],
    ]
    assert page.locator("#unvalidated .name").all_inner_texts() == ["yak"]
    meanings = page.locator(".metrics tbody th").evaluate_all(
        "all => all.map(th => th.querySelector('small').innerText)"
    )
    assert len(meanings) == 12
    assert all(len(meaning) > 20 for meaning in meanings)

    charts = page.locator("#charts img").evaluate_all("all => all.map(each => [each.alt, each.src.split(',')[1]])")
    texts = {title: re.findall(r">([^<]+)</text>", base64.b64decode(svg).decode()) for title, svg in charts}
    assert all(title in drawn for title, drawn in texts.items())
    epochs = [drawn[: drawn.index("Epoch")] for drawn in texts.values() if "Epoch" in drawn]
    assert epochs == [["0", "1", "2", "3"], ["1", "2", "3"]]


def test_a_close_up_has_each_box_on_its_own_side_and_in_its_place(tmp_path, page):
    predictions = scripted(tmp_path, ["a"], [(0, [10, 10, 30, 30])], [(0, [10, 28, 30, 12])])
    cv2.imwrite(str(predictions.dataset.path(0)), np.full((*datasets.SIZE[::-1], 3), 128, np.uint8))
    show(page, tmp_path, predictions)
    for image, top in zip(page.locator("#loose_box img").all(), (10, 28), strict=True):
        jpeg = np.frombuffer(base64.b64decode(image.get_attribute("src").split(",")[1]), np.uint8)
        column = cv2.imdecode(jpeg, cv2.IMREAD_COLOR)[:, 145].astype(int)  # right of the label
        coloured = np.flatnonzero(np.ptp(column, axis=1) > 25) * 48 / len(column) + 1  # it shows rows 1 to 49
        assert (coloured.min(), coloured.max()) == pytest.approx((top, 40), abs=1.5)


def test_a_model_that_has_not_learned_gets_advice_and_no_threshold(tmp_path, page):
    predictions = scripted(tmp_path, ["cat"], [(0, [0, 0, 10, 10])], [], has_learned=False)
    dataset = replace(predictions.dataset, table=with_pseudo(predictions.dataset.table, True))
    show(page, tmp_path, predictions._replace(dataset=dataset), mode="prompts")
    assert page.inner_text("h2 >> nth=0") == "The model has not learned."
    assert all(
        text in page.inner_text("#advice") for text in ("longer than 3 epochs", "--mode full", "openvocab inspect")
    )
    assert "model-labelled" in page.inner_text("#verdict")
    assert (page.locator("#threshold").count(), "--score-thr" in page.inner_text("body")) == (0, False)


@pytest.mark.parametrize(("ap", "verdict"), [(0.5, "has learned."), (1, "works, but no better than before.")])
def test_the_verdict_on_a_model_that_finds_everything(tmp_path, page, ap, verdict):
    objects = [(0, [0, 0, 10, 10])]
    before, after = (Scores({"AP": each, "AP50": 1}, []) for each in (ap, 0.9))
    predictions = scripted(tmp_path, ["cat"], objects, objects)
    show(page, tmp_path, predictions, validation=Comparison("", before, after), is_held_out=False)
    assert page.inner_text("#verdict h2") == f"The model {verdict}"
    assert page.locator("#advice").count() == (ap == 1)
    assert "from the training images" in page.inner_text("#verdict")


def test_a_model_that_is_mostly_wrong_gets_advice(tmp_path, page):
    objects = [(0, [20 * at, 0, 10, 10]) for at in range(4)]
    show(page, tmp_path, scripted(tmp_path, ["cat"], objects, objects[:1]))
    assert page.inner_text("#verdict h2") == "The model has learned, but makes many mistakes."
    assert (page.locator("#advice").count(), page.get_attribute("#verdict", "class")) == (1, "mixed")


def test_a_thousand_classes_leave_the_page_short(tmp_path, page):
    objects = [(label, [label % 30 * 2, label // 30, 1, 1]) for label in range(900)]
    show(page, tmp_path, scripted(tmp_path, [f"class {at}" for at in range(1000)], objects, objects[:870]))
    assert [row[0] for row in cells(page, "#classes")][:31] == [f"class {at}" for at in (*range(870, 900), 0)]
    assert (len(cells(page, "#classes")), page.locator("#unvalidated .name").count()) == (900, 100)
    assert len(cells(page, "#confusion")) == 22
    assert page.locator("#confusion td").last.bounding_box()["x"] < PHONE["width"]  # "Not detected" stays in view
    assert page.evaluate("document.body.scrollHeight") < 10 * PHONE["height"]
    assert (tmp_path / "report.html").stat().st_size < 1e6
