"""What the classifiers of proposals share: from features in CLIP's space to class scores, and their loss."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from edadet.pooling import kth_best
from edadet.proposals import Proposals
from edadet.stock_parts import uses_sigmoid

if TYPE_CHECKING:
    from edadet.dense_clip import ImageTower

_LEAST_LOG = -60.0  # far smaller scores would be denormal, which some processors compute very slowly
_MOST_PROBABILITY = 1 - 1e-6  # at 1, its logit would be infinite


class Classes(NamedTuple):
    """A linear classifier of P classes for each of B images, or for all if B is 1.

    weight: (B, P, D). The logit of a unit feature f is `weight` · f + `bias`.
    bias: (B, P).
    extension: (B, P, E) weights on the features of added heads.
    """

    weight: Tensor
    bias: Tensor
    extension: Tensor


def view_logits(view: Tensor, classes: Classes, added: Tensor | None) -> Tensor:
    """Give the (B, P, h · w) logits of a (B, D, h, w) view, with those of the added heads' (B, E, h, w) features."""
    logits = classes.weight @ view.flatten(2) + classes.bias[..., None]
    return logits if added is None else logits + classes.extension @ added.flatten(2)


def synonym_surplus(log_probabilities: Tensor, synonyms: Tensor) -> Tensor:
    """Give (B, 1, N) the share of a softmax that is held by prompts other than the best of their class.

    Taking it out of the denominator leaves each class one term there, so that its synonyms do not compete.

    log_probabilities: (B, G, S, N) of the prompts in `synonyms`, at N places.
    synonyms: (G, S) from `synonym_table`.
    """
    probabilities = as_probabilities(log_probabilities) * (synonyms >= 0)[..., None]
    return (probabilities.sum(2) - probabilities.amax(2)).sum(1, keepdim=True)


def as_probabilities(logarithms: Tensor) -> Tensor:
    """Exponentiate, and round negligible results up."""
    return logarithms.clamp(min=_LEAST_LOG).exp()


class Semantics(NamedTuple):
    """A batch's features in CLIP's space.

    views: (B, D, h, w) unit features from each source. The first is the finest.
    losses: those that need no labels.
    """

    views: list[Tensor]
    losses: dict[str, Tensor]


class Classifier(nn.Module):
    """Scores proposals against the prompts. By default a view has a row for each proposal, and one column.

    temperature: τ of Eq. 3.
    labels: how many of its best classes a proposal is reported with.
    """

    uses_clip = False
    view_weights: Sequence[float] = (1.0,)

    def __init__(self, temperature: float = 0.01, labels: int = 1) -> None:
        super().__init__()
        self.temperature, self.labels = temperature, labels

    def semantics(self, images: Tensor, proposals: Proposals, clip: "ImageTower | None") -> Semantics:
        """Compute the features that are compared with the prompts.

        images: (B, 3, H, W) RGB in [0, 1].
        clip: CLIP's image tower, if `uses_clip`.
        """
        raise NotImplementedError

    def has_class_map(self) -> bool:
        """Whether `log_map` is laid out as the image is."""
        return False

    def log_map(
        self,
        views: Sequence[Tensor],
        classes: Classes,
        added: Tensor | None = None,
        log_sums: Sequence[Tensor] | None = None,
        synonyms: Tensor | None = None,
    ) -> Tensor:
        """Give the logarithm of Eq. 4, as (B, P, h, w): the geometric mean of each view's softmax (Eq. 3).

        added: (B, E, h, w) features of added heads, at the first view's size.
        log_sums: for each view, (B, 1, h · w) the log of the softmax's denominator, if `classes` are only some of all.
        synonyms: (G, S) from `synonym_table`. Of these prompts, only each class's best is in the denominator.
        """
        total = None
        for index, (view, weight) in enumerate(zip(views, self.view_weights, strict=True)):
            logits = view_logits(view, classes, added if index == 0 else None)
            log_softmax = logits.log_softmax(1) if log_sums is None else logits - log_sums[index]
            if synonyms is not None:
                surplus = synonym_surplus(log_softmax[:, synonyms.clamp(min=0)], synonyms)
                log_softmax = log_softmax - (1 - surplus).log()
            log_map = weight * log_softmax.view(view.shape[0], -1, view.shape[2], view.shape[3])
            if total is None:
                total = log_map
            else:
                total = total + functional.interpolate(log_map, total.shape[2:], mode="bilinear")
        assert total is not None
        return total

    def log_total(self, log_map: Tensor, boxes: Tensor, images: Tensor, proposals: Tensor) -> Tensor:
        """Give (N,) the logarithm of N proposals' scores, summed over the classes in `log_map`.

        log_map: (B, P, h, w), or some of its classes.
        boxes: (N, 4) xyxy, as fractions of the image.
        images, proposals: (N,) each one's index in B and in Q.
        """
        by_proposal = log_map.logsumexp(1).flatten()
        return by_proposal.gather(0, images * log_map.shape[2] + proposals)

    def log_scores(self, log_map: Tensor, boxes: Tensor, images: Tensor, proposals: Tensor) -> Tensor:
        """Give (N, P) the logarithms of the scores that `log_total` sums."""
        return log_map[images, :, proposals, 0]

    def _log_label_scores(
        self, log_map: Tensor, boxes: Tensor, images: Tensor, proposals: Tensor, labels: Tensor
    ) -> Tensor:
        own_maps = log_map.flatten(0, 1).index_select(0, images * log_map.shape[1] + labels)[:, None]
        return self.log_total(own_maps, boxes, torch.arange(len(labels), device=labels.device), proposals)

    def cross_entropy(
        self, log_map: Tensor, boxes: Tensor, images: Tensor, proposals: Tensor, labels: Tensor
    ) -> Tensor:
        """Give the (N,) losses for the (N,) labels, with each proposal's scores normalised. See `log_total`."""
        own = self._log_label_scores(log_map, boxes, images, proposals, labels)
        return self.log_total(log_map, boxes, images, proposals) - own

    def loss_inputs(
        self, loss: nn.Module, log_map: Tensor, boxes: Tensor, images: Tensor, proposals: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Give one of MMDetection's classification losses its (N, P) logits and its targets. See `cross_entropy`.

        Whether the loss applies a softmax or a sigmoid to the logits, it gets the proposal's normalised scores.
        """
        # The label's score is pooled alone, so that it keeps its gradient however small it is.
        own = self._log_label_scores(log_map, boxes, images, proposals, labels)
        log_scores = self.log_scores(log_map, boxes, images, proposals)
        log_probabilities = log_scores.scatter(1, labels[:, None], own[:, None]).log_softmax(1)
        if not uses_sigmoid(loss):
            return log_probabilities, labels
        logits = log_probabilities - torch.log1p(-log_probabilities.exp().clamp(max=_MOST_PROBABILITY))
        return logits, torch.zeros_like(logits).scatter(1, labels[:, None], 1)

    def scores(self, maps: Tensor, boxes: Tensor, floors: Tensor | None) -> Tensor:
        """Give (B, Q, P) class scores from the (B, P, h, w) maps and the (B, Q, 4) xyxy boxes.

        floors: (B, Q, 1). A score may be given as 0 if it is below its floor, or is not among its box's best `labels`.
            With None, all are computed, in fixed shapes.
        """
        return maps[..., 0].transpose(1, 2)

    def detection_scores(self, log_map: Tensor, boxes: Tensor, objectness: Tensor, score_thr: Tensor | None) -> Tensor:
        """Give (B, Q, P) objectness times class score for each proposal's best `labels` classes, and -1 elsewhere.

        objectness: (B, Q) from 0 to 1.
        score_thr: scores below this need not be exact. With None, all are, and no shape depends on the data.
        """
        objectness = objectness[..., None]
        floors = None if score_thr is None else score_thr / objectness.clamp(min=1e-12)
        scores = self.scores(as_probabilities(log_map), boxes, floors) * objectness
        return scores.masked_fill(scores < kth_best(scores, self.labels), -1)


def unit(features: Tensor) -> Tensor:
    """Scale features to unit length along axis 1, in float32."""
    with torch.autocast(features.device.type, enabled=False):
        return functional.normalize(features.float(), dim=1)
