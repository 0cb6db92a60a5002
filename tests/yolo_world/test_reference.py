"""Against what the authors' code computes from seeded weights."""

import json

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

from tests.builders import make_batch
from tests.shared import seeded, shared
from yolo_world.head import expected_distances
from yolo_world.published import convert
from yolo_world.sparse import branch_at

OUTPUTS = ["v1-s", "v2-s", "v2-m", "v1-seg-m"]
PARAMETERS = {
    "v1-s": 13_383_480,
    "v1-m": 29_065_294,
    "v1-l": 47_553_954,
    "v1-x": 73_690_201,
    "v1-seg-m": 30_671_918,
    "v1-seg-l": 49_597_762,
    "v2-s": 12_759_864,
    "v2-m": 28_376_142,
    "v2-l": 46_832_034,
    "v2-l-clip-large": 47_260_322,
    "v2-x": 72_886_361,
    "v2-xl": 104_679_696,
}


def reference(name):
    model = convert({key: torch.from_numpy(value) for key, value in seeded().state_dict(name).items()}).build()
    arrays = np.load(shared(f"reference/outputs/{name}.npz"))
    return model, arrays, pad(torch.from_numpy(arrays["text_embeddings"]), (0, model.learned.width))


@pytest.mark.parametrize("name", PARAMETERS)
def test_every_published_layout_loads_strictly(name):
    shapes = json.loads(shared(f"reference/layouts/{name}.json").read_text())
    model = convert({key: torch.zeros(()).expand(shape) for key, shape in shapes.items()}).build()
    assert sum(parameter.numel() for parameter in model.parameters()) == PARAMETERS[name]


@pytest.mark.parametrize("name", OUTPUTS)
@torch.no_grad()
def test_outputs_unfolded_and_folded(name):
    model, expected, embeddings = reference(name)
    rgb = torch.from_numpy(seeded().image("eval", 640, 640))[None]
    unfolded = model.predictions(rgb.permute(0, 3, 1, 2) / 255, embeddings[None])

    folded = model.folded()
    vocabulary = folded.fold(embeddings[:5])  # it appends the blank itself, and drops it before the head
    maps = folded.maps(rgb.flip(3), vocabulary)
    logits = torch.cat([folded.logits(level, x, vocabulary).flatten(1, 2) for level, x in enumerate(maps)], 1)

    def everywhere(branches):
        levels = zip(branches, maps, strict=True)
        return torch.cat([branch_at(branch, x, torch.ones_like(x[:, 0], dtype=bool)) for branch, x in levels])[None]

    head = folded.head
    masks = (everywhere(head.seg_preds), head.proto_pred(maps[0])) if "seg" in name else (None, None)
    paths = [
        (unfolded.logits, unfolded.bins, unfolded.coefficients, unfolded.prototypes),
        (logits, everywhere(head.reg_preds).unflatten(2, (4, 16)), *masks),
    ]
    for (logits, bins, coefficients, prototypes), prompts in zip(paths, (6, 5), strict=True):
        np.testing.assert_allclose(logits[0], expected["logits"][:, :prompts], atol=1e-3)
        np.testing.assert_allclose(expected_distances(bins[0]), expected["distances"], atol=1e-3)
        if "seg" in name:
            np.testing.assert_allclose(coefficients[0, ::7], expected["mask_coefficients"], atol=1e-3)
            np.testing.assert_allclose(prototypes[0, :, ::4, ::4], expected["prototypes"], atol=1e-3)


@pytest.mark.parametrize("name", OUTPUTS[:3])
def test_losses_and_gradients(name):
    model, expected, embeddings = reference(name)
    pixels = np.stack([seeded().image(f"train{index}", 480, 544) for index in range(3)])
    batch = make_batch(pixels, expected["targets"], prompts=6)
    losses = model.criterion(
        model.train().predictions(batch.images().contiguous(), embeddings.expand(3, -1, -1)), batch
    )
    sum(losses.values()).backward()

    assert set(losses) == {"loss_cls", "loss_bbox", "loss_dfl"}
    for key, loss in losses.items():
        np.testing.assert_allclose(loss.item(), expected[key], rtol=5e-3, atol=1e-3)
    parameters = dict(model.named_parameters())
    keys = [key.replace("image_model.", "").replace("head_module.", "") for key in expected["gradient_keys"]]
    assert set(keys) == set(parameters)
    norms = [parameters[key].grad.norm().item() for key in keys]
    np.testing.assert_allclose(norms, expected["gradient_norms"], rtol=5e-3, atol=1e-3)
