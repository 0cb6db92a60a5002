import cv2
import numpy as np
import pytest
import torch
import torchvision
from pycocotools import mask as rle
from torch.nn import functional

from openvocab.inference.backend import Backend
from openvocab.inference.candidates import Candidates, select
from openvocab.inference.letterbox import Letterbox
from openvocab.inference.masks import decode_masks


@pytest.mark.parametrize("seed", range(20))
def test_a_box_follows_its_pixels_into_the_letterbox_and_back(seed):
    random = np.random.default_rng(seed)
    width, height = random.integers(100, 1500, 2).tolist()
    box = (np.array([width, height] * 2) * random.uniform([0, 0, 0.6, 0.6], [0.4, 0.4, 1, 1])).astype(int)
    image = np.zeros((height, width, 3), np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = 255
    letterbox = Letterbox.fit(image, 320, square=seed % 2)
    canvas = letterbox.apply(image)
    assert max(canvas.shape) == 320
    assert canvas.shape[0] % 32 == canvas.shape[1] % 32 == 0
    x, y, w, h = cv2.boundingRect((canvas[..., 0] > 127).astype(np.uint8))
    np.testing.assert_allclose(letterbox.to_canvas(box), [[x, y, x + w, y + h]], atol=0.6)
    np.testing.assert_allclose(letterbox.to_original(letterbox.to_canvas(box)), [box], atol=1e-3)


@pytest.mark.parametrize(("count", "limit"), [(1, 5), (300, 1000), (20_000, 10), (20_000, 300), (200_000, 300)])
def test_selection_equals_nms_on_all_of_the_best_30000(count, limit):
    random = np.random.default_rng(count)
    corners = random.uniform(-20, 40, (count, 2))
    boxes = np.concatenate([corners, corners + random.uniform(30, 60, (count, 2))], 1).astype(np.float32)
    scores, labels = (random.permutation(count) + 1).astype(np.float32) / count, random.integers(3, size=count)
    found = select(Candidates(np.arange(count), labels, scores, boxes), Backend().suppress, 0.7, limit)
    best = np.argsort(-scores)[:30_000]
    kept = torchvision.ops.batched_nms(*(torch.from_numpy(each[best]) for each in (boxes + 20, scores, labels)), 0.7)
    assert found.images.tolist() == best[kept.numpy()][:limit].tolist()


@pytest.mark.parametrize("size", [(1280, 720), (333, 500), (50, 90)])
def test_masks_equal_upsampling_the_whole_and_cropping(size):
    random = np.random.default_rng(0)
    letterbox = Letterbox.fit(np.empty((*size[::-1], 3)), 256, square=True)
    prototypes = functional.interpolate(torch.randn(1, 8, 12, 12), 64, mode="bicubic")[0].numpy()
    coefficients = random.normal(size=(4, 8)).astype(np.float32)
    boxes = np.float32([[0, 0, 1, 1], [0.1, 0.33, 0.5, 0.9], [0.5, 0.5, 0.5, 0.6], [1, 1, 1, 1]]) * (size * 2)
    found = decode_masks(coefficients, prototypes, boxes, letterbox)

    ys, xs = np.mgrid[: size[1], : size[0]] + 0.5
    grid = torch.from_numpy((np.stack([xs, ys], 2) * letterbox.zoom + letterbox.offset) / 128 - 1).float()
    chances = torch.from_numpy(np.einsum("nc,chw->nhw", coefficients, prototypes)).sigmoid()
    whole = functional.grid_sample(chances[None], grid[None], padding_mode="border", align_corners=False)[0].numpy()
    for mask, chance, (x1, y1, x2, y2) in zip(found.to_coco_rle(), whole, boxes, strict=True):
        expected = (chance > 0.5) & (xs >= x1) & (xs < x2) & (ys >= y1) & (ys < y2)
        assert (rle.decode(mask) == expected)[np.abs(chance - 0.5) > 0.02].all()
