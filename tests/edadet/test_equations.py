"""Each equation beside a slow, direct version."""

import pytest
import torch
from mmengine.structures import InstanceData
from torch.nn import functional
from torchvision.ops import roi_align

from edadet.alignment import DenseClassifier, global_alignment_loss
from edadet.classifier import Classes
from edadet.dense_clip import resized_positions
from edadet.pooling import TopKPooling, kth_best
from edadet.proposals import Proposals
from edadet.set_loss import SetLoss, corners
from tests.builders import RandomDenseClip, make_batch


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
def test_the_whole_picture_s_feature_is_clip_s_own(vit):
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
def test_pruned_pooling_finds_the_same_best_classes(top, labels, floor):
    maps = functional.interpolate(3 * torch.randn(2, 40, 4, 5), (17, 23), mode="bilinear").softmax(1)
    boxes = torch.cat([random_boxes(2, 30), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1.0]]).expand(2, 2, 4)], 1)
    expected = torch.stack([direct_top_k(*each, 14, top) for each in zip(maps, boxes, strict=True)])
    pooling = TopKPooling(14, top)
    torch.testing.assert_close(pooling.all_scores(maps[0], boxes[0]), expected[0])

    found = pooling.best_scores(maps, boxes, torch.full((2, 32, 1), floor), labels)
    wanted = (expected >= kth_best(expected, labels)) & (expected > floor)
    torch.testing.assert_close(found, expected * (wanted | (found > 0)))
    assert (found == 0).any()


def test_the_loss_of_a_hopeless_class_is_exact_and_has_a_gradient():
    logits = torch.tensor([100.0, -100.0]).view(2, 1, 1).repeat(1, 4, 4).requires_grad_()
    classifier = DenseClassifier(None, 32, clip_weight=1)
    loss = -classifier.log_scores(logits.log_softmax(0), random_boxes(1), torch.tensor([0]))[0, 1]
    loss.backward()
    assert loss.item() == pytest.approx(200)
    assert logits.grad[1].sum().item() == pytest.approx(-1)


def test_global_alignment_is_the_l1_distance_of_the_pooled_map():
    local, whole = torch.randn(2, 8, 3, 3), torch.randn(2, 8)
    means = [each.flatten(1).mean(1) for each in local]
    expected = sum((a / a.norm() - b / b.norm()).abs().sum() for a, b in zip(means, whole, strict=True)) / 2
    torch.testing.assert_close(global_alignment_loss(local, whole), expected)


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
    objectness, boxes = torch.randn(3, 20), torch.rand(3, 20, 4) / 2 + 0.1
    targets = torch.cat([torch.tensor([[0, 0.0]] * 5 + [[2, 0]] * 2), random_boxes(7) * 64], 1)
    batch = make_batch(torch.zeros(3, 64, 64, 3), targets, 1)
    truth = [
        InstanceData(bboxes=each, labels=torch.zeros(len(each)).long()) for each in batch.boxes.split(batch.counts)
    ]
    expected = oracle.loss_by_feat_single(objectness[..., None], boxes, truth, [{"img_shape": (64, 64)}] * 3)
    found, _ = SetLoss()([(objectness, boxes)], batch)
    torch.testing.assert_close(torch.stack(list(found.values())), torch.stack(expected))


def test_only_confident_proposals_apart_from_the_annotations_become_targets():
    target = torch.tensor([[0.2, 0.2, 0.2, 0.2]])
    boxes = torch.tensor([[0.2, 0.2], [0.25, 0.2], [0.8, 0.8], [0.81, 0.8], [0.8, 0.2]])
    boxes, chances = functional.pad(boxes, (0, 2), value=0.2), torch.tensor([0.9, 0.9, 0.9, 0.8, 0.3])
    assert SetLoss(extra_thr=0.7).extra_targets(chances.logit(), boxes, target).tolist() == boxes[2:3].tolist()

    batch = make_batch(torch.zeros(1, 100, 100, 3), functional.pad(corners(target) * 100, (2, 0)), 1)
    for loss, sign in ((SetLoss(), 1), (SetLoss(extra_thr=0.7), -1)):
        objectness = chances.logit()[None].requires_grad_()
        losses, matched = loss([(objectness, boxes[None])], batch)
        losses["loss_objectness"].backward()
        assert (matched.tolist(), objectness.grad[0, 2].sign()) == ([0], sign)
