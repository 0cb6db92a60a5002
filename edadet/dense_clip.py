"""CLIP's image encoder at any input size, with a feature for each patch (Eq. 2)."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from mmengine.registry import MODELS
from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from edadet.classifier import unit
from openvocab.errors import UserError
from openvocab.text.towers import load_clip


class ClipFeatures(NamedTuple):
    """CLIP's image features, as unit vectors.

    dense: (B, D, h, w) of patches that attended only to themselves.
    whole: (B, D) of the image.
    """

    dense: Tensor
    whole: Tensor


ImageTower = Callable[[Tensor], ClipFeatures]  # from (B, 3, H, W) RGB in [0, 1]


class FrozenTower:
    """Builds an image tower on first use. It is no part of a model's state, and the model's copies share it.

    config: the tower's.
    width: that of the text embeddings which its features are compared with.
    """

    def __init__(self, config: dict[str, Any], width: int) -> None:
        self.config, self.width = config, width
        self._tower: nn.Module | None = None

    def __deepcopy__(self, memo: dict[int, object]) -> "FrozenTower":
        return self

    def on(self, device: torch.device) -> nn.Module:
        """Give the tower, on `device`."""
        if self._tower is None:
            tower = MODELS.build(self.config)
            if (width := tower(torch.zeros(1, 3, 64, 64)).whole.shape[1]) != self.width:
                raise UserError(
                    f"`model.clip` has a width of {width}, and `model.text_encoder` of {self.width}. "
                    "They must be the two towers of one model."
                )
            self._tower = tower.to(memory_format=torch.channels_last)
        if next(self._tower.parameters()).device != device:
            self._tower.to(device)
        return self._tower


def zoomed(images: Tensor, zoom: float, step: int) -> Tensor:
    """Resize (B, 3, H, W) images by about `zoom`, to sides that are multiples of `step`."""

    def resized(side: int | Tensor) -> int:
        if isinstance(side, Tensor):  # in a trace, which then holds for any side
            return cast(int, (side * zoom / step).round().clamp(min=1).long() * step)
        return max(1, round(side * zoom / step)) * step

    return functional.interpolate(images, list(map(resized, images.shape[2:])), mode="bilinear")


def resized_positions(table: Tensor, height: int, width: int) -> Tensor:
    """Resize a table of positional embeddings, the class token's and a square grid, to (1 + height · width, C)."""
    side = round(int(table.shape[0] - 1) ** 0.5)
    grid = table[1:].transpose(0, 1).reshape(1, -1, side, side)
    grid = functional.interpolate(grid, (height, width), mode="bicubic")
    return torch.cat([table[:1], grid[0].flatten(1).transpose(0, 1)])


class DenseClip(nn.Module):
    """Runs a frozen CLIP image tower at any size, and keeps a feature for each patch.

    visual: open_clip's image tower.
    positions: whether a ResNet's patches get their positional embedding.
    zoom: images are resized by this first.
    """

    def __init__(self, visual: ModifiedResNet | VisionTransformer, positions: bool = False, zoom: float = 1.0) -> None:
        super().__init__()
        if not isinstance(visual, ModifiedResNet | VisionTransformer):
            raise UserError("Dense CLIP needs one of open_clip's own ResNet or ViT image towers.")
        self.visual, self.positions, self.zoom = visual.eval().requires_grad_(False), positions, zoom
        self.mean: Tensor
        self.deviation: Tensor
        self.register_buffer("mean", torch.tensor(OPENAI_DATASET_MEAN)[:, None, None])
        self.register_buffer("deviation", torch.tensor(OPENAI_DATASET_STD)[:, None, None])

    def forward(self, images: Tensor) -> ClipFeatures:
        """Encode (B, 3, H, W) RGB in [0, 1]."""
        is_resnet = isinstance(self.visual, ModifiedResNet)
        if self.zoom != 1:
            images = zoomed(images, self.zoom, 32 if is_resnet else self.visual.patch_size[0])
        images = ((images - self.mean) / self.deviation).to(self.visual.conv1.weight.dtype)
        return ClipFeatures(*map(unit, self._resnet(images) if is_resnet else self._vit(images)))

    def _resnet(self, images: Tensor) -> tuple[Tensor, Tensor]:
        net, pool = self.visual, self.visual.attnpool
        trunk = net.layer4(net.layer3(net.layer2(net.layer1(net.stem(images)))))
        patches = trunk.flatten(2).transpose(1, 2)
        positions = resized_positions(pool.positional_embedding, *trunk.shape[2:])
        # Under a diagonal mask the attention weights are 1, which leaves the value and output projections.
        dense = pool.c_proj(pool.v_proj(patches + positions[1:] if self.positions else patches))
        return _as_map(dense, trunk), self.attention_pool(patches, positions)

    def attention_pool(self, patches: Tensor, positions: Tensor) -> Tensor:
        """Apply a ResNet's real pooling layer, from (N, patches, C) to (N, D).

        It has one query, so the key and value projections are applied to that and to the pooled token alone.
        """
        pool, width = self.visual.attnpool, int(patches.shape[2])
        tokens = torch.cat([patches.mean(1, keepdim=True), patches], 1) + positions
        keys, values = (each.weight.view(pool.num_heads, -1, width) for each in (pool.k_proj, pool.v_proj))
        query = pool.q_proj(tokens[:, 0]).view(-1, pool.num_heads, width // pool.num_heads).transpose(0, 1)
        logits = (query @ keys).transpose(0, 1) @ tokens.transpose(1, 2) * (width // pool.num_heads) ** -0.5
        pooled = (logits.softmax(2) @ tokens).transpose(0, 1) @ values.transpose(1, 2)
        return pool.c_proj(pooled.transpose(0, 1).flatten(1) + pool.v_proj.bias)

    def _vit(self, images: Tensor) -> tuple[Tensor, Tensor]:
        net = self.visual
        *blocks, last = net.transformer.resblocks
        grid = net.conv1(images)
        tokens = torch.cat([net.class_embedding.expand(grid.shape[0], 1, -1), grid.flatten(2).transpose(1, 2)], 1)
        tokens = net.ln_pre(tokens + resized_positions(net.positional_embedding, *grid.shape[2:]))
        for block in blocks:
            tokens = block(tokens)
        normed, attention = last.ln_1(tokens), last.attn
        values = functional.linear(
            normed[:, 1:], attention.in_proj_weight.chunk(3)[2], attention.in_proj_bias.chunk(3)[2]
        )
        tokens = tokens + last.ls_1(
            torch.cat([last.attention(normed[:, :1], normed, normed), attention.out_proj(values)], 1)
        )
        features = net.ln_post(tokens + last.ls_2(last.mlp(last.ln_2(tokens)))) @ net.proj
        return _as_map(features[:, 1:], grid), features[:, 0]


@MODELS.register_module()
class OpenClipDense(DenseClip):
    """The `DenseClip` of a pretrained open_clip model.

    name, pretrained: as for `ClipTextEncoder`.
    kwargs: see `DenseClip`.
    """

    def __init__(self, name: str = "RN50-quickgelu", pretrained: str | None = "openai", **kwargs: Any) -> None:
        super().__init__(load_clip(name, pretrained).visual, **kwargs)


def _as_map(patches: Tensor, like: Tensor) -> Tensor:
    return patches.transpose(1, 2).reshape(like.shape[0], -1, like.shape[2], like.shape[3])
