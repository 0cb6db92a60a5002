"""What the classifiers of proposals share: from features in CLIP's space to class scores, and their loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from edadet.pooling import kth_best
from edadet.proposals import Proposals

_LEAST_LOG = -60.0  # far smaller scores would be denormal, which some processors compute very slowly


class Classes(NamedTuple):
    """P for each of B images, or for all if B is 1. The logit of a unit feature f is `weight` · f + `bias`.

    weight: (B, P, D). bias: (B, P). extension: (B, P, E) weights on the features of added heads.
    """

    weight: Tensor
    bias: Tensor
    extension: Tensor


class Semantics(NamedTuple):
    """views: (B, D, h, w) unit features from each source. The first is the finest.
    losses: those that need no labels.
    """

    views: list[Tensor]
    losses: dict[str, Tensor]


class Classifier(nn.Module):
    """By default a view has a row for each proposal, and one column.

    temperature: τ of Eq. 3.
    labels: how many of its best classes a proposal is reported with.
    """

    uses_clip = False
    view_weights: Sequence[float] = (1.0,)

    def __init__(self, temperature: float = 0.01, labels: int = 1) -> None:
        super().__init__()
        self.temperature, self.labels = temperature, labels

    def semantics(self, images: Tensor, proposals: Proposals, clip: Any) -> Semantics:
        """clip: a `DenseClip`, if `uses_clip`."""
        raise NotImplementedError

    def log_map(self, views: Sequence[Tensor], classes: Classes, added: Tensor | None = None) -> Tensor:
        """The logarithm of Eq. 4, as (B, P, h, w): the geometric mean of each view's softmax (Eq. 3).

        added: (B, E, h, w) features of added heads, at the first view's size.
        """
        total = None
        for view, weight in zip(views, self.view_weights, strict=True):
            logits = classes.weight @ view.flatten(2) + classes.bias[..., None]
            if added is not None and total is None:
                logits = logits + classes.extension @ added.flatten(2)
            log_map = weight * logits.log_softmax(1).view(view.shape[0], -1, view.shape[2], view.shape[3])
            total = (
                log_map if total is None else total + functional.interpolate(log_map, total.shape[2:], mode="bilinear")
            )
        assert total is not None
        return total

    def log_total(self, log_map: Tensor, boxes: Tensor, images: Tensor, proposals: Tensor) -> Tensor:
        """(N,) the logarithm of N proposals' scores, summed over the classes in `log_map`.

        log_map: (B, P, h, w), or some of its classes.
        boxes: (N, 4) xyxy, as fractions of the image.
        images, proposals: (N,) each one's index in B and in Q.
        """
        by_proposal = log_map.logsumexp(1).flatten()
        return by_proposal.gather(0, images * log_map.shape[2] + proposals)

    def cross_entropy(
        self, log_map: Tensor, boxes: Tensor, images: Tensor, proposals: Tensor, labels: Tensor
    ) -> Tensor:
        """(N,) for the (N,) labels, with each proposal's scores normalised to a sum of 1. See `log_total`."""
        own_maps = log_map.flatten(0, 1).index_select(0, images * log_map.shape[1] + labels)[:, None]
        own = self.log_total(own_maps, boxes, torch.arange(len(labels), device=labels.device), proposals)
        return self.log_total(log_map, boxes, images, proposals) - own

    def scores(self, maps: Tensor, boxes: Tensor, floors: Tensor | None) -> Tensor:
        """(B, Q, P) from the (B, P, h, w) maps and the (B, Q, 4) xyxy boxes.

        floors: (B, Q, 1). A score may be given as 0 if it is below its floor, or is not among its box's best `labels`.
            With None, all are computed, in fixed shapes.
        """
        return maps[..., 0].transpose(1, 2)

    def detection_scores(self, log_map: Tensor, boxes: Tensor, objectness: Tensor, score_thr: Tensor | None) -> Tensor:
        """(B, Q, P) objectness times class score for each proposal's best `labels` classes, and -1 for the others.

        objectness: (B, Q) from 0 to 1.
        score_thr: scores below this need not be exact. With None, all are, and no shape depends on the data.
        """
        objectness = objectness[..., None]
        floors = None if score_thr is None else score_thr / objectness.clamp(min=1e-12)
        scores = self.scores(log_map.clamp(min=_LEAST_LOG).exp(), boxes, floors) * objectness
        return scores.masked_fill(scores < kth_best(scores, self.labels), -1)


def unit(features: Tensor) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return functional.normalize(features.float(), dim=1)
