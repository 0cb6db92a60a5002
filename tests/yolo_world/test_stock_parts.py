import pytest
import torch
from mmdet.models.losses import QualityFocalLoss, VarifocalLoss
from mmyolo.registry import TASK_UTILS
from torch.nn.utils.rnn import pad_sequence
from torchvision import ops

from openvocab.errors import UserError
from openvocab.models.building import build_detector
from openvocab.models.loading import load_model
from tests.builders import save_lively, yolo_config
from tests.yolo_world.test_loss import assign, dense_targets, scene
from yolo_world.head import decode_boxes
from yolo_world.loss import RegionTextLoss

LIKE_BUILT_IN = {
    "assigner": {"type": "BatchTaskAlignedAssigner", "topk": 10, "alpha": 0.5, "eps": 1e-9, "use_ciou": True},
    "loss_cls": {"type": "mmdet.CrossEntropyLoss", "use_sigmoid": True, "reduction": "none", "loss_weight": 0.5},
    "loss_bbox": {"type": "mmyolo.IoULoss", "iou_mode": "ciou", "loss_weight": 7.5},
}


@pytest.mark.parametrize("part", LIKE_BUILT_IN)
@pytest.mark.parametrize("counts", [[6, 0, 9], [0, 0, 0]])
def test_mmyolos_own_parts_give_the_built_in_losses_with_masks_pseudo_boxes_and_the_ignore_mask(part, counts):
    predictions, batch = scene(counts, prompts=4)
    rows = torch.arange(sum(counts))
    batch = batch._replace(
        labels=(batch.labels % 3).where(rows != 2, -1),
        pseudo=rows % 4 == 0,
        masks=torch.randint(256, (len(rows), 32, 32), dtype=torch.uint8),
        has_mask=rows % 5 > 0,
        prompt_weights=torch.tensor([[1.0, 1, 1, 77]] * 3),
        blank=torch.tensor([[False, False, False, True]] * 3),
        tile_boxes=torch.tensor([[[0.0, 0, 64, 128]]] * 3),
        ignore_mask=torch.tensor([[[True, True, False, False]]] * 3),
    ).pad()
    predictions = predictions._replace(coefficients=torch.randn(3, 336, 32), prototypes=torch.randn(3, 32, 32, 32))
    found, expected = (
        RegionTextLoss(mask_blank=False, **stock)(predictions, batch) for stock in ({part: LIKE_BUILT_IN[part]}, {})
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    inputs = predictions.logits, predictions.bins
    gradients = (torch.autograd.grad(sum(each.values()), inputs) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["BatchATSSAssigner", "BatchDynamicSoftLabelAssigner"])
def test_a_stock_assigner_gives_the_targets_that_it_gives_in_mmyolo(name):
    predictions, batch = scene([12, 0, 3])
    truth = [
        pad_sequence(each.split(batch.counts), batch_first=True)
        for each in (batch.labels[:, None].float(), batch.boxes, torch.ones(len(batch.boxes), 1))
    ]
    boxes, priors = decode_boxes(predictions.bins, predictions.anchors), predictions.anchors[:, [0, 1, 2, 2]]
    theirs = TASK_UTILS.build({"type": f"mmyolo.{name}", "num_classes": 5})
    if name == "BatchATSSAssigner":
        targets = theirs(boxes, priors, [256, 64, 16], *truth)["assigned_scores"]
    else:
        result = theirs(boxes, predictions.logits, priors, *truth)
        targets = torch.eye(6)[result["assigned_labels"], :5] * result["assign_metrics"][..., None]
    found = RegionTextLoss(assigner={"type": name})(predictions, batch)["loss_cls"]
    (gradient,) = torch.autograd.grad(found, predictions.logits)
    torch.testing.assert_close(gradient, 0.5 * 3 * (predictions.logits.sigmoid() - targets) / targets.sum())
    assert not torch.allclose(targets, dense_targets(predictions, batch), atol=0.01)


@pytest.mark.parametrize("kind", [QualityFocalLoss, VarifocalLoss])
def test_a_stock_class_loss_gets_the_assigners_targets(kind):
    predictions, batch = scene([5, 3])
    targets = dense_targets(predictions, batch).flatten(0, 1)
    expected = kind(loss_weight=3)(predictions.logits.flatten(0, 1), targets, avg_factor=targets.sum()) * 2
    found = RegionTextLoss(loss_cls={"type": kind.__name__, "loss_weight": 3})(predictions, batch)
    torch.testing.assert_close(found["loss_cls"], expected)


@pytest.mark.parametrize(
    ("name", "oracle"),
    [("GIoULoss", ops.generalized_box_iou_loss), ("L1Loss", lambda boxes, others: (boxes - others).abs().sum(-1))],
)
def test_a_stock_box_loss_is_weighted_by_the_target_scores(name, oracle):
    predictions, batch = scene([5, 3])
    positives = assign(predictions, batch)
    boxes = decode_boxes(predictions.bins, predictions.anchors)[batch.padded.owners[:, None], positives.anchors]
    strides, weights = predictions.anchors[positives.anchors, 2:], positives.targets * positives.weights
    losses = oracle(boxes / strides, batch.padded.boxes[positives.gt_inds] / strides)
    found = RegionTextLoss(loss_bbox={"type": f"mmdet.{name}", "loss_weight": 2})(predictions, batch)
    torch.testing.assert_close(found["loss_bbox"], 2 * 2 * (losses * weights).sum() / weights.sum())


@pytest.mark.parametrize("part", LIKE_BUILT_IN)
def test_a_model_file_may_name_a_stock_part_which_rules_out_cuda_graphs(part, tmp_path):
    path = save_lively(tmp_path / "model.safetensors", yolo_config(loss={part: LIKE_BUILT_IN[part]}))
    assert not load_model(path).build().has_fixed_shapes
    assert build_detector(yolo_config(loss={"assigner": {"topk": 5}})).has_fixed_shapes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss_cls": {"type": "mmdet.CrossEntropyLoss"}}, "use_sigmoid=True"),
        ({"loss_cls": {"type": "mmdet.FocalLoss"}, "cls_weight": 1}, "loss_weight"),
        ({"loss_bbox": {"type": "mmyolo.IoULoss", "bbox_format": "xywh"}}, "xyxy"),
        ({"loss_bbox": {"type": "GIuoLoss"}}, "GIuoLoss"),
        ({"assigner": {"type": "BatchATSSAssigner", "num_classes": 80}}, "num_classes"),
        ({"assigner": {"type": "mmdet.SimOTAAssigner"}}, "BatchATSSAssigner"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        RegionTextLoss(**settings)
