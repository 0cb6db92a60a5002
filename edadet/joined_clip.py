"""Several CLIP models as one. Their unit embeddings are laid end to end, so a cosine is the mean of theirs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional

from edadet.dense_clip import ClipFeatures
from openvocab.errors import UserError
from openvocab.text.base_tower import TextTower
from openvocab.text.encoders import TextEncoder, checked_width, clip_variant
from openvocab.text.tokenizer import Tokenizer
from openvocab.text.towers import ClipTower, clip_config


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), 1) / len(parts) ** 0.5


@MODELS.register_module()
class JoinedDenseClip(nn.Module):
    """Joins the features of several image towers.

    towers: their configs, with the finest map first.
    """

    def __init__(self, towers: Sequence[dict[str, Any]]) -> None:
        super().__init__()
        self.towers = nn.ModuleList(map(MODELS.build, towers))

    def forward(self, images: Tensor) -> ClipFeatures:
        """Encode (B, 3, H, W) RGB in [0, 1]. The dense features have the first tower's size."""
        (finest, *others), wholes = zip(*(tower(images) for tower in self.towers), strict=True)
        resized = [functional.interpolate(each, finest.shape[2:], mode="bilinear") for each in others]
        return ClipFeatures(_joined([finest, *resized]), _joined(wholes))


class _JoinedTower(TextTower):
    def __init__(self, towers: Sequence[ClipTower]) -> None:
        super().__init__()
        self.towers, self.traceable = nn.ModuleList(towers), all(each.traceable for each in towers)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        first, *others = (each.tokenizer for each in self.towers.children() if isinstance(each, TextTower))
        if any(each != first for each in others):
            raise UserError("The joined text towers tokenize or pad differently. Name towers of one family.")
        return first

    def forward(self, tokens: Tensor) -> Tensor:
        return _joined([functional.normalize(tower(tokens)) for tower in self.towers])


@MODELS.register_module()
class JoinedClipTextEncoder(TextEncoder):
    """Joins the embeddings of several frozen text towers.

    names: open_clip architectures that share a tokenizer.
    pretrained: the tag of their weights.
    dim: the sum of their widths. It need not be given.
    templates: see `TextEncoder`.
    """

    def __init__(
        self, names: Sequence[str], pretrained: str, dim: int | None = None, templates: Sequence[str] = ("{}",)
    ) -> None:
        width = checked_width(dim, sum(clip_config(name)["embed_dim"] for name in names))
        super().__init__([*names, pretrained], width, True, templates, clip_variant(names))

    def build_tower(self, pretrained: bool) -> TextTower:
        *names, tag = self.source
        return _JoinedTower([ClipTower(name, tag, load_weights=pretrained) for name in names])
