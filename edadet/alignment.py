"""Early dense alignment (section 3.3): every place gets class scores, and a proposal pools those in its box."""

from collections.abc import Sequence
from typing import Any

from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional

from edadet.backbone import STRIDES
from edadet.classifier import Classifier, Semantics, unit
from edadet.dense_clip import ImageTower
from edadet.pooling import TopKPooling
from edadet.proposals import Proposals, Proposer
from openvocab.errors import UserError


def global_alignment_loss(local: Tensor, whole: Tensor) -> Tensor:
    """Compute Eq. 6, the L1 distance of the pooled map from CLIP's image feature, between unit vectors.

    local: (B, D, h, w).
    whole: (B, D) from CLIP.
    """
    return (unit(local.float().mean((2, 3))) - unit(whole)).abs().sum(1).mean()


def dense_alignment_loss(local: Tensor, dense: Tensor) -> Tensor:
    """Compute our addition to the paper: Eq. 6's distance at every place, from CLIP's feature of that place.

    local: (B, D, h, w) unit features.
    dense: (B, D, h', w') CLIP's. Each is compared with the mean of the features that it covers.
    """
    pooled = functional.adaptive_avg_pool2d(local, (dense.shape[2], dense.shape[3]))
    return (unit(pooled) - dense).abs().sum(1).mean()


class EarlyFeatures(nn.Module):
    """F(I) of Eq. 3: some of the backbone's stages, projected, summed at one stride and mapped to CLIP's width.

    channels: of the backbone's four stages.
    stages: which of conv2_x to conv5_x are fused, as numbers from 2 to 5. Deeper ones are upsampled, which is a
        feature pyramid's top-down path.
    hidden: the channels of their sum.
    width: CLIP's.
    stride: of the sum: 8, 16 or 32.
    """

    def __init__(
        self, channels: Sequence[int], stages: Sequence[int], hidden: int, width: int, stride: int = 8
    ) -> None:
        super().__init__()
        if stride not in STRIDES[1:] or not stages or not set(stages) <= {2, 3, 4, 5}:
            raise UserError(f"`stages` are from 2 to 5, and `stride` is 8, 16 or 32. They are {stages} and {stride}.")
        self.indices, self.level = [stage - 2 for stage in stages], STRIDES.index(stride)
        self.projections = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels[index], hidden, 1, bias=False), nn.GroupNorm(hidden // 8, hidden))
            for index in self.indices
        )
        self.widen = nn.Conv2d(hidden, width, 1)

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        """Map the backbone's four stages to (B, width, H / stride, W / stride)."""
        size, parts = stages[self.level].shape[2:], []
        for index, project in zip(self.indices, self.projections, strict=True):
            x = project(functional.avg_pool2d(stages[index], max(1, int(stages[index].shape[2]) // int(size[0]))))
            parts.append(functional.interpolate(x, size, mode="bilinear") if index > self.level else x)
        return self.widen(sum(parts[1:], parts[0]).relu())


@MODELS.register_module()
class DenseClassifier(Classifier):
    """Gives every place of the image class scores, and pools them within each proposal.

    proposer, text_width: given by the detector. With a `clip_weight` of 1, the proposer may be None.
    stages, hidden, stride: see `EarlyFeatures`.
    clip_weight: λ of Eq. 4. At 1 there is nothing to train.
    global_weight: that of Eq. 6 in the loss.
    dense_weight: that of `dense_alignment_loss`, which is not in the paper.
    bins, top: see `TopKPooling`.
    """

    def __init__(
        self,
        proposer: Proposer | None,
        text_width: int,
        stages: Sequence[int] = (2, 3),
        hidden: int = 256,
        stride: int = 8,
        clip_weight: float = 0.25,
        global_weight: float = 0.5,
        dense_weight: float = 0.0,
        bins: int = 14,
        top: int = 144,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not 0 <= clip_weight <= 1:
            raise UserError(f"`clip_weight` is {clip_weight}. It is CLIP's share of a score, from 0 to 1.")
        if dense_weight and clip_weight == 1:
            raise UserError("`dense_weight` trains a map that a `clip_weight` of 1 leaves out. Set it to 0.")
        self.early = None
        if clip_weight < 1:
            assert proposer is not None
            self.early = EarlyFeatures(proposer.channels, stages, hidden, text_width, stride)
        self.clip_weight, self.global_weight, self.dense_weight = clip_weight, global_weight, dense_weight
        self.view_weights = [weight for weight in (1 - clip_weight, clip_weight) if weight]
        self.pooling = TopKPooling(bins, top)

    @property
    def uses_clip(self) -> bool:  # type: ignore[override]
        return bool(self.clip_weight or (self.training and (self.global_weight or self.dense_weight)))

    def semantics(self, images: Tensor, proposals: Proposals, clip: ImageTower | None) -> Semantics:
        features = clip(images) if clip and self.uses_clip else None
        views = [features.dense] if features and self.clip_weight else []
        losses = {}
        if self.early is not None:
            local = self.early(proposals.stages)
            views.insert(0, unit(local))
            if features and self.training and self.global_weight:
                losses["loss_global"] = self.global_weight * global_alignment_loss(local, features.whole)
            if features and self.training and self.dense_weight:
                losses["loss_dense"] = self.dense_weight * dense_alignment_loss(views[0], features.dense)
        return Semantics(views, losses)

    def has_class_map(self) -> bool:
        return True

    def log_scores(self, log_map: Tensor, boxes: Tensor, images: Tensor, proposals: Tensor) -> Tensor:
        return self.pooling.log_scores(log_map, boxes, images)

    def log_total(self, log_map: Tensor, boxes: Tensor, images: Tensor, proposals: Tensor) -> Tensor:
        return self.pooling.log_total(log_map, boxes, images)

    def scores(self, maps: Tensor, boxes: Tensor, floors: Tensor | None) -> Tensor:
        if floors is None:
            return self.pooling.all_scores(maps, boxes)
        return self.pooling.best_scores(maps, boxes, floors, self.labels)
