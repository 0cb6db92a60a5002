"""A large vocabulary gives the detections of one pass over all logits, without ever holding them."""

import onnx
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from openvocab import Detector
from openvocab.files import cache_path
from openvocab.models import prompt_scan
from tests.builders import assert_same_detections, edadet_config, lively, random_image, save_lively, yolo_config

PROMPTS = [f"thing {number}" for number in range(2700)]
IMAGES = [random_image(200, 120, seed) for seed in range(2)]
CONFIGS = {
    "v1": yolo_config("v1"),
    "v2": yolo_config("v2", masks=True, extensions=[8]),
    "edadet": edadet_config(extensions=[8]),
}


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.values = max([self.values, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


def at_once(monkeypatch, model, **options):
    with monkeypatch.context() as patch:
        patch.setattr(prompt_scan, "LARGE_VOCABULARY", len(PROMPTS) * 2)
        return Detector(model, PROMPTS, engine="torch", **options)(IMAGES)


@pytest.mark.parametrize("name", ["v2", "edadet"])
@torch.no_grad()
def test_no_tensor_has_every_place_and_prompt(name):
    model, places, count = lively(CONFIGS[name]), (256 // 8) ** 2, 6000
    folded = model.folded()
    vocabulary = folded.fold(torch.randn(count, model.text_encoder.dim + model.learned.width) * 0.1)
    with LargestTensor() as largest:
        folded(torch.from_numpy(random_image(256, 256)[None]), vocabulary, torch.tensor(0.0))
    assert largest.values < places * count * 0.8


@pytest.mark.parametrize(
    ("name", "engines"), [("v1", ["torch", "onnx"]), ("v2", ["torch", "onnx", "openvino"]), ("edadet", ["torch"])]
)
def test_parts_give_the_detections_of_one_pass(tmp_path, monkeypatch, name, engines):
    monkeypatch.setenv("OPENVOCAB_CACHE", str(tmp_path / "cache"))
    model = save_lively(tmp_path / "model.safetensors", CONFIGS[name])
    options = {"precision": "fp32", "score_thr": 0, "max_detections": 40}
    expected = at_once(monkeypatch, model, **options)
    for engine in engines:
        detector = Detector(model, PROMPTS, engine=engine, **options)
        detector.predictor.backend.batch_size = 2
        for found, wanted in zip(detector(IMAGES), expected, strict=True):
            assert_same_detections(found[:30], wanted, score=1e-3 * wanted.confidence[0], subset=True)
        detector.predictor.score_thr = 1
        assert len(detector(IMAGES[0])) == 0
    if "onnx" in engines:
        (large,) = cache_path("graphs").rglob("model.large.onnx")
        assert sum(node.op_type == "Loop" for node in onnx.load(large).graph.node) == 4 + 3  # the neck's, the head's


def test_an_export_with_many_prompts_baked_in_loops_over_them(tmp_path, monkeypatch, cli, model_file):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    assert cli("export", model_file, "--out", tmp_path / "a.onnx", "--prompts-file", tmp_path / "prompts.txt")[0] == 0
    assert any(node.op_type == "Loop" for node in onnx.load(tmp_path / "a.onnx").graph.node)
    expected = at_once(monkeypatch, model_file, precision="fp32", max_detections=40)
    assert_same_detections(Detector(tmp_path / "a.onnx", max_detections=30)(IMAGES[0]), expected[0], subset=True)
