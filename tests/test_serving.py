"""The recipe of docs/serving.md answers as `Detector` does."""

import re
from concurrent.futures import ThreadPoolExecutor

import cv2
from fastapi.testclient import TestClient

from openvocab import Detector
from tests.builders import random_image
from tests.shared import ROOT


def test_the_recipe_serves_detections_and_refuses_bad_requests(stored, tmp_path):
    model, image = stored / "export.onnx", random_image(96, 64)
    names = Detector(model).predictor.vocabulary.prompts[:2]
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(encoding="utf-8"), re.S)
    exec(code.replace('"yolo-world-v2-s", prompts=["red bus", "dog"]', repr(str(model))), server := {})
    cv2.imwrite(str(tmp_path / "a.png"), image)
    content = (tmp_path / "a.png").read_bytes()

    with TestClient(server["app"]) as client, ThreadPoolExecutor(2) as pool:

        def post(content=content, **params):
            return client.post("/detect", content=content, params=params)

        for name, answer in zip(names, pool.map(lambda name: post(prompts=name, score_thr=0), names), strict=True):
            expected = Detector(model, name)(image, 0)
            assert [each["box"] for each in answer.json()] == expected.xyxy.tolist()
            assert {each["prompt"] for each in answer.json()} == {name}
        assert post(score_thr=1).json() == []
        for bad in (
            post(b""),
            post(content[:99]),
            post(bytes(tmp_path / "a.png")),
            post(score_thr=2),
            post(prompts=""),
        ):
            assert bad.status_code == 400
        assert post(bytes(server["MAX_BYTES"] + 1)).status_code == 413
