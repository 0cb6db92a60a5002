"""MMDetection's assigner and losses in EdaDet, beside its own DETR head."""

import numpy as np
import pytest
import torch
from mmdet.models.dense_heads import DeformableDETRHead
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData
from torchvision.ops import sigmoid_focal_loss

from edadet.set_loss import SetLoss
from openvocab.errors import UserError
from openvocab.models.building import build_detector
from openvocab.models.model_file import SavedModel
from tests.builders import edadet_config, lively, make_batch, random_image, save_lively

TARGETS = [[0, 1, 10, 10, 40, 50], [1, 0, 30, 5, 60, 45], [1, -1, 0, 50, 20, 60]]
BUILT_IN_COSTS = [
    {"type": "FocalLossCost", "weight": 2.0},
    {"type": "BBoxL1Cost", "weight": 5.0, "box_format": "xywh"},
    {"type": "IoUCost", "weight": 2.0},
]
OTHER_COSTS = [{"type": "FocalLossCost", "weight": 20.0}, {"type": "BBoxL1Cost"}]
STOCK = {
    "assigner": {"type": "HungarianAssigner", "match_costs": OTHER_COSTS},
    "loss_objectness": {"type": "QualityFocalLoss", "loss_weight": 3.0},
    "loss_bbox": {"type": "SmoothL1Loss", "beta": 0.1},
    "loss_iou": {"type": "CIoULoss", "loss_weight": 4.0},
}


def with_loss(loss, classifier=None, **changes):
    config = edadet_config(classifier, **changes)
    return config | {"proposer": config["proposer"] | {"loss": loss}}


def random_layers():
    torch.manual_seed(0)
    return [(torch.randn(3, count), torch.rand(3, count, 4) / 2 + 0.1) for count in (50, 20)]


def step(config, targets=TARGETS):
    model = lively(config)
    model.prepare_training(["cat", "dog", "bus"], torch.device("cpu"))
    batch = make_batch(np.stack([random_image(64, 64, seed) for seed in range(2)]), targets, 3)
    return model, batch, model(batch)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"loss_objectness": {"type": "FocalLoss", "gamma": 1.0}, "loss_iou": {"type": "IoULoss"}},
        {"loss_objectness": {"type": "CrossEntropyLoss", "use_sigmoid": True}, "loss_bbox": {"type": "MSELoss"}},
    ],
)
def test_stock_parts_give_the_losses_of_mmdetection_s_head(change):
    parts, layers, batch = STOCK | change, random_layers(), make_batch(torch.zeros(3, 64, 64, 3), TARGETS, 2)
    with DefaultScope.overwrite_default_scope("mmdet"):
        oracle = DeformableDETRHead(
            num_classes=1,
            loss_cls={"use_sigmoid": True} | parts["loss_objectness"],
            loss_bbox=parts["loss_bbox"],
            loss_iou=parts["loss_iou"],
            train_cfg={"assigner": parts["assigner"]},
        )
    truth = [
        InstanceData(bboxes=each, labels=torch.zeros(len(each)).long()) for each in batch.boxes.split(batch.counts)
    ]
    metas = [{"img_shape": (64, 64)}] * 3
    expected = [oracle.loss_by_feat_single(logits[..., None], boxes, truth, metas) for logits, boxes in layers]
    found, matched = SetLoss(**parts)(layers, batch)
    torch.testing.assert_close(torch.stack(list(found.values())), torch.tensor(expected).sum(0), rtol=1e-4, atol=1e-5)
    assert not torch.equal(matched, SetLoss()(layers, batch)[1])


def test_the_stock_form_of_the_built_in_costs_matches_extra_targets_alike():
    layers, batch = random_layers(), make_batch(torch.zeros(3, 64, 64, 3), TARGETS, 2)
    stock = SetLoss(extra_thr=0.7, assigner={"type": "HungarianAssigner", "match_costs": BUILT_IN_COSTS})
    torch.testing.assert_close(stock(layers, batch), SetLoss(extra_thr=0.7)(layers, batch))


def test_the_built_in_weights_scale_their_losses():
    layers, batch = random_layers(), make_batch(torch.zeros(3, 64, 64, 3), TARGETS, 2)
    doubled = SetLoss(objectness_weight=4, l1_weight=10, giou_weight=4)(layers, batch)[0]
    torch.testing.assert_close(doubled, {name: 2 * loss for name, loss in SetLoss()(layers, batch)[0].items()})


@pytest.mark.parametrize("classifier", [None, {"type": "ObjectClassifier"}])
def test_stock_cross_entropy_is_the_built_in_class_loss(classifier):
    outcomes = []
    for change in ({"class_weight": 3.0}, {"loss_cls": {"type": "CrossEntropyLoss", "loss_weight": 3.0}}):
        model, _, losses = step(edadet_config(classifier, **change))
        outcomes.append((losses["loss_cls"], torch.autograd.grad(losses["loss_cls"], [*model.classifier.parameters()])))
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_a_focal_class_loss_sees_the_normalised_scores():
    model, batch, losses = step(edadet_config(loss_cls={"type": "FocalLoss"}))
    proposals, semantics = model.extract_features(batch.images())
    maps = model.classifier.log_map(semantics.views, model._training_classes(batch)).exp()
    matched = model.proposer.loss(proposals, batch)[1][:, 0]
    scores = model.classifier.pooling.all_scores(maps, proposals.corners())[[0, 1], matched]
    expected = sigmoid_focal_loss((scores / scores.sum(1, keepdim=True)).logit(), torch.eye(3)[[1, 0]]).sum() / 2
    torch.testing.assert_close(losses["loss_cls"], expected, rtol=1e-3, atol=1e-5)


def test_stock_parts_train_without_objects_and_their_model_file_opens(tmp_path):
    config = with_loss(STOCK | {"extra_thr": 0.99}, loss_cls={"type": "mmdet.FocalLoss"})
    model, batch, _ = step(config, targets=[])
    sum(model.train()(batch).values()).backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())
    opened = SavedModel.read(save_lively(tmp_path / "model.safetensors", config)).build()
    assert type(opened.proposer.criterion.loss_iou).__name__ == "CIoULoss"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (with_loss({"loss_box": {"type": "L1Loss"}}), "Did you mean loss_bbox"),
        (with_loss(STOCK | {"l1_weight": 1}), "`l1_weight` has no effect"),
        (with_loss({"assigner": {"type": "MaxIoUAssigner"}}), "Give a HungarianAssigner"),
        (with_loss({"assigner": {"type": "HungarianAssigner", "match_costs": [{"type": "DiceCost"}]}}), "masks"),
        (
            with_loss({"assigner": {"type": "HungarianAssigner", "match_costs": [{"type": "ClassificationCost"}]}}),
            "Focal",
        ),
        (with_loss({"loss_objectness": {"type": "CrossEntropyLoss"}}), "use_sigmoid=True"),
        (with_loss({"loss_bbox": {"type": "L1Loss", "reduction": "sum"}}), "reduction"),
        (edadet_config(class_weight=1.0, loss_cls={"type": "FocalLoss"}), "class_weight"),
        (edadet_config({"type": "DenseClassifier", "clip_weight": 4}), "from 0 to 1"),
        (edadet_config({"type": "DenseClassifier", "clip_weight": 1, "dense_weight": 4}), "Set it to 0"),
    ],
)
def test_a_part_that_would_do_nothing_or_fail_is_refused(config, message):
    with pytest.raises(UserError, match=message):
        build_detector(config)
