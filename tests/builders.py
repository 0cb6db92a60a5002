"""Small models and batches for tests."""

import zlib

import numpy as np
import torch
from mmengine.registry import MODELS

from openvocab.data.batch import Batch
from openvocab.models.building import build_detector
from openvocab.text.encoders import TextEncoder


@MODELS.register_module(force=True)
class HashTextEncoder(TextEncoder):
    """A random direction for each prompt, with no tower to load."""

    def __init__(self, dim=32):
        super().__init__(["hash", str(dim)], dim, True, [])

    def _encode_in_batches(self, prompts, device=None):
        rows = np.stack([np.random.default_rng(zlib.crc32(each.encode())).normal(size=self.dim) for each in prompts])
        return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def yolo_config(version="v2", masks=False, **changes):
    return {
        "type": "YOLOWorld",
        "input_size": 128,
        "text_encoder": {"type": "HashTextEncoder"},
        "backbone": {"type": "YOLOv8CSPDarknet", "deepen_factor": 0.33, "widen_factor": 0.25},
        "neck": {"type": "RepVLPAN", "image_pooling": version == "v1"},
        "bbox_head": {"type": "YOLOWorldHead", "normalisation": "l2" if version == "v1" else "batch", "masks": masks},
    } | changes


def lively(config, seed=0):
    """Random weights whose outputs vary with the picture and the prompts, and give some high scores."""
    torch.manual_seed(seed)
    model = build_detector(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "guide_fc.weight" in name or name == "learned.weight":
                parameter.normal_(0, 0.3 if name == "learned.weight" else 2)
            elif "cls_contrasts" in name and parameter.ndim == 0:
                parameter.fill_(-4) if name.endswith("bias") else parameter.add_(1 if parameter < 0 else -0.5)
        norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1.0
        images = torch.nn.functional.interpolate(torch.rand(4, 3, 8, 8), 128)
        embeddings = torch.zeros(4, 3, model.text_encoder.dim + model.learned.width)
        embeddings[..., : model.text_encoder.dim] = torch.from_numpy(model.text_encoder.embed(["a", "b", "c"]))
        model.train().predictions(images, embeddings)
    return model.eval()


def picture(width, height, seed=0):
    """Flat rectangles, BGR."""
    random = np.random.default_rng(seed)
    image = np.full((height, width, 3), 128, np.uint8)
    for _ in range(40):
        x, y = random.integers(width), random.integers(height)
        image[y : y + random.integers(2, height // 3 + 3), x : x + random.integers(2, width // 3 + 3)] = (
            random.integers(256, size=3)
        )
    return image


def make_batch(pixels, targets, prompts, **changes):
    """pixels: (B, H, W, 3) RGB. targets: rows of picture, label and xyxy. Every picture has prompts 0, 1, ..."""
    pixels, targets = torch.as_tensor(pixels), torch.as_tensor(targets, dtype=torch.float32).reshape(-1, 6)
    count, owners = len(pixels), targets[:, 0].long()
    return Batch(
        pixels=pixels,
        colour=torch.eye(3).expand(count, 3, 3) / 255,
        boxes=targets[:, 2:],
        owners=owners,
        counts=torch.bincount(owners, minlength=count).tolist(),
        labels=targets[:, 1].long(),
        pseudo=torch.zeros(len(targets), dtype=torch.bool),
        masks=None,
        has_mask=torch.zeros(len(targets), dtype=torch.bool),
        prompt_ids=torch.arange(prompts).expand(count, -1),
        copies=torch.ones(count, prompts),
        blank=torch.zeros(count, prompts, dtype=torch.bool),
        areas=torch.zeros(count, 1, 4),
        unknown=None,
        skipped=[],
    )._replace(**changes)
