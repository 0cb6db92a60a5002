import json
import random
import shutil

import pytest

from openvocab import Detector
from openvocab.data.dataset import open_dataset
from openvocab.evaluation.evaluator import Evaluator
from openvocab.models.torch_backend import TorchBackend
from tests import datasets
from tests.builders import lively, yolo_config
from tests.oracles import NAMES, coco_evaluation


@pytest.fixture
def content(tmp_path, model_file):
    """Annotated with every second of the model's own best detections, so that its AP is far from 0 and 1."""
    content = datasets.detection(tmp_path / "images", ["cat", "dog", "red bus"])
    detector = Detector(model_file, square=True, engine="torch", precision="fp32", score_thr=0.01, max_detections=12)
    content["annotations"] = []
    for image in content["images"]:
        found = detector(tmp_path / "images" / image["file_name"])[::2]
        boxes = zip(map(tuple, found.xyxy.round().tolist()), found.class_id.tolist(), strict=True)
        for (x1, y1, x2, y2), label in dict.fromkeys(boxes):  # YOLO's repeated lines count once
            content["annotations"].append(
                {"id": len(content["annotations"]) + 1, "image_id": image["id"], "category_id": 3 * label + 2}
                | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            )
    return content


def test_every_format_and_order_gives_the_metrics_of_pycocotools(tmp_path, content, model_file, cli):
    def metrics(data, *options):
        status, output, errors = cli("evaluate", model_file, data, *options)
        assert status == 0, errors
        return json.loads(output)

    path = datasets.write_json(tmp_path / "a.json", content)
    expected = metrics(path, "--results", tmp_path / "results.json")
    official = coco_evaluation(path, json.loads((tmp_path / "results.json").read_text())).stats
    assert expected == pytest.approx(dict(zip(NAMES, official, strict=False)), abs=1e-6)
    assert 0.1 < expected["AP"] < 0.9

    random.Random(1).shuffle(content["categories"])
    assert metrics(datasets.write_json(tmp_path / "b.json", content)) == expected
    for write in (datasets.as_voc, datasets.as_yolo):
        assert metrics(write(content, tmp_path / "images", tmp_path / write.__name__)) == pytest.approx(expected)


@pytest.mark.parametrize("resize", ["letterbox", "stretch"])
def test_a_finetuned_model_is_padded_as_in_predict_only_on_its_own_classes(tmp_path, resize):
    backend = TorchBackend(lively(yolo_config(input_size=96, square="unless_learned", learned=["cat"], resize=resize)))
    shapes, run = [], backend.run
    backend.run = lambda pixels, *rest: shapes.append(pixels.shape[1:3]) or run(pixels, *rest)
    for names, protocol in [(["cat", "dog"], None), (["cat", "dog"], "coco"), (["dog"], None)]:
        path = datasets.write_json(tmp_path / "a.json", datasets.detection(tmp_path / "images", names, count=1))
        Evaluator(open_dataset(path), protocol).detect_all(backend)
    assert shapes == [(64, 96) if resize == "letterbox" else (96, 96), (96, 96), (96, 96)]


def test_an_unreadable_image_is_an_error(tmp_path, shapes, model_file, refused):
    shutil.copytree(shapes, tmp_path / "shapes")
    (tmp_path / "shapes/val/00003.png").write_bytes(b"junk")
    assert "00003.png is damaged" in refused("evaluate", model_file, tmp_path / "shapes")


def test_masks_have_a_results_file_of_their_own_without_boxes(tmp_path, shapes, model_file, cli):
    status, output, errors = cli("evaluate", model_file, shapes, "--size", 128, "--results", tmp_path / "r.json")
    assert status == 0, errors
    boxes, masks = (json.loads((tmp_path / name).read_text()) for name in ("r.json", "r.segm.json"))
    assert {tuple(record) for record in boxes} == {("image_id", "category_id", "score", "bbox")}
    assert {tuple(record) for record in masks} == {("image_id", "category_id", "score", "segmentation")}
    rescored = json.loads(cli("score", tmp_path / "r.segm.json", shapes, "--iou-type", "segm")[1])
    assert rescored.items() <= json.loads(output).items()
    assert "r.segm.json" in cli("score", tmp_path / "r.json", shapes, "--iou-type", "segm")[2]
