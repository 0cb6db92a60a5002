"""`feature_cache`: the frozen parts run once for an image, whatever the epoch or the run."""

import json

import numpy as np
import pytest
import torch

from edadet.backbone import TimmStages
from edadet.dense_clip import DenseClip
from openvocab.engine import jobs
from openvocab.errors import UserError
from openvocab.models.building import build_detector
from tests.builders import edadet_config, lively, make_batch, random_image, write_config

DENSE = {"type": "DenseClassifier", "hidden": 16, "temperature": 0.1, "stages": (2, 3, 4, 5), "dense_weight": 1}
TARGETS = [[0, 1, 10, 10, 40, 50], [1, 0, 30, 5, 60, 60]]


@pytest.fixture
def passes(monkeypatch):
    """The number of images that the backbone and CLIP have seen."""
    counts = {TimmStages: 0, DenseClip: 0}

    def counting(kind, forward):
        def counted(self, images):
            counts[kind] += len(images) * bool(images.any())  # a blank image probes the widths
            return forward(self, images)

        return counted

    for kind in counts:
        monkeypatch.setattr(kind, "forward", counting(kind, kind.forward))
    return counts


def classifier_losses(model):
    model.train().prepare_training(["cat", "dog"], torch.device("cpu"))
    losses = model(make_batch(np.stack([random_image(64, 64, seed) for seed in (0, 1)]), TARGETS, 2))
    return {name: loss for name, loss in losses.items() if loss.requires_grad}


@pytest.mark.parametrize("own_layers", [False, True])
def test_kept_features_give_the_losses_of_fresh_ones(tmp_path, own_layers):
    if own_layers:
        classifier = {"type": "ObjectClassifier", "own_layers": 2, "temperature": 0.1}
        model = build_detector(edadet_config(classifier, proposer={"type": "PublicDetrProposer"}))
    else:
        model = lively(edadet_config(DENSE))
    model.train_only(["classifier.widen" if own_layers else "classifier."])  # frozen layers have no dropout
    fresh = classifier_losses(model)
    model.keep_frozen_features(tmp_path)
    written, read = classifier_losses(model), classifier_losses(model)
    torch.testing.assert_close(written, fresh, rtol=0.01, atol=0)
    torch.testing.assert_close(read, written, rtol=0, atol=0)


def test_features_are_not_taken_from_other_weights_nor_kept_for_a_trained_backbone(tmp_path, passes):
    for seed, trained, expected in ((0, "classifier.", 2), (0, "classifier.", 2), (1, "classifier.", 4), (0, ".", 6)):
        model = lively(edadet_config(DENSE), seed)
        model.train_only([trained])
        model.keep_frozen_features(tmp_path)
        classifier_losses(model)
        assert passes == {TimmStages: expected, DenseClip: 2}
    model.clip().visual.conv1.weight.mul_(2)
    model.keep_frozen_features(tmp_path)
    classifier_losses(model)
    assert passes[DenseClip] == 4


def test_epochs_runs_and_tests_share_the_features(tmp_path, shapes, passes):
    def config():
        settings = jobs.read_config(write_config(tmp_path, shapes, base="edadet/small/edadet.py"))
        settings.model, settings.feature_cache = edadet_config(DENSE, input_size=64), str(tmp_path / "features")
        for loader in (settings.train_dataloader, settings.val_dataloader, settings.test_dataloader):
            loader.dataset = {"annotations": str(shapes / "val.json"), "max_images": 4}
        settings.val_evaluator = settings.test_evaluator = {"protocol": "coco"}
        settings.val_cfg.precision = settings.test_cfg.precision = "fp32"
        return settings

    for name in ("first", "second"):
        jobs.train(config(), tmp_path / name)
    tested = jobs.test(config(), tmp_path / "second/model.safetensors", tmp_path / "test")
    assert passes == {TimmStages: 4, DenseClip: 4}
    assert tested["AP"] == json.loads((tmp_path / "first/metrics.json").read_text())["AP"]

    augmented = config()
    augmented.train_dataloader.augmentation.scale = 0.4
    with pytest.raises(UserError, match="the same pixels in every epoch"):
        jobs.train(augmented, tmp_path / "augmented")


def test_what_the_kept_features_can_t_serve_is_refused(tmp_path):
    with pytest.raises(UserError, match="masks"):
        lively(edadet_config(masks=True)).keep_frozen_features(tmp_path)
    model = lively(edadet_config({"type": "ObjectClassifier", "own_layers": 1}))
    model.train_only(["classifier."])
    model.keep_frozen_features(tmp_path)
    with pytest.raises(UserError, match="own_layers"):
        classifier_losses(model)
