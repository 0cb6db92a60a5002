"""A class's synonyms do not compete in EdaDet's softmax, in any backend."""

import numpy as np
import pytest
import torch

from edadet.classifier import Classes, Classifier
from openvocab import Detector
from openvocab.apis.opening import open_torch_backend
from openvocab.export.writing import export
from openvocab.inference.synonyms import synonym_table
from openvocab.models import prompt_scan
from openvocab.text.vocabulary import Vocabulary
from tests.builders import HashTextEncoder, assert_same_detections, edadet_config, random_image, save_lively

IMAGE = random_image(128, 128)
OPTIONS = {"score_thr": 1e-6, "precision": "fp32", "square": True}
PLAIN = ["cat", "dog", "bus"]
WITH_TWINS = [["cat"], ["dog", "dog 2", "dog 3"], ["bus", "bus 2"]]


def log_map(labels):
    torch.manual_seed(0)
    view, weight = torch.randn(2, 8, 3, 4), 3 * torch.randn(1, 9, 8)
    classes = Classes(weight, torch.zeros(1, 9), torch.zeros(1, 9, 0))
    synonyms = torch.from_numpy(synonym_table(np.array(labels)))
    return Classifier().log_map([view], classes, synonyms=synonyms).flatten(2), weight @ view.flatten(2)


def test_the_softmax_is_over_classes_that_each_score_as_their_best_prompt():
    labels = torch.tensor([2, 0, 1, 0, 2, 2, 3, 4, 5])
    found, logits = log_map(labels[:7].tolist())  # the last two are the background's

    def by_class(values):
        return torch.stack([values[:, labels == label].amax(1) for label in range(6)], 1)

    torch.testing.assert_close(by_class(found), by_class(logits).log_softmax(1))


def test_without_synonyms_no_bit_changes():
    found, logits = log_map(range(7))
    assert torch.equal(found, logits.log_softmax(1))


@pytest.fixture
def model_with_twins(tmp_path, monkeypatch):
    """Its text encoder reads "cat 2" almost as "cat". An equal embedding would be dropped as a repeat."""
    encode = HashTextEncoder.encode

    def encode_twins(self, prompts, device=None):
        return encode(self, [each.rstrip(" 23") for each in prompts]) + np.float32(1e-4) * encode(self, prompts)

    monkeypatch.setenv("OPENVOCAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(HashTextEncoder, "encode", encode_twins)
    return save_lively(tmp_path / "model.safetensors", edadet_config())


@pytest.mark.parametrize("path", ["whole", "in parts", "export", "baked export"])
def test_a_prompt_s_twins_leave_its_score_alone(model_with_twins, tmp_path, monkeypatch, path):
    model, expected = model_with_twins, Detector(model_with_twins, PLAIN, **OPTIONS)(IMAGE)
    if path == "in parts":
        monkeypatch.setattr(prompt_scan, "LARGE_VOCABULARY", 2)
    elif path != "whole":
        HashTextEncoder().embed(Vocabulary.of(WITH_TWINS).prompts)  # it has no tower to export, so they are cached
        baked = Vocabulary.of(WITH_TWINS) if path == "baked export" else None
        model = export(open_torch_backend(model), tmp_path / "a.onnx", baked, standalone=bool(baked))[-1]
    detector = Detector(model, WITH_TWINS, **OPTIONS)
    assert len(detector.predictor.vocabulary.prompts) == 6
    assert 1 in expected.class_id
    assert_same_detections(detector(IMAGE), expected, score=5e-3 * expected.confidence.max())
