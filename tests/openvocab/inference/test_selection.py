"""Thresholds and the options of NMS, against torchvision's NMS on the network's own candidates."""

import copy
import json
import pickle
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from openvocab import Detector
from openvocab.apis.opening import open_torch_backend
from openvocab.errors import UserError
from openvocab.export.writing import export
from openvocab.inference.predictor import Predictor
from openvocab.models import device_detection
from openvocab.models.model_file import SavedModel
from openvocab.models.torch_backend import TorchBackend
from openvocab.text.vocabulary import Vocabulary
from tests.builders import lively, random_image, yolo_config
from tests.rehearsal import Rehearsal

NAMES = ["cat", "dog", "red bus"]  # in the order in which they are folded
IMAGE = random_image(64, 64)
CONFIG = yolo_config(input_size=64)
OPTIONS = {"engine": "torch", "precision": "fp32"}


@pytest.fixture(scope="module")
def model():
    return lively(CONFIG)


@pytest.fixture(scope="module")
def tuned_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "model.safetensors"
    SavedModel(CONFIG, model.state_dict(), ["Katze", *NAMES[1:]], NAMES, class_thresholds={"Katze": 0.1}).write(path)
    return path


@pytest.fixture(scope="module")
def detector(tuned_file):
    return Detector(tuned_file, NAMES, **OPTIONS)


@pytest.fixture(scope="module")
def expected(detector):
    """Gives the scores that remain for each class's threshold, in the order of NAMES."""
    found = detector.predictor.backend.run(IMAGE[None], detector.predictor.snapshot.folded, 0.0)

    def scores(thresholds, iou=0.7, agnostic=False):
        own = found.take(found.scores > torch.tensor(thresholds)[found.labels])
        kept = own.scores[batched_nms(own.boxes, own.scores, own.labels * (not agnostic), iou)]
        assert 0 < len(kept) < 300
        return pytest.approx(kept.tolist(), abs=1e-4)

    return scores


def test_nms_options_and_class_thresholds_on_the_host_and_the_device(model, expected, monkeypatch):
    def check(backend):
        for iou, agnostic, dog in [(0.5, True, 0.4), (0.3, False, 0.2), (0.3, False, 0.4)]:
            predictor = Predictor(backend, {"*": 0.3, "dog": dog, "cat": 0.15}, nms_iou=iou, agnostic_nms=agnostic)
            predictor.set_vocabulary(Vocabulary.of(NAMES))
            (found,) = predictor.detect([predictor.prepare(IMAGE)])
            assert found.scores.tolist() == expected([0.15, dog, 0.3], iou, agnostic)

    check(TorchBackend(model))
    with Rehearsal("cuda") as gpu:
        backend = TorchBackend(copy.deepcopy(model).to(gpu.device), cuda_graphs=True)
        check(backend)
        assert gpu.replays == 2
        monkeypatch.setattr(device_detection, "MAX_CANDIDATES", 10)  # too few to reach the lowest threshold
        predictor = Predictor(backend, {"*": 1, "cat": 0.15})
        predictor.set_vocabulary(Vocabulary.of(NAMES))
        assert next(predictor.detect([predictor.prepare(IMAGE)])).scores.tolist() == expected([0.15, 1, 1])


def test_a_call_overrides_the_detector_which_overrides_the_model(detector, expected):
    assert detector(IMAGE).confidence.tolist() == expected([0.1, 0.25, 0.25])
    assert detector(IMAGE, score_thr=0.3).confidence.tolist() == expected([0.3] * 3)
    own = copy.copy(detector)
    own.predictor.score_thr, own.predictor.nms_iou, own.predictor.agnostic_nms = {"dog": 0.4}, 0.5, True
    own = pickle.loads(pickle.dumps(own))
    assert own([IMAGE], {"red bus": 0.15})[0].confidence.tolist() == expected([0.1, 0.4, 0.15], 0.5, True)
    assert own(IMAGE).confidence.tolist() == expected([0.1, 0.4, 0.25], 0.5, True)


def test_a_stored_threshold_follows_its_prompt_into_an_export(tuned_file, detector, expected, tmp_path):
    swapped = copy.copy(detector)
    swapped.set_prompts({"Katze": "dog", "chat": "cat", "bus": "red bus"})
    assert swapped(IMAGE).confidence.tolist() == expected([0.1, 0.25, 0.25])
    export(open_torch_backend(tuned_file), tmp_path / "a.onnx", swapped.predictor.vocabulary, nms=True)
    exported = Detector(tmp_path / "a.onnx")
    assert exported(IMAGE).confidence.tolist() == expected([0.1, 0.25, 0.25])
    assert exported(IMAGE, {"Katze": 0.4}).confidence.tolist() == expected([0.1, 0.4, 0.25])
    with pytest.raises(UserError, match="without --nms"):
        Predictor(exported.predictor.backend, nms_iou=0.9)


def test_the_command_line(tuned_file, expected, tmp_path, cli, refused):
    cv2.imwrite(tmp_path / "a.png", IMAGE)
    command = "predict", tuned_file, tmp_path / "a.png", "--engine", "torch", "--precision", "fp32"
    options = "--score-thr", "0.3, red bus=0.15", "--score-thr", "dog=.4", "--nms-iou", 0.5, "--agnostic-nms"
    found = json.loads(cli(*command, *options)[1])["detections"]
    assert [each["score"] for each in found] == expected([0.3, 0.4, 0.15], 0.5, True)
    assert "Did you mean dog?" in refused(*command, "--score-thr", "dogs=0.4")
    with pytest.raises(SystemExit):
        cli(*command, "--score-thr", "0,4")


def test_wrong_values_are_refused(detector, tuned_file, tmp_path):
    for score_thr in (40, float("nan"), "0.4", [0.4], {"dog": None}, {1: 0.4}, {"cow": 0.4}):
        with pytest.raises(UserError, match="score threshold"):
            detector.stream([IMAGE], score_thr)
    for options in ({"nms_iou": 50}, {"nms_iou": 1, "agnostic_nms": True}):
        with pytest.raises(UserError, match="IoU"):
            Predictor(detector.predictor.backend, **options)
    replace(SavedModel.read(tuned_file), class_thresholds={"dog": 7.0}).write(tmp_path / "a.safetensors")
    with pytest.raises(UserError, match="damaged metadata"):
        SavedModel.read(tmp_path / "a.safetensors")


def test_encoded_bytes_are_an_image(detector):
    content, scores = cv2.imencode(".png", IMAGE)[1].tobytes(), detector(IMAGE).confidence
    for found in (detector(content), *detector([bytearray(content), memoryview(content)]), *detector.stream(content)):
        np.testing.assert_equal(found.confidence, scores)
    for wrong in (b"", b"photo.jpg", content[:100]):
        with pytest.raises(UserError, match="not an image"):
            detector(wrong)
