import json

import numpy as np
import pytest
import torch

from edadet.plugin import ZERO
from openvocab import Detector
from openvocab.data.dataset import open_dataset
from openvocab.engine import jobs
from openvocab.files import class_list
from openvocab.media.images import read_image, write_image
from openvocab.models.building import build_detector
from openvocab.models.model_file import SavedModel
from tests import datasets
from tests.builders import (
    HashTextEncoder,
    assert_same_detections,
    edadet_config,
    lively,
    make_batch,
    random_image,
    save_lively,
    write_config,
)
from tests.onnx_operators import broken_rules
from tests.shared import shared

TARGETS = [[0, 1, 10, 10, 60, 70], [1, 0, 30, 5, 120, 90], [1, -1, 0, 100, 20, 120]]
OBJECT_LEVEL = {"type": "ObjectClassifier", "own_layers": 2}


def losses_of(config, targets=TARGETS, prompts=("cat", "dog")):
    model = lively(config).train()
    model.prepare_training(prompts, torch.device("cpu"))
    return model, model(
        make_batch(np.stack([random_image(128, 128, 0), random_image(128, 128, 1)]), targets, len(prompts))
    )


@pytest.mark.parametrize(
    ("classifier", "reached"), [(None, []), (OBJECT_LEVEL, [0]), ({"type": "ObjectClassifier"}, [0, 1, 2])]
)
def test_classification_sends_no_gradient_into_the_decoupled_layers(classifier, reached):
    model, losses = losses_of(edadet_config(classifier))
    losses["loss_cls"].backward()

    def learns(module):
        return any(each.grad is not None and each.grad.any() for each in module.parameters())

    detr = model.proposer.detr
    assert [at for at, layer in enumerate(detr.decoder.layers) if learns(layer)] == reached
    assert learns(model.classifier)
    assert not learns(detr.bbox_head)


@pytest.mark.parametrize("classifier", [None, OBJECT_LEVEL])
@pytest.mark.parametrize(("targets", "prompts"), [([], ("cat", "dog")), (TARGETS[1:] * 8, ("cat",))])
def test_no_objects_more_objects_than_queries_and_one_prompt_all_train(classifier, targets, prompts):
    model, losses = losses_of(edadet_config(classifier), targets, prompts)
    sum(losses.values()).backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())  # DDP needs every one


@pytest.mark.parametrize("extra_thr", [None, 0.01])
def test_a_step_has_the_same_gradient_however_it_is_split_into_batches(extra_thr):
    config = edadet_config(masks=True)
    config["proposer"] |= {"loss": {"extra_thr": extra_thr}}
    model = lively(config)  # in eval mode, without dropout and batch statistics
    model.prepare_training(["cat", "dog"], torch.device("cpu"))
    pixels, targets = np.stack([random_image(128, 128, seed) for seed in range(4)]), np.array(TARGETS)

    def gradient(size):
        model.zero_grad()
        for first in range(0, 4, size):
            own = targets[(targets[:, 0] >= first) & (targets[:, 0] < first + size)] - [first, 0, 0, 0, 0, 0]
            masks = {"masks": torch.full((len(own), 32, 32), 255).byte(), "has_mask": torch.ones(len(own)).bool()}
            step_counts = None if size == 4 else torch.tensor([3, 2]) * size / 4
            losses = model(make_batch(pixels[first : first + size], own, 2, step_counts=step_counts, **masks))
            (sum(losses.values()) * size / 4).backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])

    whole = gradient(4)
    for size in (1, 2):
        assert (gradient(size) - whole).norm() < 1e-3 * whole.norm()


@pytest.mark.parametrize("variant", ["edadet", "edadet_plus"])
def test_no_novel_name_box_or_embedding_reaches_strict_training(tmp_path, shapes, monkeypatch, variant):
    """A run on a file with the novel classes ends in the very weights of one on a file without them."""
    base, novel = class_list("ov_coco_base")[:2], ["cat", "dog"]
    whole = datasets.detection(tmp_path / "images", [novel[0], *base, novel[1]])
    ids = [each["id"] for each in whole["categories"] if each["name"] in base]
    stripped = whole | {
        "categories": [each for each in whole["categories"] if each["id"] in ids],
        "annotations": [each for each in whole["annotations"] if each["category_id"] in ids],
    }
    embedded, embed, prepare = [], HashTextEncoder.embed, HashTextEncoder.prepare_training
    monkeypatch.setattr(HashTextEncoder, "embed", lambda self, texts: embedded.extend(texts) or embed(self, texts))
    monkeypatch.setattr(HashTextEncoder, "prepare_training", lambda *a: embedded.extend(a[1]) or prepare(*a))
    states = []
    for name, content in (("whole", whole), ("stripped", stripped)):
        config = jobs.read_config(write_config(tmp_path, shapes, base=f"edadet/coco/{variant}.py"))
        path = datasets.write_json(tmp_path / f"{name}.json", content)
        config.train_dataloader.dataset.update(annotations=str(path), images=str(tmp_path / "images"), model_boxes=[])
        config.update(load_from=None, val_cfg=None, val_dataloader=None, val_evaluator=None)
        config.model = edadet_config(config.model.classifier.to_dict() | {"hidden": 16})
        config.train_dataloader.num_workers = 0
        runner = jobs.train(config, tmp_path / name)
        assert ("train/loss_dense" in runner.message_hub.log_scalars) == (variant == "edadet_plus")
        states.append(runner.detector.state_dict())
    assert set(embedded) == {"", *base}
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_model_boxes_are_added_apart_from_annotations_and_replace_novel_ones(tmp_path):
    content = datasets.detection(tmp_path, ["person", "cat"], count=1)
    for annotation, box in zip(content["annotations"], ([0, 0, 20, 20], [30, 0, 20, 20], [0, 40, 9, 9]), strict=True):
        annotation["bbox"] = box  # person, cat, person
    found = [([1, 0, 20, 20], 0.9), ([31, 0, 20, 20], 0.9), ([32, 0, 20, 20], 0.8), ([60, 0, 20, 20], 0.1)]
    results = [{"image_id": 10, "category_id": 5, "bbox": box, "score": score} for box, score in found]
    added = {"results": datasets.write_json(tmp_path / "results.json", results), "score_thr": 0.5}
    path = datasets.write_json(tmp_path / "a.json", content)
    for classes, novel, label in (("base", False, -1), ("base+novel", True, 1)):
        table = open_dataset(path, classes=classes, model_boxes=[added | {"novel": novel}]).table
        assert (table.boxes[:, 0].tolist(), table.labels.tolist()) == ([0, 0, 31], [0, 0, label])
        assert table.regions["pseudo"].to_pylist() == [False, False, novel]


@pytest.fixture(scope="module")
def edadet_file(tmp_path_factory):
    return save_lively(tmp_path_factory.mktemp("edadet") / "model.safetensors", edadet_config(masks=True))


def test_folded_detections_are_objectness_times_the_best_class_s_score(edadet_file):
    model, image, prompts = lively(edadet_config(masks=True)), random_image(128, 128), [f"thing {n}" for n in range(50)]
    model.prepare_training(prompts, torch.device("cpu"))
    batch = make_batch(image[None, ..., ::-1].copy(), [], len(prompts))
    with torch.no_grad():
        proposals, semantics = model.extract_features(batch.images())
        maps = model.classifier.log_map(semantics.views, model._training_classes(batch)).exp()
        scores, labels = model.classifier.pooling.all_scores(maps, proposals.corners())[0].max(1)
    scores, order = (scores * proposals.objectness[0].sigmoid()).sort(descending=True)
    found = Detector(edadet_file, prompts, score_thr=0, precision="fp32")(image)
    rows = [np.abs(scores.numpy() - score).argmin() for score in found.confidence]
    assert rows[0] == 0
    np.testing.assert_allclose(found.confidence, scores[rows], rtol=1e-3)
    np.testing.assert_allclose(found.xyxy, proposals.corners()[0, order[rows]] * 128, atol=0.01)
    assert found.class_id.tolist() == labels[order[rows]].tolist()


def test_a_single_prompt_competes_with_the_background_and_nothing_may_pass(edadet_file):
    image = random_image(200, 90)
    assert len(Detector(edadet_file, "cat", score_thr=0)(image)) > 0
    assert len(Detector(edadet_file, "cat", score_thr=0.25)(image)) == 0


@pytest.fixture(scope="module")
def file_with_ragged_masks(tmp_path_factory):
    """A random EdaDet's boxes are tiny and its masks fill them, so that any export would get them right."""
    config, path = edadet_config(masks=True), tmp_path_factory.mktemp("masks") / "model.safetensors"
    model = lively(config)
    with torch.no_grad():
        model.proposer.detr.bbox_head.reg_branches[0][-1].bias[2:] += 2
        proposals = model.proposer(make_batch(random_image(128, 128)[None], [], 1).images())
        model.mask_head.smooth[-1].bias -= model.mask_head(proposals.queries, proposals.stages)[1].mean((0, 2, 3))
    SavedModel(config, model.state_dict()).write(path)
    return path


@pytest.mark.parametrize("baked", [True, False])
def test_an_onnx_export_gives_pytorch_s_detections_at_any_batch_size(file_with_ragged_masks, tmp_path, baked):
    from openvocab.apis.opening import open_torch_backend
    from openvocab.export.writing import export
    from openvocab.text.vocabulary import Vocabulary

    backend, prompts = open_torch_backend(file_with_ragged_masks), [f"thing {n}" for n in range(3 if baked else 60)]
    path = export(backend, tmp_path / "a.onnx", Vocabulary.of(prompts) if baked else None, standalone=baked)[-1]
    assert not baked or not broken_rules(path)
    images = [random_image(1280, 720), random_image(1280, 700, 1), random_image(333, 500)]
    expected = Detector(file_with_ragged_masks, prompts, score_thr=1e-5, precision="fp32")(images)
    exported = Detector(path, prompts, score_thr=1e-5)
    exported.predictor.backend.batch_size = 2
    for found, own in zip(exported(images), expected, strict=True):
        assert_same_detections(found, own, score=1e-5)
        distances = np.abs(found.xyxy[:, None] - own.xyxy).max(2)
        masks, own_masks = np.asarray(found.mask), np.asarray(own.mask)[distances.argmin(1)]
        areas = own_masks.sum((1, 2))
        assert ((areas > 1000) & (areas < 0.8 * found.box_area)).any()  # neither empty nor just its box
        assert ((masks != own_masks).sum((1, 2)) <= 0.01 * areas + 10).all()


def test_class_maps_are_saved_beside_the_boxes(edadet_file, model_file, tmp_path, cli, refused):
    write_image(tmp_path / "a.png", random_image(200, 90))
    arguments = [tmp_path / "a.png", "--maps", "--save-dir", tmp_path / "out", "--prompts", *map(str, range(50))]
    assert cli("predict", edadet_file, *arguments)[0] == 0
    assert read_image(tmp_path / "out/a.map.png").shape == read_image(tmp_path / "out/a.png").shape == (90, 200, 3)
    assert "no class map" in refused("predict", model_file, *arguments)


@pytest.mark.parametrize("mode", ["prompts", "extend"])
def test_frozen_fine_tuning_changes_nothing_for_other_prompts(edadet_file, shapes, tmp_path, cli, mode):
    assert (
        cli("finetune", edadet_file, shapes / "val.json", "--mode", mode, "--epochs", 2, "--work-dir", tmp_path)[0] == 0
    )
    for prompts, same in ((["cat", "dog"], True), (["red circle"], False)):
        before, after = (
            Detector(model, prompts, score_thr=0, precision="fp32")(random_image(128, 128))
            for model in (edadet_file, tmp_path / "model.safetensors")
        )
        assert np.array_equal(before.confidence, after.confidence) == same


def test_edadet_zero_builds_twice_in_one_process():
    assert build_detector(ZERO).state_dict().keys() == build_detector(ZERO).state_dict().keys()


def test_edadet_zero_finds_what_is_there_and_nothing_that_is_absent():
    """On a training photo, which the annotations say has these and none of the others."""
    content = json.loads(shared("data/coco/annotations/train_boxes.json").read_text())
    zebra = next(each["id"] for each in content["categories"] if each["name"] == "zebra")
    truth = max(
        (each for each in content["annotations"] if each["category_id"] == zebra), key=lambda each: each["area"]
    )
    file = next(each["file_name"] for each in content["images"] if each["id"] == truth["image_id"])
    detector, path = Detector("edadet-zero", ["pizza", "zebra"], size=480), shared(f"data/coco/train2017/{file}")
    found = detector(path)
    assert set(found.data["class_name"]) == {"zebra"}
    assert np.abs(found.xyxy - np.reshape(truth["bbox"], (2, 2)).cumsum(0).ravel()).max(1).min() < 30
    detector.set_prompts("pizza")
    assert len(detector(path)) == 0

    people = [each for each in content["annotations"] if each["category_id"] == 1 and not each["iscrowd"]]
    file = f"data/coco/train2017/{max(people, key=lambda each: each['area'])['image_id']:012}.jpg"
    detector.set_prompts("person")
    assert len(detector(shared(file))) > 0
