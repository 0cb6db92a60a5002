import io

import numpy as np
import pytest
import torch
from torch.nn import functional

from openvocab.extras import import_quietly
from tests.builders import lively, random_image, yolo_config
from yolo_world import folding
from yolo_world.head import decode_boxes


@pytest.mark.parametrize("seed", range(6))
@torch.no_grad()
def test_folded_candidates_equal_the_unfolded_model(seed):
    random = np.random.default_rng(seed)
    config = yolo_config(("v1", "v2")[seed % 2], masks=True, extensions=[8] * (seed % 3))
    config["neck"]["text_guided"] = seed < 5
    model, count = lively(config, seed), [1, 79, 80, 3, 200, 5][seed]
    text = torch.from_numpy(model.text_encoder.embed([*map(str, range(count)), ""]))
    embeddings = torch.cat([text, torch.randn(count + 1, model.learned.width) * 0.05], 1)
    width, height = random.integers(1, 6, 2) * 32
    pixels = torch.from_numpy(np.stack([random_image(width, height, each) for each in range(2)]))

    shown = embeddings[: count + (count < 80)].expand(2, -1, -1)
    expected = model.predictions(pixels.flip(3).permute(0, 3, 1, 2) / 255, shown)
    scores = expected.logits[..., :count].sigmoid()
    best = scores.flatten().topk(21).values
    gap = (best[9:-1] - best[10:]).argmax() + 9
    score_thr = best[gap : gap + 2].mean()
    images, anchors, labels = (scores > score_thr).nonzero().T

    folded = model.folded()
    found = folded(pixels, folded.fold(embeddings[:count]), score_thr)
    found, order = found.take(found.scores.argsort()), scores[images, anchors, labels].argsort()
    images, anchors, labels = images[order], anchors[order], labels[order]
    assert (found.images.tolist(), found.labels.tolist()) == (images.tolist(), labels.tolist())
    torch.testing.assert_close(found.scores, scores[images, anchors, labels], atol=1e-3, rtol=0)
    torch.testing.assert_close(
        found.boxes, decode_boxes(expected.bins, expected.anchors)[images, anchors], atol=0.1, rtol=0
    )
    torch.testing.assert_close(found.coefficients, expected.coefficients[images, anchors], atol=1e-2, rtol=1e-3)


@torch.no_grad()
def test_the_topk_threshold_drops_none_of_an_images_best(monkeypatch):
    model = lively(yolo_config())
    folded, pixels = model.folded(), torch.from_numpy(np.stack([random_image(128, 128), random_image(128, 128, 1)]))
    text = torch.from_numpy(model.text_encoder.embed(list(map(str, range(100)))))
    inputs = pixels, folded.fold(functional.pad(text, (0, model.learned.width))), torch.tensor(0.0)
    whole = folded(*inputs)
    monkeypatch.setattr(folding, "MAX_CANDIDATES", 200)
    cut = folded(*inputs)
    assert len(cut.scores) < len(whole.scores) / 2
    for image in range(2):
        assert torch.equal(*(each.scores[each.images == image].topk(200).values for each in (cut, whole)))


def folded_with_inputs(version, prompts, score_thr):
    model = lively(yolo_config(version, masks=True, extensions=[8]))
    folded, pixels = model.folded(), torch.from_numpy(np.stack([random_image(128, 128, seed) for seed in (2, 3)]))
    text = torch.from_numpy(model.text_encoder.embed(list(map(str, range(prompts)))))
    embeddings = torch.cat([text, torch.randn(prompts, model.learned.width) * 0.05], 1)
    vocabulary = folded.fold(embeddings)
    for level, x in enumerate(folded.maps(pixels, vocabulary)):  # so that no score rounds to 1, and the best are clear
        shrink = min(1, 6 / folded.logits(level, x, vocabulary).max())
        vocabulary |= {name: each * shrink for name, each in vocabulary.items() if name.startswith(("class", "ext"))}
    return folded, (pixels, vocabulary, torch.tensor(score_thr))


@pytest.mark.parametrize(
    ("version", "prompts", "prompts_at_once", "count", "score_thr"),
    [("v1", 3, 3, 30_000, 0.5), ("v2", 130, 130, 30_000, 0.001), ("v2", 50, 7, 1000, 0.0), ("v1", 50, 20, 40, 0.1)],
)
@torch.no_grad()
def test_dense_candidates_are_the_best_sparse_ones(monkeypatch, version, prompts, prompts_at_once, count, score_thr):
    anchors = 16**2 + 8**2 + 4**2
    monkeypatch.setattr(folding, "_LOGITS_AT_ONCE", 2 * anchors * prompts_at_once)
    folded, inputs = folded_with_inputs(version, prompts, score_thr)
    sparse, dense = folded(*inputs), folded.forward_dense(*inputs, count)
    assert dense.scores.shape == (2, min(count, anchors * prompts))
    assert (dense.scores.diff() <= 0).all()
    for image in range(2):
        own, passes = sparse.take(sparse.images == image), dense.scores[image] > 0
        best = own.take(own.scores.argsort(descending=True)[:count])
        torch.testing.assert_close(dense.scores[image, passes], best.scores)
        # Nearly equal scores may swap, so each prompt's candidates are summed.
        found = torch.cat([dense.boxes, dense.coefficients], 2)[image, passes]
        expected = torch.cat([best.boxes, best.coefficients], 1)
        sums = (
            torch.zeros(prompts, 36).index_add(0, labels, rows * scores[:, None])
            for labels, rows, scores in (
                (dense.labels[image, passes], found, best.scores),
                (best.labels, expected, best.scores),
            )
        )
        torch.testing.assert_close(*sums, atol=1e-2, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_the_dense_path_can_be_exported(monkeypatch):
    folded, (pixels, vocabulary, score_thr) = folded_with_inputs("v2", 5, 0.2)
    monkeypatch.setattr(folded, "forward", lambda given: folded.forward_dense(given, vocabulary, score_thr, 20)[:3])
    torch.onnx.export(folded, (torch.zeros_like(pixels),), file := io.BytesIO(), input_names=["pixels"], dynamo=False)
    outputs = import_quietly("onnxruntime").InferenceSession(file.getvalue()).run(None, {"pixels": pixels.numpy()})
    for found, expected in zip(outputs, folded(pixels), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-2, rtol=1e-3)
