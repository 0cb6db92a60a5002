"""EdaDet over another detector's boxes, with small random models."""

from itertools import product

import cv2
import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision.ops import roi_align

from edadet.dense_siglip import TransformersDenseSiglip
from edadet.plugin import ensemble_with
from openvocab import Detector
from openvocab.errors import UserError
from openvocab.models import prompt_scan
from openvocab.models.building import build_detector
from openvocab.models.loading import load_model
from openvocab.models.model_file import SavedModel
from openvocab.plugins import default_model
from tests.builders import assert_same_detections, make_batch, random_image
from tests.onnx_operators import broken_rules
from tests.openvocab.text.test_towers import save_transformers
from tests.rehearsal import replayed_dense_path

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
OWL = {
    "type": "OwlVit",
    "scorer": {"type": "OwlVitScorer", "text_width": 16, "image_size": 96, "patch_size": 16, **SIZES},
    "text_encoder": {"type": "HashTextEncoder", "dim": 16},
    "input_size": 96,
    "stride": 16,
    "resize": "stretch",
}
CHANGES = {"clip": {"type": "RandomDenseClip", "vit": True}, "temperature": 0.1, "labels": 3, "clip_weight": 0.3}
PROMPTS = [f"thing {n}" for n in range(9)]
IMAGES = [random_image(150, 90), random_image(80, 200, 1)]


def save_ensemble(folder, owl=OWL, clip_text=None):
    torch.manual_seed(0)
    SavedModel(owl, build_detector(owl).state_dict()).write(folder / "owl.safetensors")
    ensemble = ensemble_with(folder / "owl.safetensors", clip_text or {"type": "HashTextEncoder"}, **CHANGES)
    ensemble.write(folder / "model.safetensors")
    return folder / "model.safetensors"


@pytest.fixture(scope="module")
def ensemble_file(tmp_path_factory):
    return save_ensemble(tmp_path_factory.mktemp("ensemble"))


def pixels():
    return torch.from_numpy(np.stack([random_image(96, 96, seed) for seed in range(2)]))


def fold(model, prompts):
    folded, text = model.folded(), torch.from_numpy(model.text_encoder.embed(prompts))
    return folded, folded.fold(functional.pad(text, (0, model.learned.width)))


def as_table(candidates, prompts):
    """(N, 3) each candidate's image and prompt as one number, its box's sum, and its score, in one order."""
    rows = torch.stack([candidates.images * len(prompts) + candidates.labels, candidates.boxes.sum(1)], 1)
    return torch.tensor(sorted(torch.column_stack([rows, candidates.scores]).tolist()))


@pytest.mark.parametrize("count", [1, 9])
@torch.no_grad()
def test_a_score_is_eq_4_of_the_scorer_s_and_of_eq_5_by_torchvision(ensemble_file, count):
    saved = load_model(ensemble_file)
    saved.config["background"] = {"below": None, "same_meaning": 1}
    model, prompts, images = saved.build(), PROMPTS[:count], pixels().permute(0, 3, 1, 2).flip(1) / 255
    scorer_text, clip_text = (torch.from_numpy(part.embed(prompts)) for part in model.text_encoder.parts())
    features = model.scorer.extract_features(images)
    own, boxes = model.scorer.logits(features, scorer_text[None]).sigmoid(), model.scorer.boxes(features)
    names = torch.cat([clip_text, model.background_embeddings()])
    maps = (torch.einsum("pd,bdhw->bphw", names, model.clip()(images).dense) / 0.1).softmax(1)[:, :count]
    bins = roi_align(maps, list(boxes.clamp(0, 1)), 14, maps.shape[2], sampling_ratio=2, aligned=True)
    scores = own**0.7 * bins.flatten(2).topk(model.classifier.pooling.top).values.mean(2).view_as(own) ** 0.3
    scores[own < own.topk(min(3, count)).values[..., -1:]] = 0

    folded, vocabulary = fold(model, prompts)
    high = scores.flatten().topk(12).values[-2:].mean()
    for score_thr in (torch.tensor(0.0), high, torch.tensor(1.0)):
        found, places = folded(pixels(), vocabulary, score_thr), (scores > score_thr).nonzero().unbind(1)
        assert (found.images.tolist(), found.labels.tolist()) == (places[0].tolist(), places[2].tolist())
        torch.testing.assert_close(found.scores, scores[places], rtol=1e-3, atol=1e-6)
        torch.testing.assert_close(found.boxes, boxes[places[:2]] * 96)


def test_many_prompts_in_parts_give_the_detections_of_one_pass(ensemble_file, monkeypatch):
    detector = Detector(ensemble_file, [f"thing {n}" for n in range(600)], score_thr=0, engine="torch")
    expected = detector(IMAGES[0])
    monkeypatch.setattr(prompt_scan, "LARGE_VOCABULARY", 10)
    assert_same_detections(detector(IMAGES[0]), expected, score=1e-5)


@torch.no_grad()
def test_a_cuda_graph_of_the_dense_path_gives_the_sparse_path_s_candidates(ensemble_file):
    folded, vocabulary = fold(load_model(ensemble_file).build(), PROMPTS)
    score_thr = folded(pixels(), vocabulary, torch.tensor(0.0)).scores.topk(50).values[-2:].mean()
    sparse = folded(pixels(), vocabulary, score_thr)
    labels, scores, boxes = replayed_dense_path(folded, pixels(), vocabulary, score_thr, 60)[:3]
    kept = scores > 0
    found = sparse._replace(images=kept.nonzero()[:, 0], labels=labels[kept], scores=scores[kept], boxes=boxes[kept])
    torch.testing.assert_close(as_table(found, PROMPTS), as_table(sparse, PROMPTS), rtol=1e-3, atol=1e-4)


def test_the_default_backend_is_a_converted_graph_with_pytorch_s_detections(ensemble_file):
    options = {"score_thr": 0, "precision": "fp32", "max_detections": 30}
    for prompts in (PROMPTS[:1], [PROMPTS[:4], PROMPTS[4:5], PROMPTS[5:]]):
        expected = Detector(ensemble_file, prompts, engine="torch", **options)(IMAGES)
        for engine in ("auto", "openvino"):
            detector = Detector(ensemble_file, prompts, engine=engine, **options)
            assert type(detector.predictor.backend).__name__ == "GraphBackend"
            for found, wanted in zip(detector(IMAGES), expected, strict=True):
                assert_same_detections(found, wanted, score=1e-4)
            detector.predictor.score_thr = 1
            assert len(detector(IMAGES[0])) == 0


def test_class_maps_are_saved_where_the_default_backend_would_be_a_graph(ensemble_file, tmp_path, cli):
    cv2.imwrite(tmp_path / "a.png", IMAGES[0])
    options = ["--prompts", "cat", "--tile", 96, "--maps", "--save-dir", tmp_path / "out"]
    assert cli("predict", ensemble_file, tmp_path / "a.png", *options)[0] == 0
    assert cv2.imread(tmp_path / "out/a.map.png").shape == IMAGES[0].shape


@pytest.mark.slow
def test_a_static_export_and_the_converted_graph_agree_with_siglip(tmp_path, cli, monkeypatch):
    width = save_transformers(tmp_path / "siglip", "siglip")[0].config.vision_config.hidden_size
    monkeypatch.setitem(
        CHANGES, "clip", {"type": "TransformersDenseSiglip", "name": str(tmp_path / "siglip"), "zoom": 0.75}
    )
    model = save_ensemble(tmp_path, OWL, {"type": "HashTextEncoder", "dim": width})
    status, _, errors = cli("export", model, "--out", tmp_path / "a.onnx", "--static", 2, "--prompts", *PROMPTS)
    assert (status, "padding" in errors) == (0, False)
    assert not broken_rules(tmp_path / "a.onnx", static=True)
    options = {"score_thr": 0, "precision": "fp32", "max_detections": 20}
    expected = Detector(model, PROMPTS, engine="torch", **options)(IMAGES[0])
    for each, engine in product((model, tmp_path / "a.onnx"), ("onnx", "openvino")):
        assert_same_detections(Detector(each, PROMPTS, engine=engine, **options)(IMAGES[0]), expected, score=1e-4)


def test_an_export_embeds_new_prompts_with_both_text_encoders(tmp_path, cli, monkeypatch):
    encoders = []
    for kind in ("clip", "siglip"):
        save_transformers(tmp_path / kind, kind)
        encoders.append({"type": "TransformersTextEncoder", "name": str(tmp_path / kind)})
    monkeypatch.setitem(CHANGES, "clip", {"type": "RandomDenseClip", "vit": True, "dim": 24})
    model = save_ensemble(
        tmp_path, OWL | {"text_encoder": encoders[0], "scorer": OWL["scorer"] | {"text_width": 24}}, encoders[1]
    )
    assert cli("export", model, "--out", tmp_path / "a.onnx")[0] == 0
    assert not broken_rules(tmp_path / "a.onnx")
    prompts, options = ["dog", "red bus"], {"score_thr": 0, "precision": "fp32", "max_detections": 20}
    expected = Detector(model, prompts, engine="torch", **options)(IMAGES[0])
    monkeypatch.setenv("OPENVOCAB_CACHE", str(tmp_path / "empty"))
    assert_same_detections(Detector(tmp_path / "a.onnx", prompts, **options)(IMAGES[0]), expected, score=1e-4)


@torch.no_grad()
def test_a_patch_s_siglip_feature_is_the_real_head_s_for_that_patch_alone(tmp_path):
    visual = save_transformers(tmp_path, "siglip")[0].vision_model
    patch = visual.config.patch_size
    images = torch.rand(2, 3, 2 * patch, 3 * patch)
    expected = visual(2 * images - 1, interpolate_pos_encoding=True)
    alone = visual.head(expected.last_hidden_state.flatten(0, 1)[:, None]).view(2, 2, 3, -1)
    found = TransformersDenseSiglip(str(tmp_path))(images)
    torch.testing.assert_close(found.dense, functional.normalize(alone.permute(0, 3, 1, 2)))
    torch.testing.assert_close(found.whole, functional.normalize(expected.pooler_output))


def test_finetune_without_a_mode_learns_only_the_prompts(ensemble_file, shapes, tmp_path, cli, refused):
    arguments = ["finetune", ensemble_file, shapes / "val.json", "--epochs", 2, "--work-dir"]
    assert cli(*arguments, tmp_path / "a")[0] == 0
    before, after = (load_model(each).state for each in (ensemble_file, tmp_path / "a/model.safetensors"))
    after.pop("learned.weight")
    torch.testing.assert_close(after, before)
    assert "no heads for --mode extend" in refused(*arguments, tmp_path / "b", "--mode", "extend")


def test_the_loss_reaches_both_offsets_the_bias_and_the_scorer(ensemble_file):
    model = build_detector(load_model(ensemble_file).config | {"learned": PROMPTS[:2]})
    model.prepare_training(PROMPTS[:2], torch.device("cpu"))
    sum(model(make_batch(pixels(), [[0, 1, 10, 10, 60, 70], [1, -1, 0, 50, 20, 90]], 2)).values()).backward()
    assert all(part.any() for part in model.learned.weight.grad[1].split([16, 32, 1]))
    assert all(each.grad.isfinite().all() for each in model.parameters())  # DDP needs every one


def test_an_example_box_raises_its_own_score(ensemble_file):
    detector, image = Detector(ensemble_file, "thing", score_thr=0, precision="fp32", engine="torch"), IMAGES[0]
    before = detector(image)
    box = before.xyxy[len(before) // 2]
    detector.learn_prompt("thing", [(image, [box])])
    np.testing.assert_allclose(detector(image).xyxy[0], box, atol=0.5)


def test_a_model_without_a_scorer_is_refused(model_file):
    with pytest.raises(UserError, match="no boxes to lend"):
        ensemble_with(model_file)


def test_edadet_owl_is_the_demo_s_default():
    assert default_model() == "edadet-owl"
