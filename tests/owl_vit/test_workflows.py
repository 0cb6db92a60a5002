"""Small models of both families through the shared commands."""

import json
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from openvocab import Detector
from openvocab.apis.demo.messages import Query, View
from openvocab.apis.demo.photo import Photo
from openvocab.apis.demo.search import Searcher
from openvocab.apis.finetuning.job import finetune
from openvocab.apis.labelling.labeller import Labeller
from openvocab.apis.labelling.teachers import Teacher
from openvocab.data.dataset import open_dataset
from openvocab.inference.graph_backend import GraphBackend
from openvocab.inference.predictor import Predictor, _warn_of_stretching
from openvocab.loading.batch import collate
from openvocab.loading.order import BatchPlan
from openvocab.loading.samples import Augmentation, TrainingSamples
from openvocab.media.drawing import as_detections
from openvocab.media.images import write_image
from openvocab.models.loading import load_model
from openvocab.models.torch_backend import TorchBackend
from openvocab.text.vocabulary import Vocabulary
from owl_vit.loss import detection_losses
from owl_vit.scorer import OwlVitScorer
from tests.builders import assert_same_detections, make_batch, random_image
from tests.onnx_operators import broken_rules
from tests.rehearsal import Rehearsal

PROMPTS = ["cat", "dog", "red bus"]
IMAGE = random_image(200, 110)
CPU = torch.device("cpu")


def in_torch(model, prompts=PROMPTS, **options):
    return Detector(model, prompts, engine="torch", precision="fp32", **options)


def counting_passes():
    return mock.patch.object(OwlVitScorer, "extract_features", autospec=True, side_effect=OwlVitScorer.extract_features)


@pytest.mark.parametrize(("engine", "size"), [("onnx", None), ("onnx", 144), ("openvino", None)])
def test_the_converted_graph_agrees_and_serves_a_single_image(folders, engine, size):
    folder = folders["owlv2"]
    expected = in_torch(folder, size=size)(IMAGE)
    assert_same_detections(Detector(folder, PROMPTS, engine=engine, precision="fp32", size=size)(IMAGE), expected)
    cached = Detector(folder, PROMPTS, precision="fp32", device="cpu", size=size, convert=False)
    assert isinstance(cached.predictor.backend, GraphBackend)
    assert_same_detections(cached(IMAGE), expected)


def test_exports_agree(folder, tmp_path, cli):
    expected = in_torch(folder)(IMAGE)
    assert cli("export", folder, "--out", tmp_path / "open.onnx")[0] == 0
    assert_same_detections(Detector(tmp_path / "open.onnx", ["cat", "dog", "red bus"])(IMAGE), expected)
    assert_same_detections(Detector(tmp_path / "open.onnx", "x" * 14)(IMAGE), in_torch(folder, "x" * 14)(IMAGE))
    assert cli("export", folder, "--out", tmp_path / "baked.onnx", "--nms", "--prompts", *PROMPTS)[0] == 0
    assert_same_detections(Detector(tmp_path / "baked.onnx")(IMAGE), expected)
    assert cli("export", folder, "--out", tmp_path / "static.onnx", "--static", "--prompts", *PROMPTS)[0] == 0
    assert_same_detections(Detector(tmp_path / "static.onnx", engine="openvino")(IMAGE), expected)
    assert not broken_rules(tmp_path / "baked.onnx") | broken_rules(tmp_path / "static.onnx", static=True)


def test_the_dense_path_gives_the_cpus_detections_in_one_wait(folders):
    model, images = load_model(folders["owlvit"]).build(), [IMAGE, random_image(80, 120, 1)]

    def detect(backend):
        predictor = Predictor(backend)
        predictor.set_vocabulary(Vocabulary.of(PROMPTS))
        return lambda: [as_detections(each, PROMPTS) for each in predictor.detect(map(predictor.prepare, images))]

    on_cpu = TorchBackend(model)
    expected = detect(on_cpu)()
    with Rehearsal("cuda") as gpu:
        run = detect(TorchBackend(model.to(gpu.device), "fp32", on_cpu.info, cuda_graphs=True))
        run()
        with gpu.counting() as waits:
            found = run()
        assert gpu.replays == 1
        assert len(waits) <= 1
    for own, other in zip(found, expected, strict=True):
        assert_same_detections(own, other)


def test_the_demo_runs_an_image_once_for_all_prompts(folders):
    folder, photo, view = folders["owlvit"], Photo(IMAGE), View(64, 64, 12)
    backend = Detector(folder, "cat", precision="fp32").predictor.backend
    searcher, model = Searcher(backend), backend.info.identity
    with mock.patch.object(backend, "network", wraps=backend.network) as network:
        searcher.search(photo, Query(model, "cat", 0.1, {}), view)
        result = searcher.search(photo, Query(model, "dog, red bus", 0.05, {}), view)
        assert network.call_count == 1
    expected = in_torch(folder, "dog, red bus", score_thr=0.05)(IMAGE)
    np.testing.assert_allclose([each.score for each in result.detections], expected.confidence, atol=1e-3)


def test_a_long_prompt_is_refused_in_predict_and_counted_in_label(folders, tmp_path, refused):
    folder = folders["owlvit"]
    write_image(tmp_path / "a.png", IMAGE)
    assert "16 tokens" in refused("predict", folder, tmp_path / "a.png", "--prompts", "x" * 15)
    teacher, counts = Teacher(str(folder), CPU), Counter()
    assert (teacher.region_thr, teacher.image_thr) == (0.19, 0.23)
    labeller = SimpleNamespace(teacher=teacher, tokenizer=lambda *_: None)
    (caption,) = Labeller.parse(labeller, ["A dog near an enormous yellow submarine"], counts)
    assert [phrase.text for phrase in caption.phrases] == ["dog"]
    assert counts["phrases too long for the teacher"] == 1


def test_the_teacher_gives_each_image_its_own_phrases(folders, monkeypatch):
    folder, images, phrases = folders["owlvit"], [IMAGE, random_image(80, 120, 1)], [["dog", "cat"], ["bus"]]
    backend = in_torch(folder).predictor.backend
    backend.batch_size = 2
    monkeypatch.setattr("openvocab.apis.labelling.teachers.open_backend", lambda *_: backend)
    for image, own, found in zip(images, phrases, Teacher(str(folder), CPU).detect(images, phrases), strict=True):
        assert_same_detections(as_detections(found, own), in_torch(folder, own, score_thr=0.08)(image))


def test_training_sees_an_image_as_prediction_does(folder, tmp_path):
    write_image(tmp_path / "a.png", IMAGE)
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": 200, "height": 110}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [20, 30, 100, 60]}],
        "categories": [{"id": 1, "name": "cat"}],
    }
    (tmp_path / "a.json").write_text(json.dumps(content))
    predictor, plain = in_torch(folder).predictor, Augmentation(mosaic=False, scale=0, translate=0, flip=0)
    resize = predictor.backend.info.settings.resize
    samples = TrainingSamples([open_dataset(tmp_path / "a.json", tmp_path)], predictor.size, plain, resize=resize)
    batch = collate([samples[key] for key in next(iter(BatchPlan(1, 1, 1, 1, 0).batches(0, 0, 0, 1)))], None)
    pixels, letterbox, _ = predictor.prepare(IMAGE)
    differing_rows = np.flatnonzero((batch.pixels[0].numpy() != pixels).any((1, 2)))
    assert set(differing_rows) <= {letterbox.scaled[1]}  # where the blur reaches into the padding
    np.testing.assert_allclose(batch.boxes, letterbox.to_canvas(np.array([20, 30, 120, 90])), atol=0.3)


def test_the_loss_matches_each_target_with_one_box():
    boxes = torch.tensor([[[0.5, 0.5, 1, 1], [0, 0, 0.5, 0.5], [0, 0, 0.4, 0.5]]])
    logits = torch.zeros(1, 3, 2, requires_grad=True)
    batch = make_batch(np.zeros((1, 64, 64, 3), np.uint8), [[0, 1, 0, 0, 32, 32], [0, -1, 32, 32, 64, 64]], 2)
    losses = detection_losses(logits, boxes, batch)
    losses["loss_cls"].backward()
    assert logits.grad.sign().tolist() == [[[0, 0], [1, -1], [1, 1]]]
    assert losses["loss_bbox"] + losses["loss_iou"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("pseudo", [[False, True], [True, True]])
def test_a_model_labelled_box_trains_its_class_and_not_its_place(pseudo):
    boxes = torch.tensor([[[0, 0, 0.4, 0.4], [0.6, 0.6, 1, 1]]], requires_grad=True)
    logits, targets = torch.zeros(1, 2, 2, requires_grad=True), [[0, 0, 0, 0, 32, 32], [0, 1, 32, 32, 64, 64]]
    batch = make_batch(np.zeros((1, 64, 64, 3), np.uint8), targets, 2, pseudo=torch.tensor(pseudo))
    sum(detection_losses(logits, boxes, batch).values()).backward()
    assert logits.grad.sign().tolist() == [[[-1, 1], [1, -1]]]
    assert (boxes.grad[0] == 0).all(1).tolist() == pseudo


@pytest.mark.parametrize("mode", [None, "extend", "full"])
def test_finetuning_changes_other_prompts_only_in_full(folders, shapes, tmp_path, mode):
    folder = folders["owlv2"]
    names = open_dataset(shapes / "val.json").table.names
    before, own_before = (in_torch(folder, prompts, score_thr=0.01)(IMAGE) for prompts in (PROMPTS, names))
    with counting_passes() as passes, mock.patch("openvocab.apis.finetuning.recipe.core_count", lambda: 1):
        finetune(str(folder), shapes / "val.json", work_dir=tmp_path / "run", epochs=2, mode=mode)
    if mode is None:
        assert passes.call_count == 2 * 9  # once for training, and once for all three validations
    after, own_after = (
        in_torch(tmp_path / "run/model.safetensors", prompts, score_thr=0.01)(IMAGE) for prompts in (PROMPTS, names)
    )
    assert np.array_equal(after.confidence, before.confidence) == (mode != "full")
    assert not np.array_equal(own_after.confidence, own_before.confidence)


def test_a_model_file_opens_without_the_network(folders, tmp_path):
    saved = load_model(folders["owlvit"])
    saved.config["text_encoder"]["name"] = "someone/owl"
    saved.write(tmp_path / "model.safetensors")
    with mock.patch("openvocab.text.transformers_towers.folder_or_hub_id", lambda name: str(folders["owlvit"])):
        expected = in_torch(tmp_path / "model.safetensors")(IMAGE)
    with mock.patch("openvocab.text.transformers_towers.folder_or_hub_id", None):
        assert_same_detections(in_torch(tmp_path / "model.safetensors")(IMAGE), expected)


def test_example_boxes_become_a_prompt_in_one_pass(folder):
    detector = in_torch(folder, "cat", score_thr=0)
    found = detector(IMAGE)
    box = found.xyxy[found.area > 100][10]
    with counting_passes() as passes:
        detector.learn_prompt("mine", [(IMAGE, [box])])
    assert passes.call_count == 1
    found = detector(IMAGE)
    assert np.abs(found.xyxy[found.class_id == 1][:3] - box).max(1).min() < 1


def test_a_very_long_image_gets_one_warning(folder, monkeypatch):
    warning, detector = mock.Mock(), in_torch(folder, "cat")
    monkeypatch.setattr("logging.Logger.warning", warning)
    _warn_of_stretching.cache_clear()
    detector(np.zeros((40, 120, 3), np.uint8))
    assert warning.call_count == 0
    detector([np.zeros((40, 130, 3), np.uint8)] * 2)
    assert warning.call_count == (detector.predictor.backend.info.settings.resize == "stretch")
