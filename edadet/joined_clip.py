"""Several CLIP models as one. Their unit embeddings are laid end to end, so a cosine is the mean of theirs."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional

from edadet.dense_clip import ClipFeatures
from openvocab.text.encoders import TextEncoder
from openvocab.text.towers import ClipTower


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), 1) / len(parts) ** 0.5


@MODELS.register_module()
class JoinedDenseClip(nn.Module):
    """towers: their configs, with the finest map first."""

    def __init__(self, towers: Sequence[dict[str, Any]]) -> None:
        super().__init__()
        self.towers = nn.ModuleList(map(MODELS.build, towers))

    def forward(self, images: Tensor) -> ClipFeatures:
        (finest, *others), wholes = zip(*(tower(images) for tower in self.towers), strict=True)
        resized = [functional.interpolate(each, finest.shape[2:], mode="bilinear") for each in others]
        return ClipFeatures(_joined([finest, *resized]), _joined(wholes))


class _JoinedTower(nn.Module):
    def __init__(self, towers: Sequence[ClipTower]) -> None:
        super().__init__()
        self.towers, self.tokenizer = nn.ModuleList(towers), towers[0].tokenizer

    def forward(self, tokens: Tensor) -> Tensor:
        return _joined([functional.normalize(tower(tokens)) for tower in self.towers])


@MODELS.register_module()
class JoinedClipTextEncoder(TextEncoder):
    """names: open_clip architectures that share a tokenizer. dim: the sum of their widths."""

    def __init__(self, names: Sequence[str], pretrained: str, dim: int, templates: Sequence[str] = ("{}",)) -> None:
        super().__init__([*names, pretrained], dim, True, templates)

    def build_tower(self, pretrained: bool) -> nn.Module:
        return _JoinedTower([ClipTower(name, self.source[-1] if pretrained else None) for name in self.source[:-1]])
