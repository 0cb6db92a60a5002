"""Each equation beside a slow, direct version."""

from copy import deepcopy
from itertools import product

import pytest
import torch
from mmengine.structures import InstanceData
from torch.nn import functional
from torchvision.ops import roi_align

from edadet.alignment import DenseClassifier, dense_alignment_loss, global_alignment_loss
from edadet.boxes import corners
from edadet.classifier import Classes
from edadet.dense_clip import resized_positions
from edadet.matching import ExtraTargets
from edadet.pooling import TopKPooling, kth_best
from edadet.proposals import Proposals
from edadet.set_loss import SetLoss
from tests.builders import RandomDenseClip, edadet_config, lively, make_batch


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_boxes(*shape):
    return torch.rand(*shape, 2, 2).sort(-2).values.flatten(-2)


def direct_top_k(maps, boxes, bins, top):
    """Eq. 5 with its mask."""
    cells = boxes * torch.tensor([maps.shape[2], maps.shape[1]] * 2)
    aligned = roi_align(maps[None], [cells], bins, sampling_ratio=2, aligned=True).flatten(2)
    mask = aligned.argsort(2, descending=True).argsort(2) < top
    return (aligned * mask).sum(2) / top


def test_a_resnet_s_dense_features_are_its_attention_under_a_diagonal_mask():
    clip, images = RandomDenseClip(positions=True), torch.rand(2, 3, 96, 160)
    net, pool = clip.visual, clip.visual.attnpool
    trunk = net.layer4(net.layer3(net.layer2(net.layer1(net.stem((images - clip.mean) / clip.deviation)))))
    patches = trunk.flatten(2).permute(2, 0, 1)
    tokens = torch.cat([patches.mean(0, True), patches]) + resized_positions(pool.positional_embedding, 3, 5)[:, None]
    expected, _ = functional.multi_head_attention_forward(
        *(tokens, tokens, tokens, tokens.shape[2], pool.num_heads, None),
        torch.cat([pool.q_proj.bias, pool.k_proj.bias, pool.v_proj.bias]),
        *(None, None, False, 0.0, pool.c_proj.weight, pool.c_proj.bias),
        attn_mask=~torch.eye(16, dtype=torch.bool),
        use_separate_proj_weight=True,
        **{f"{part}_proj_weight": getattr(pool, f"{part}_proj").weight for part in "qkv"},
    )
    expected = functional.normalize(expected[1:].permute(1, 2, 0)).view(2, -1, 3, 5)
    torch.testing.assert_close(clip(images).dense, expected)


def test_a_vit_s_dense_features_are_its_last_block_under_a_diagonal_mask():
    clip, images = RandomDenseClip(vit=True), torch.rand(2, 3, 64, 64)
    net = clip.visual
    first, last = net.transformer.resblocks
    tokens = last(first(net._embeds((images - clip.mean) / clip.deviation)), attn_mask=(1 - torch.eye(17)) * -1e9)
    expected = functional.normalize((net.ln_post(tokens) @ net.proj)[:, 1:].transpose(1, 2)).view(2, -1, 4, 4)
    torch.testing.assert_close(clip(images).dense, expected)
    assert clip(torch.rand(1, 3, 32, 96)).dense.shape == (1, 32, 2, 6)


@pytest.mark.parametrize("vit", [False, True])
def test_the_whole_image_s_feature_is_clip_s_own(vit):
    clip, images = RandomDenseClip(vit), torch.rand(2, 3, 64, 64)
    expected = functional.normalize(clip.visual((images - clip.mean) / clip.deviation))
    torch.testing.assert_close(clip(images).whole, expected)


def test_the_score_map_is_the_geometric_mean_of_two_softmaxes():
    proposer = type("Proposer", (), {"channels": [8, 16]})
    classifier, clip = DenseClassifier(proposer, 32, hidden=8), RandomDenseClip(vit=True, zoom=2)
    images, stages = torch.rand(1, 3, 32, 32), [torch.randn(1, 8, 8, 8), torch.randn(1, 16, 4, 4)]
    text = functional.normalize(torch.randn(5, 32))
    views = classifier.semantics(images, Proposals(None, None, [], None, stages, []), clip).views
    found = classifier.log_map(views, Classes(text[None] / 0.05, torch.zeros(1, 5), None)).exp()

    detector, frozen = (
        (functional.cosine_similarity(features, text[..., None, None]) / 0.05).softmax(0)
        for features in (classifier.early(stages), clip(images).dense)
    )
    torch.testing.assert_close(found[0], detector**0.75 * frozen**0.25)


@pytest.mark.parametrize(("top", "labels", "floor"), [(144, 1, 0), (49, 3, 0), (196, 1, 0), (144, 99, 0.02)])
def test_pruned_pooling_finds_the_same_best_classes(top, labels, floor, monkeypatch):
    monkeypatch.setattr("edadet.pooling._BINS_PER_CHUNK", 196 * 40 * 5)
    maps = functional.interpolate(3 * torch.randn(2, 40, 4, 5), (17, 23), mode="bilinear").softmax(1)
    boxes = torch.cat([random_boxes(2, 30), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1.0]]).expand(2, 2, 4)], 1)
    expected = torch.stack([direct_top_k(*each, 14, top) for each in zip(maps, boxes, strict=True)])
    pooling = TopKPooling(14, top)
    torch.testing.assert_close(pooling.all_scores(maps, boxes), expected)

    found = pooling.best_scores(maps, boxes, torch.full((2, 32, 1), floor), labels)
    wanted = (expected >= kth_best(expected, labels)) & (expected > floor)
    torch.testing.assert_close(found, expected * (wanted | (found > 0)))
    assert (found == 0).any()


def test_the_loss_of_a_hopeless_class_is_exact_and_has_a_gradient():
    logits = torch.tensor([100.0, -100.0]).view(2, 1, 1).repeat(1, 4, 4).requires_grad_()
    classifier = DenseClassifier(None, 32, clip_weight=1)
    first = torch.tensor([0])
    loss = classifier.cross_entropy(logits.log_softmax(0)[None], random_boxes(1), first, first, torch.tensor([1]))[0]
    loss.backward()
    assert loss.item() == pytest.approx(200)
    assert logits.grad[1].sum().item() == pytest.approx(-1)


@pytest.mark.parametrize(("top", "spread"), [(144, 1), (144, 80), (49, 80), (196, 80)])
def test_the_class_loss_and_its_gradient_are_those_of_roi_align_in_float64(top, spread):
    """At a spread of 80, the values within one class's map span far more than float32's range."""
    log_map = (spread * (torch.randn(2, 6, 17, 23) - 3 * torch.rand(2, 6, 1, 1) - 2)).requires_grad_()
    boxes, images, labels = random_boxes(12), torch.arange(12) % 2, torch.arange(12) // 2
    found = DenseClassifier(None, 32, clip_weight=1, top=top).cross_entropy(log_map, boxes, images, None, labels)
    scores = [direct_top_k(log_map[at].double().exp(), boxes.double(), 14, top) for at in range(2)]
    scores = torch.stack(scores)[images, torch.arange(12)]
    expected = functional.cross_entropy(scores.log(), labels, reduction="none").float()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(each.sum(), log_map) for each in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_the_deformable_transformer_is_mmdetection_s():
    from mmcv.ops import MultiScaleDeformableAttention
    from mmdet.models.detectors import DeformableDETR

    ours = lively(edadet_config()).proposer
    for parameter in ours.detr.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # the attention starts out blind to its query
    oracle = deepcopy(ours)
    oracle.detr.__class__ = DeformableDETR
    for module in oracle.modules():
        if isinstance(module, MultiScaleDeformableAttention):
            module.__class__ = MultiScaleDeformableAttention

    def outputs_and_gradients(proposer):
        torch.manual_seed(0)
        found = proposer.train()(torch.rand(2, 3, 96, 160))
        outputs = [found.objectness, found.boxes, *(each for layer in found.auxiliary for each in layer)]
        return outputs, torch.autograd.grad(sum(each.mean() for each in outputs), list(proposer.detr.parameters()))

    torch.testing.assert_close(outputs_and_gradients(ours), outputs_and_gradients(oracle), rtol=1e-3, atol=1e-4)


def test_global_alignment_is_the_l1_distance_of_the_pooled_map():
    local, whole = torch.randn(2, 8, 3, 3), torch.randn(2, 8)
    means = [each.flatten(1).mean(1) for each in local]
    expected = sum((a / a.norm() - b / b.norm()).abs().sum() for a, b in zip(means, whole, strict=True)) / 2
    torch.testing.assert_close(global_alignment_loss(local, whole), expected)


def test_the_dense_loss_compares_each_of_clip_s_patches_with_the_places_that_it_covers():
    local, dense = (functional.normalize(torch.randn(2, 8, *size)) for size in ((4, 6), (2, 3)))
    distances = []
    for image, row, column in product(range(2), range(2), range(3)):
        mean = local[image, :, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2].mean((1, 2))
        distances.append((mean / mean.norm() - dense[image, :, row, column]).abs().sum())
    torch.testing.assert_close(dense_alignment_loss(local, dense), sum(distances) / 12)


def test_the_box_losses_are_mmdetection_s():
    from mmdet.models.dense_heads import DeformableDETRHead
    from mmengine.registry import DefaultScope

    costs = [
        {"type": "FocalLossCost", "weight": 2.0},
        {"type": "BBoxL1Cost", "weight": 5.0, "box_format": "xywh"},
        {"type": "IoUCost", "iou_mode": "giou", "weight": 2.0},
    ]
    with DefaultScope.overwrite_default_scope("mmdet"):
        oracle = DeformableDETRHead(
            num_classes=1,
            loss_cls={"type": "FocalLoss", "use_sigmoid": True, "loss_weight": 2.0},
            train_cfg={"assigner": {"type": "HungarianAssigner", "match_costs": costs}},
        )
    layers = [(torch.randn(3, count), torch.rand(3, count, 4) / 2 + 0.1) for count in (50, 20, 20)]
    targets = torch.cat([torch.tensor([[0, 0.0]] * 5 + [[2, 0]] * 2), random_boxes(7) * 64], 1)
    batch = make_batch(torch.zeros(3, 64, 64, 3), targets, 1)
    truth = [
        InstanceData(bboxes=each, labels=torch.zeros(len(each)).long()) for each in batch.boxes.split(batch.counts)
    ]
    metas = [{"img_shape": (64, 64)}] * 3
    expected = [oracle.loss_by_feat_single(logits[..., None], boxes, truth, metas) for logits, boxes in layers]
    found, _ = SetLoss()(layers, batch)
    torch.testing.assert_close(torch.stack(list(found.values())), torch.tensor(expected).sum(0))


def test_only_confident_proposals_apart_from_the_annotations_become_targets():
    target = torch.tensor([[0.2, 0.2, 0.2, 0.2]])
    boxes = torch.tensor([[0.2, 0.2], [0.25, 0.2], [0.8, 0.8], [0.81, 0.8], [0.8, 0.2]])
    boxes, chances = functional.pad(boxes, (0, 2), value=0.2), torch.tensor([0.9, 0.9, 0.9, 0.8, 0.3])
    assert ExtraTargets(0.7)(chances.logit(), boxes, target, torch.tensor([0])).tolist() == [2]

    batch = make_batch(torch.zeros(1, 100, 100, 3), functional.pad(corners(target) * 100, (2, 0)), 1)
    for loss, sign in ((SetLoss(), 1), (SetLoss(extra_thr=0.7), -1)):
        objectness = chances.logit()[None].requires_grad_()
        losses, matched = loss([(objectness, boxes[None])], batch)
        losses["loss_objectness"].backward()
        assert (matched[matched >= 0].tolist(), objectness.grad[0, 2].sign()) == ([0], sign)


def test_extra_targets_train_every_layer_as_annotations_do_but_are_not_counted():
    boxes = torch.tensor([[[0.2, 0.2, 0.2, 0.2], [0.8, 0.8, 0.2, 0.2], [0.8, 0.2, 0.2, 0.2]]])
    layers = [(torch.randn(1, 9), torch.rand(1, 9, 4) / 2 + 0.1), (torch.tensor([[2.0, 2, -2]]), boxes)]
    one, both = (
        make_batch(torch.zeros(1, 100, 100, 3), functional.pad(corners(boxes[0, :count]) * 100, (2, 0)), 1)
        for count in (1, 2)
    )
    expected = {name: 2 * loss for name, loss in SetLoss()(layers, both)[0].items()}
    torch.testing.assert_close(SetLoss(extra_thr=0.7)(layers, one)[0], expected)
