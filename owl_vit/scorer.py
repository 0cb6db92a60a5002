"""The image side of OWL-ViT and OWLv2, which have one architecture: a ViT whose every patch gives a box."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from mmengine.registry import MODELS
from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert

from openvocab.loading.batch import Batch
from owl_vit.loss import detection_losses


@dataclass(frozen=True)
class Architecture:
    """The sizes of the ViT, under their names in transformers. The defaults are those of B/32."""

    image_size: int = 768
    patch_size: int = 32
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5


def box_priors(rows: int, columns: int, device: torch.device) -> Tensor:
    """Give the (rows, columns, 4) logits of each patch's cxcywh box, which is centred on its bottom right corner."""
    y, x = (torch.arange(1, count + 1, device=device) / count for count in (rows, columns))
    x, y = torch.meshgrid(x, y, indexing="xy")
    boxes = torch.stack([x, y, torch.full_like(x, 1 / columns), torch.full_like(x, 1 / rows)], 2)
    return torch.log(boxes + 1e-4) - torch.log(1 - boxes + 1e-4)


@MODELS.register_module()
class OwlVitScorer(nn.Module):
    """A `BoxScorer`. On an input of another size than `image_size`, the position embeddings are interpolated.

    Its features are "patch_tokens" (B, Q, hidden_size), "regions" (B, Q, D), the unit embeddings that prompts are
    compared with, and "box_offsets" (B, rows, columns, 4).

    text_width: D, the width of the text embeddings.
    architecture: the fields of `Architecture`.
    """

    offset_gain = 0.5

    def __init__(self, text_width: int = 512, **architecture: Any) -> None:
        # Every model's loading imports this file, and transformers takes seconds.
        from transformers import OwlViTConfig
        from transformers.models.owlvit import modeling_owlvit as parts

        super().__init__()
        self.architecture = Architecture(**architecture)
        config = OwlViTConfig(vision_config=asdict(self.architecture), text_config={"hidden_size": text_width})
        vision = config.vision_config
        vision._attn_implementation = "sdpa"
        self.embeddings, self.encoder = parts.OwlViTVisionEmbeddings(vision), parts.OwlViTEncoder(vision)
        self.pre_layernorm, self.post_layernorm, self.layer_norm = (
            nn.LayerNorm(vision.hidden_size, vision.layer_norm_eps) for _ in range(3)
        )
        self.class_head = parts.OwlViTClassPredictionHead(config)
        self.box_head = parts.OwlViTBoxPredictionHead(config)
        self.mean: Tensor
        self.std: Tensor
        self.register_buffer("mean", torch.tensor(OPENAI_DATASET_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(OPENAI_DATASET_STD).view(3, 1, 1), persistent=False)

    def set_precision(self, dtype: torch.dtype) -> None:
        """Set the ViT's. The heads stay in float32."""
        self.embeddings.patch_embedding.to(dtype)
        self.encoder.to(dtype)

    def extract_features(self, images: Tensor) -> dict[str, Tensor]:
        height, width = map(int, images.shape[2:])
        dtype, patch = self.embeddings.patch_embedding.weight.dtype, self.architecture.patch_size
        is_resized = (height, width) != (self.architecture.image_size,) * 2
        tokens = self.embeddings(((images - self.mean) / self.std).to(dtype), interpolate_pos_encoding=is_resized)
        tokens = self.encoder(self.pre_layernorm(tokens).to(dtype)).last_hidden_state
        with torch.autocast(images.device.type, enabled=False):
            tokens = self.post_layernorm(tokens.float())
            patches = self.layer_norm(tokens[:, 1:] * tokens[:, :1])
            regions = self.class_head.dense0(patches)
            return {
                "patch_tokens": patches,
                "regions": regions / (regions.norm(dim=2, keepdim=True) + 1e-6),
                "box_offsets": self.box_head(patches).reshape(-1, height // patch, width // patch, 4),
            }

    def boxes(self, features: dict[str, Tensor]) -> Tensor:
        offsets = features["box_offsets"]
        priors = box_priors(int(offsets.shape[1]), int(offsets.shape[2]), offsets.device)
        return box_convert((offsets + priors).sigmoid().flatten(1, 2), "cxcywh", "xyxy")

    def logits(self, features: dict[str, Tensor], embeddings: Tensor) -> Tensor:
        # The shift and the scale are no features, which a backend may compute in bf16: that would bias every score.
        with torch.autocast(embeddings.device.type, enabled=False):
            shift = self.class_head.logit_shift(features["patch_tokens"])
            scale = functional.elu(self.class_head.logit_scale(features["patch_tokens"])) + 1
            return (features["regions"] @ embeddings.transpose(1, 2) + shift) * scale

    def losses(self, logits: Tensor, boxes: Tensor, batch: Batch) -> dict[str, Tensor]:
        return detection_losses(logits, boxes, batch)
