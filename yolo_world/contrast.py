"""The text-contrastive classifier (Eq. 1), arranged so that the text side folds into one matrix."""

import math
from typing import Any, NamedTuple

import torch
from mmcv.cnn import build_norm_layer
from torch import Tensor, nn
from torch.nn import functional

from openvocab.errors import UserError
from openvocab.models.sync_batch_norm import SumOverRanks, SyncBatchNorm, update_running_statistics

_INITIAL_LOG_SCALES = {"l2": math.log(1 / 0.07), "batch": -1.0, None: 0.0}


def by_cell(x: Tensor) -> Tensor:
    """List a (B, C, H, W) map's cells, as (B, H · W, C)."""
    # With `flatten(2).mT`, one image's gradient gets strides that the CPU's BatchNorm misreads.
    return x.permute(0, 2, 3, 1).flatten(1, 2)


class TextMap(NamedTuple):
    """Takes a prompt's embedding to a linear classifier on K features.

    matrix: (D, K). vector: (D,) and constant: () make the classifier's bias.
    """

    matrix: Tensor
    vector: Tensor
    constant: Tensor

    def classifier(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """Give the (..., P, K) weights and the (..., P) biases for (..., P, D) embeddings."""
        return text @ self.matrix, text @ self.vector + self.constant


class TextContrast(nn.Module):
    """logit = exp(logit_scale) · ⟨normalise(W h + b), text⟩ + bias, for one level's hidden features h.

    text_width: D, the width of the embeddings.
    normalisation: "l2" (v1), "batch" (v2) or None.
    stride: the level's, which sets the initial bias.
    norm_cfg: of the BatchNorm.
    """

    def __init__(self, text_width: int, normalisation: str | None, stride: int, norm_cfg: dict[str, Any]) -> None:
        super().__init__()
        if normalisation not in _INITIAL_LOG_SCALES:
            raise UserError(f"The head's `normalisation` is {normalisation!r}. Use 'l2', 'batch' or None.")
        self.unit_length = normalisation == "l2"
        self.norm = build_norm_layer(norm_cfg, text_width)[1] if normalisation == "batch" else None
        self.logit_scale = nn.Parameter(torch.tensor(_INITIAL_LOG_SCALES[normalisation]))
        self.bias = nn.Parameter(torch.tensor(math.log(5 / 80 / (640 / stride) ** 2)))

    def forward(self, hidden: Tensor, embedding: nn.Conv2d) -> tuple[Tensor, TextMap]:
        """Give (B, H · W, K) features, and the map from a prompt to its classifier on them.

        hidden: (B, C, H, W).
        embedding: the convolution that holds W and b.
        """
        if self.unit_length:
            features = functional.normalize(by_cell(embedding(hidden)).float(), dim=2)
            return features, self._unit_map(torch.eye(features.shape[2], device=hidden.device))
        features = by_cell(hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            return features, self._linear_map(embedding, features)

    def folded(self, embedding: nn.Conv2d) -> tuple[nn.Conv2d | None, TextMap]:
        """Give the convolution whose normalised output is the features, or None if they are h itself, and their map."""
        if not self.unit_length:
            return None, self._linear_map(embedding, None)
        # With [W b] = Q R, the embedding is Q R [h; 1], and Q changes no length.
        assert embedding.bias is not None
        q, r = torch.linalg.qr(torch.cat([embedding.weight.flatten(1), embedding.bias[:, None]], 1).double())
        narrow = nn.Conv2d(embedding.in_channels, len(r), 1, device=r.device)
        narrow.load_state_dict({"weight": r[:, :-1, None, None], "bias": r[:, -1]})
        return narrow, self._unit_map(q.float())

    def _unit_map(self, basis: Tensor) -> TextMap:
        return TextMap(basis * self.logit_scale.exp(), torch.zeros_like(basis[:, 0]), self.bias)

    def _linear_map(self, embedding: nn.Conv2d, features: Tensor | None) -> TextMap:
        assert embedding.bias is not None
        weight, bias, norm = embedding.weight.flatten(1), embedding.bias, self.norm
        if norm is not None:
            mean, variance = norm.running_mean, norm.running_var
            if norm.training and features is not None:
                mean, variance = _batch_statistics(norm, weight, bias, features.flatten(0, 1).float())
            gain = norm.weight * (variance + norm.eps).rsqrt()
            weight, bias = weight * gain[:, None], (bias - mean) * gain + norm.bias
        scale = self.logit_scale.exp()
        return TextMap(weight * scale, bias * scale, self.bias)


def _batch_statistics(
    norm: nn.BatchNorm2d | nn.SyncBatchNorm, weight: Tensor, bias: Tensor, features: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the mean and variance of W h + b, from those of h, so that the wide embedding is never formed."""
    synchronised = isinstance(norm, SyncBatchNorm | nn.SyncBatchNorm) and torch.distributed.is_initialized()
    count = len(features) * (torch.distributed.get_world_size() if synchronised else 1)

    def batch_mean(total: Tensor) -> Tensor:
        return (SumOverRanks.apply(total) if synchronised else total) / count

    centre = batch_mean(features.sum(0))
    centred = features - centre
    mean, variance = weight @ centre + bias, (weight @ batch_mean(centred.T @ centred) * weight).sum(1).clamp(min=0)
    update_running_statistics(norm, mean, variance, count)
    return mean, variance
