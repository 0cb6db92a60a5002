"""Small models and batches for tests."""

import zlib

import numpy as np
import torch
from mmengine.registry import MODELS
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import VisionTransformer

from edadet.dense_clip import DenseClip
from openvocab.files import CONFIGS
from openvocab.loading.batch import Batch
from openvocab.models.building import build_detector
from openvocab.models.model_file import SavedModel
from openvocab.text.encoders import TextEncoder


@MODELS.register_module(force=True)
class HashTextEncoder(TextEncoder):
    """A random direction for each prompt, with no tower to load."""

    def __init__(self, dim=32):
        super().__init__(["hash", str(dim)], dim, True, [])

    def encode(self, prompts, device=None):
        rows = np.stack([np.random.default_rng(zlib.crc32(each.encode())).normal(size=self.dim) for each in prompts])
        return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def yolo_config(version="v2", masks=False, **changes):
    return {
        "type": "YOLOWorld",
        "input_size": 128,
        "text_encoder": {"type": "HashTextEncoder"},
        "backbone": {"type": "YOLOv8CSPDarknet", "deepen_factor": 0.33, "widen_factor": 0.25},
        "neck": {"type": "RepVLPAN", "image_pooling": version == "v1"},
        "bbox_head": {"type": "YOLOWorldHead", "normalisation": "l2" if version == "v1" else "batch"},
        "masks": masks,
    } | changes


@MODELS.register_module(force=True)
class RandomDenseClip(DenseClip):
    """A small image tower with weights that are the same every time."""

    def __init__(self, vit=False, dim=32, **options):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            if vit:
                visual = VisionTransformer(64, 16, width=32, layers=2, heads=4, mlp_ratio=2, output_dim=dim)
            else:
                visual = ModifiedResNet((1, 1, 1, 1), dim, heads=4, image_size=64, width=8)
        super().__init__(visual, **options)


TINY_BACKBONE = {"type": "TimmStages", "name": "resnet10t", "pretrained": False}
TINY_DETR = {"queries": 10, "width": 64, "hidden": 64, "encoder_layers": 1}


def edadet_config(classifier=None, **changes):
    return {
        "type": "EdaDet",
        "input_size": 128,
        "text_encoder": {"type": "HashTextEncoder"},
        "clip": {"type": "RandomDenseClip"},
        "proposer": {"type": "DeformableProposer", "backbone": TINY_BACKBONE, "decoder_layers": 3, **TINY_DETR},
        "classifier": classifier or {"type": "DenseClassifier", "hidden": 16, "temperature": 0.1},
        "background": {},
    } | changes


def lively(config, seed=0):
    """Random weights whose outputs vary with the image and the prompts, and give some high scores."""
    torch.manual_seed(seed)
    model = build_detector(config)
    with torch.no_grad():
        if config["type"] == "EdaDet":
            model.proposer.detr.level_embed.normal_()  # MMDetection leaves it as it finds the memory
            return model.eval()
        for name, parameter in model.named_parameters():
            if "guide_fc.weight" in name or name == "learned.weight":
                parameter.normal_(0, 0.3 if name == "learned.weight" else 2)
            elif name.endswith("bn.weight"):
                parameter.fill_(0.4)  # at 1, rounding errors grow with every layer
        for norm in model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 1.0
        images = (
            torch.from_numpy(np.stack([random_image(128, 128, each) for each in range(4)])).permute(0, 3, 1, 2) / 255
        )
        text = torch.from_numpy(model.text_encoder.embed(["cat", "dog", "red bus"]))
        embeddings = torch.nn.functional.pad(text, (0, model.learned.width)).expand(4, -1, -1)
        levels = model.train().predictions(images, embeddings).logits.split([256, 64, 16], 1)
        for contrast, logits in zip(model.bbox_head.cls_contrasts, levels, strict=True):
            contrast.logit_scale -= logits.std().log()
            contrast.bias.copy_((contrast.bias - logits.mean()) / logits.std() - 2)
    return model.eval()


def random_image(width, height, seed=0):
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
    """pixels: (B, H, W, 3) RGB. targets: rows of image, label and xyxy. Every image has prompts 0, 1, ..."""
    pixels, targets = torch.as_tensor(pixels), torch.as_tensor(targets, dtype=torch.float32).reshape(-1, 6)
    count, owners = len(pixels), targets[:, 0].long()
    return (
        Batch(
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
            prompt_weights=torch.ones(count, prompts),
            blank=torch.zeros(count, prompts, dtype=torch.bool),
            tile_boxes=torch.zeros(count, 1, 4),
            ignore_mask=None,
            skipped=[],
        )
        ._replace(**changes)
        .pad()
    )


def save_lively(path, config, classes=("cat", "dog", "red bus")):
    SavedModel(config, lively(config).state_dict(), list(classes), list(classes)).write(path)
    return path


def write_config(folder, shapes, extra="", base="yolo_world/quickstart.py"):
    """A config that trains for two epochs of six steps in a few seconds."""
    path = folder / "tiny.py"
    path.write_text(
        f"""
_base_ = {str(CONFIGS / base)!r}
custom_imports = dict(imports=["tests.builders"])
model = dict(input_size=64, text_encoder=dict(_delete_=True, type="HashTextEncoder"))
train_dataloader = dict(
    dataset=dict(annotations={str(shapes / "train.json")!r}),
    batch_size=2,
    total_batch_size=4,
    augmentation=dict(mosaic_off_epochs=1),
)
val_dataloader = test_dataloader = dict(dataset=dict(annotations={str(shapes / "val.json")!r}))
train_cfg = dict(max_epochs=2)
optim_wrapper = dict(precision="fp32")
log_level = "WARNING"
{extra}
"""
    )
    return path


def assert_same_detections(found, expected, pixels=0.5, score=1e-3, subset=False):
    """The same set, in any order among nearly equal scores."""
    assert len(found) > 0
    assert subset or len(found) == len(expected)
    same = (
        (found.class_id[:, None] == expected.class_id)
        & (np.abs(found.xyxy[:, None] - expected.xyxy).max(2) <= pixels)
        & (np.abs(found.confidence[:, None] - expected.confidence) <= score)
    )
    assert subset or same.any(0).all()
    assert same.any(1).all()
