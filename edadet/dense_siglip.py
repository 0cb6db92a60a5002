"""SigLIP's image encoder at any input size, with a feature for each patch (Eq. 2)."""

from typing import TYPE_CHECKING

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional

from edadet.classifier import unit
from edadet.dense_clip import ClipFeatures, zoomed
from openvocab.errors import UserError
from openvocab.text.transformers_towers import load_config, loading

if TYPE_CHECKING:
    from transformers import SiglipVisionModel


class DenseSiglip(nn.Module):
    """Runs a frozen SigLIP image tower at any size, and keeps a feature for each patch.

    visual: transformers' image tower, with its pooling head.
    zoom: images are resized by this first.
    """

    def __init__(self, visual: "SiglipVisionModel", zoom: float = 1.0) -> None:
        super().__init__()
        self.visual, self.zoom = visual.eval().requires_grad_(False), zoom

    def forward(self, images: Tensor) -> ClipFeatures:
        """Encode (B, 3, H, W) RGB in [0, 1]."""
        net, head = self.visual, self.visual.head
        images = zoomed(images, self.zoom, net.config.patch_size)
        grid = net.embeddings.patch_embedding((2 * images - 1).to(net.dtype))
        height, width = map(int, grid.shape[2:])
        tokens = (grid + self._positions(height, width)).flatten(2).transpose(1, 2)
        tokens = net.post_layernorm(net.encoder(inputs_embeds=tokens).last_hidden_state)
        # The head's query attends to one patch alone, which leaves the value and output projections.
        attention = head.attention
        values = functional.linear(tokens, attention.in_proj_weight.chunk(3)[2], attention.in_proj_bias.chunk(3)[2])
        pooled = attention.out_proj(values)
        dense = pooled + head.mlp(head.layernorm(pooled))
        return ClipFeatures(unit(dense.transpose(1, 2).unflatten(2, (height, width))), unit(head(tokens)))

    def _positions(self, height: int, width: int) -> Tensor:
        """Resize the positional embeddings to (1, C, height, width)."""
        table, config = self.visual.embeddings.position_embedding.weight, self.visual.config
        side = config.image_size // config.patch_size
        grid = table.transpose(0, 1).reshape(1, -1, side, side)
        return functional.interpolate(grid.float(), (height, width), mode="bicubic").to(table.dtype)


@MODELS.register_module()
class TransformersDenseSiglip(DenseSiglip):
    """The `DenseSiglip` of a pretrained SigLIP, or of a SigLIP 2 with a fixed resolution.

    name: a model on the Hugging Face hub, or a local folder.
    zoom: see `DenseSiglip`.
    """

    def __init__(self, name: str, zoom: float = 1.0) -> None:
        from transformers import SiglipVisionModel

        if (kind := load_config(name).model_type) != "siglip":
            raise UserError(f"{name} is a {kind} model. Name a SigLIP, or a SigLIP 2 that is not NaFlex.")
        with loading(name, "image model") as source:
            visual, report = SiglipVisionModel.from_pretrained(
                source, attn_implementation="sdpa", dtype=torch.float32, output_loading_info=True
            )
        if report["missing_keys"]:
            raise UserError(f"The weights of {name} lack parts of its image tower. Give a complete model.")
        super().__init__(visual, zoom)
