"""EdaDet on a stand-in GPU: the CPU's results, and few waits."""

from copy import deepcopy
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from mmengine.structures import instance_data

from openvocab.models.building import build_detector
from tests.builders import TINY_BACKBONE, edadet_config, lively, make_batch, random_image
from tests.rehearsal import DeviceTensor, Rehearsal, replayed_dense_path

PROMPTS = ["cat", "dog"]
TARGETS = [[0, 1, 10, 10, 40, 50], [1, 0, 30, 5, 60, 45], [1, -1, 0, 50, 20, 60]]
WITH_EXTRAS = edadet_config()["proposer"] | {"loss": {"extra_thr": 0.01}}
PLUS = edadet_config()["classifier"] | {"stages": (2, 3, 4, 5), "dense_weight": 4}
CONFIGS = {
    "dense": edadet_config(PLUS, masks=True, proposer=WITH_EXTRAS),
    "object": edadet_config({"type": "ObjectClassifier", "own_layers": 2, "labels": 2}),
    "agnostic": edadet_config() | {"classifier": None},
    "public": edadet_config(proposer={"type": "PublicDetrProposer"}),
    "prompts": edadet_config(learned=PROMPTS, extensions=[4]),
    "anchors": edadet_config(proposer={"type": "AnchorProposer", "backbone": TINY_BACKBONE, "width": 16}),
}


def built(name):
    if name in ("public", "anchors"):
        torch.manual_seed(0)
        return build_detector(CONFIGS[name]).eval()
    return lively(CONFIGS[name])


def pixels():
    return torch.from_numpy(np.stack([random_image(64, 64, seed) for seed in range(2)]))


def batch():
    return make_batch(pixels(), TARGETS, 2, masks=torch.full((3, 16, 16), 255).byte(), has_mask=torch.ones(3).bool())


def step(model, batch):
    torch.manual_seed(0)
    losses = model(batch)
    sum(losses.values()).backward()
    return losses


def gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]).cpu()


@pytest.mark.parametrize(
    ("name", "most"), [("dense", 1), ("object", 1), ("agnostic", 1), ("public", 1), ("prompts", 2), ("anchors", None)]
)
def test_a_training_step_gives_the_cpu_s_gradient_and_waits_only_for_the_matching_and_the_cache(
    name, most, monkeypatch
):
    # MMEngine knows the index tensors of real devices only.
    monkeypatch.setattr(instance_data, "IndexType", instance_data.IndexType | DeviceTensor)
    on_host = built(name)
    if name == "prompts":
        on_host.train_only(["learned.", "extensions."])
    model = deepcopy(on_host)
    on_host.prepare_training(PROMPTS, torch.device("cpu"))
    expected = step(on_host, batch())
    with Rehearsal() as gpu:
        model.to(gpu.device).prepare_training(PROMPTS, gpu.device)
        with gpu.counting() as waits:
            moved = model.to_device(batch())
            losses = step(model, moved if most is None else moved.fixed_shapes())
        losses, found = {key: loss.cpu() for key, loss in losses.items()}, gradient(model)
    assert most is None or len(waits) == most, waits
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-4)
    assert (found - gradient(on_host)).norm() < 1e-2 * found.norm()


@pytest.mark.parametrize("name", ["dense", "object"])
def test_the_losses_are_float32_under_a_gpu_s_autocast(name):
    model = built(name).train()
    with Rehearsal("cuda") as gpu, torch.no_grad():
        model.to(gpu.device).prepare_training(PROMPTS, gpu.device)
        with gpu.counting() as waits, torch.autocast("cuda", torch.float16):
            losses = model(model.to_device(batch()))
        assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())
    assert len(waits) == 1, waits


@pytest.mark.parametrize("name", ["dense", "prompts"])
def test_more_padding_changes_no_loss(name):
    model = built(name)
    model.prepare_training(PROMPTS, torch.device("cpu"))
    torch.testing.assert_close(model(batch().pad(24, 16)), model(batch()))


def test_a_compiled_mmcv_s_kernel_is_used_on_a_gpu(monkeypatch):
    from mmcv.ops import multi_scale_deform_attn as mmcv_attention

    proposer, kernel = built("dense").proposer, Mock(side_effect=NotImplementedError)
    monkeypatch.setattr(mmcv_attention, "IS_CUDA_AVAILABLE", True)
    monkeypatch.setattr(mmcv_attention.MultiScaleDeformableAttnFunction, "apply", kernel)
    with Rehearsal("cuda") as gpu, torch.no_grad():
        with pytest.raises(NotImplementedError):
            proposer.to(gpu.device)(torch.zeros(1, 3, 64, 128, device=gpu.device))
        sizes, starts = (each.tolist() for each in kernel.call_args.args[1:3])
    assert (sizes, starts) == ([[8, 16], [4, 8], [2, 4], [1, 2]], [0, 128, 160, 168])


def test_an_overflowed_step_ends_in_a_loss_that_is_not_finite():
    model = built("dense")
    model.prepare_training(PROMPTS, torch.device("cpu"))
    model.proposer.detr.level_embed.data.fill_(torch.nan)
    assert not sum(step(model, batch()).values()).isfinite()


@pytest.mark.parametrize("name", ["dense", "object", "agnostic", "public", "prompts"])
@torch.no_grad()
def test_a_cuda_graph_of_the_dense_path_gives_the_sparse_path_s_candidates(name):
    model = built(name)
    text = torch.from_numpy(model.text_encoder.embed([f"thing {n}" for n in range(50)]))
    folded = model.folded()
    vocabulary = folded.fold(torch.nn.functional.pad(text, (0, model.learned.width)))
    distinct = folded(pixels(), vocabulary, torch.tensor(0.0)).scores.unique()
    score_thr = distinct[distinct.diff().argmax() :][:2].mean()
    sparse = folded(pixels(), vocabulary, score_thr)
    dense = replayed_dense_path(folded, pixels(), vocabulary, score_thr, 600)

    assert folded.has_dense_path
    assert (dense.scores.diff() <= 0).all()
    assert (dense.scores > 0).sum(1).tolist() == sparse.images.bincount(minlength=2).tolist()
    torch.testing.assert_close(dense.prototypes, sparse.prototypes, rtol=1e-3, atol=1e-3)
    for image in range(2):
        found, expected = (
            torch.column_stack([each[rows] for each in (labels, scores.log(), boxes, coefficients) if each is not None])
            for (labels, scores, boxes, coefficients, _), rows in (
                (dense, (image, dense.scores[image] > 0)),
                (sparse[1:], sparse.images == image),
            )
        )
        same = torch.cdist(found, expected, p=1) < 0.01
        assert same.any(0).all()
        assert same.any(1).all()


def test_a_proposer_that_waits_has_no_dense_path():
    assert not built("anchors").folded().has_dense_path
