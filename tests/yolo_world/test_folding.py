import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.builders import lively, picture, yolo_config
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
    pixels = torch.from_numpy(np.stack([picture(width, height, each) for each in range(2)]))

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
def test_the_raised_floor_drops_none_of_an_images_best(monkeypatch):
    model = lively(yolo_config())
    folded, pixels = model.folded(), torch.from_numpy(np.stack([picture(128, 128), picture(128, 128, 1)]))
    text = torch.from_numpy(model.text_encoder.embed(list(map(str, range(100)))))
    inputs = pixels, folded.fold(functional.pad(text, (0, model.learned.width))), torch.tensor(0.0)
    whole = folded(*inputs)
    monkeypatch.setattr(folding, "MAX_CANDIDATES", 200)
    cut = folded(*inputs)
    assert len(cut.scores) < len(whole.scores) / 2
    for image in range(2):
        assert torch.equal(*(each.scores[each.images == image].topk(200).values for each in (cut, whole)))
