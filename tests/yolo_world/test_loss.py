import numpy as np
import pytest
import torch
from mmyolo.models.task_modules import BatchTaskAlignedAssigner
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

from tests.builders import lively, make_batch, random_image, yolo_config
from yolo_world import assigner
from yolo_world.contrast import TextContrast
from yolo_world.head import Predictions, cell_anchors, decode_boxes
from yolo_world.loss import RegionTextLoss


def scene(counts, prompts=5, seed=0, size=128):
    """Random predictions, and overlapping boxes."""
    torch.manual_seed(seed)
    anchors = torch.cat([cell_anchors(torch.empty(1, 1, size // each, size // each), each) for each in (8, 16, 32)])
    owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    corners = torch.rand(len(owners), 2) * size * 0.6
    boxes = torch.cat([corners, corners + (0.1 + torch.rand(len(owners), 2)) * size * 0.35], 1)
    targets = torch.cat([owners[:, None], torch.randint(prompts, (len(owners), 1)), boxes], 1)
    bins = (torch.randn(len(counts), len(anchors), 4, 16) - torch.arange(16) / 2).requires_grad_()
    logits = torch.randn(len(counts), len(anchors), prompts, requires_grad=True)
    batch = make_batch(torch.zeros(len(counts), size, size, 3), targets, prompts)
    return Predictions(logits, bins, anchors, None, None), batch


def assign(predictions, batch):
    boxes = decode_boxes(predictions.bins, predictions.anchors).detach()
    return assigner.FlatTaskAlignedAssigner()(boxes, predictions.logits, predictions.anchors, batch.padded)


def dense_targets(predictions, batch):
    positives = assign(predictions, batch)
    pairs = batch.padded.owners[:, None].expand(-1, 10), positives.anchors, batch.padded.labels[positives.gt_inds]
    return torch.zeros_like(predictions.logits).index_put(pairs, positives.targets * positives.weights, accumulate=True)


@pytest.mark.parametrize("seed", range(4))
def test_assigner_equals_mmyolos(seed, monkeypatch):
    monkeypatch.setitem(assigner._PAIRS_PER_CHUNK, "cpu", 3000)
    predictions, batch = scene([30, 0, 1, 7], seed=seed)
    labels, boxes, real = (
        torch.nn.utils.rnn.pad_sequence(each.split(batch.counts), batch_first=True)
        for each in (batch.labels[:, None], batch.boxes, torch.ones(len(batch.boxes), 1))
    )
    theirs = BatchTaskAlignedAssigner(5, topk=10, alpha=0.5, beta=6, eps=1e-9, use_ciou=True)
    predicted = decode_boxes(predictions.bins, predictions.anchors), predictions.logits.sigmoid()
    expected = theirs(*predicted, predictions.anchors, labels, boxes, real)["assigned_scores"]
    torch.testing.assert_close(dense_targets(predictions, batch), expected)


def test_the_assigners_memory_does_not_follow_a_crowded_image():
    def largest_allocation(counts):
        inputs = scene(counts, size=640)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            assign(*inputs)
        return max(event.self_cpu_memory_usage for event in run.events())

    assert largest_allocation([600, 5]) <= 1.1 * largest_allocation([20, 20])


def test_contrast_is_bce_over_what_is_known_with_the_blank_counted_for_all_its_copies():
    predictions, batch = scene([6, 4], prompts=4)
    batch = batch._replace(
        labels=batch.labels % 3,
        prompt_weights=torch.tensor([[1.0, 1, 1, 77]] * 2),
        blank=torch.tensor([[False, False, False, True]] * 2),
        tile_boxes=torch.tensor([[[0.0, 0, 64, 128]]] * 2),
        ignore_mask=torch.tensor([[[True, False, False, False]], [[False] * 4]]),
    ).pad()
    targets = dense_targets(predictions, batch)
    weights = torch.ones_like(targets)
    weights[0, predictions.anchors[:, 0] < 64, 0] = 0
    each = functional.binary_cross_entropy_with_logits(
        predictions.logits, targets, weights.maximum(targets > 0), reduction="none"
    )
    for mask_blank, copies in ((False, 77), (True, 0)):
        expected = 0.5 * 2 * (each[..., :3].sum() + copies * each[..., 3].sum()) / targets.sum()
        torch.testing.assert_close(
            RegionTextLoss(mask_blank=mask_blank)(predictions, batch)["loss_cls"], expected, rtol=5e-3, atol=0
        )


def test_pseudo_labelled_boxes_add_no_box_loss():
    predictions, batch = scene([3, 4])
    losses = RegionTextLoss()(predictions, batch._replace(pseudo=batch.owners == 1).pad())
    sum(losses.values()).backward()
    assert predictions.bins.grad[0].any()
    assert not predictions.bins.grad[1].any()
    assert losses["loss_cls"] == RegionTextLoss()(predictions, batch)["loss_cls"]


def test_mask_loss_is_the_mean_bce_in_each_positives_box():
    predictions, batch = scene([3, 0, 2])
    masks, has_mask = torch.randint(256, (5, 32, 32), dtype=torch.uint8), torch.tensor([True, False, True, True, True])
    batch = batch._replace(masks=masks, has_mask=has_mask, boxes=(batch.boxes / 4).round() * 4).pad()
    parts = torch.randn(3, 336, 32, requires_grad=True), torch.randn(3, 32, 32, 32, requires_grad=True)
    predictions = predictions._replace(coefficients=parts[0], prototypes=parts[1])
    positives, expected = assign(predictions, batch), 0
    for image in (0, 2):
        own = (
            (batch.padded.owners[:, None] == image) & (positives.weights > 0) & batch.padded.has_mask[positives.gt_inds]
        )
        losses = []
        for anchor, index in set(zip(positives.anchors[own].tolist(), positives.gt_inds[own].tolist(), strict=True)):
            x1, y1, x2, y2 = (batch.boxes[index] / 4).long()
            logits = torch.einsum("c,chw->hw", predictions.coefficients[image, anchor], predictions.prototypes[image])
            losses.append(
                functional.binary_cross_entropy_with_logits(logits[y1:y2, x1:x2], masks[index, y1:y2, x1:x2] / 255)
            )
        expected += torch.stack(losses).mean()
    found = RegionTextLoss()(predictions, batch)["loss_mask"]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(3 * found, parts), torch.autograd.grad(3 * expected, parts))


def test_the_heads_batch_norm_equals_the_real_layer():
    contrast = TextContrast(12, "batch", 8, {"type": "BN", "momentum": 0.03, "eps": 0.001})
    norm, embedding = torch.nn.BatchNorm2d(12, 0.001, 0.03), torch.nn.Conv2d(5, 12, 1)
    hidden, text = torch.randn(2, 5, 3, 4) + 2, torch.randn(7, 12)
    features, text_map = contrast(hidden, embedding)
    expected = norm(embedding(hidden)).flatten(2).mT @ text.T * contrast.logit_scale.exp() + contrast.bias
    torch.testing.assert_close(functional.linear(features, *text_map.classifier(text)), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(contrast.norm.state_dict(), norm.state_dict())


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("targets", [[], [[0, 1, 10, 10, 50, 60]]])
def test_mixed_precision_keeps_the_losses_in_fp32_and_reaches_every_parameter(version, targets):
    model = lively(yolo_config(version, masks=True)).train()
    model.prepare_training(["a", "b"], torch.device("cpu"))
    masks = torch.zeros(len(targets), 16, 16, dtype=torch.uint8)
    with torch.autocast("cpu", torch.bfloat16):
        losses = model(make_batch(np.stack([random_image(64, 64, seed) for seed in range(2)]), targets, 2, masks=masks))
    assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())
    sum(losses.values()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_batch_of_one_image_has_half_the_gradient_of_two_copies(version):
    model = lively(yolo_config(version, extensions=[8], learned=["a"])).train().to(memory_format=torch.channels_last)
    model.prepare_training(["a", "b"], model.device)

    def gradient(copies):
        batch = make_batch(np.stack([random_image(64, 64)] * copies), [], 2)
        predictions = model.predictions(batch.images(), model.embeddings(batch))
        loss = predictions.logits.square().sum() + predictions.bins.square().sum()
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    assert (gradient(2) - 2 * gradient(1)).norm() < 1e-2 * gradient(2).norm()
