"""The box loss of section 3.2: on objectness and boxes, with no class in it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_iou, sigmoid_focal_loss

from edadet.boxes import corners, generalized_iou, l1_distance, target_boxes
from edadet.matching import ExtraTargets, HungarianMatcher
from edadet.stock_parts import StockCosts, build_loss, learns_iou, uses_sigmoid
from openvocab.errors import UserError
from openvocab.loading.batch import Batch


def normalisers(batch: Batch) -> Tensor:
    """Give (2,) what the sums over boxes, and over boxes that have a class, are divided by."""
    counts = batch.box_counts() if batch.step_counts is None else batch.step_counts
    return counts.where(counts > 0, 1)  # not clamped: a batch's share of a step's boxes may be less than one


class _Pairs(NamedTuple):
    """Each of T targets beside its proposal in each of L layers, for B images.

    columns: (B, L, T) the proposal's index among those of all layers.
    predicted: (B, L, T, 4) its box.
    targets: (B, L, T, 4).
    is_matched: (B, L, T) whether the target has a proposal at all.
    trains_box: (B, L, T) whether it has, and is no pseudo-label.
    """

    columns: Tensor
    predicted: Tensor
    targets: Tensor
    is_matched: Tensor
    trains_box: Tensor


class SetLoss(nn.Module):
    """Sums three losses over the layers, and divides them by the number of annotated boxes.

    objectness_weight, l1_weight, giou_weight: of the built-in losses and match costs. The defaults are 2, 5 and 2.
    extra_thr, extra_iou: the `score_thr` and `iou_thr` of `ExtraTargets`. An `extra_thr` of None switches those off.
    assigner: the config of MMDetection's `HungarianAssigner`, whose `match_costs` replace the built-in ones.
    loss_objectness: the config of a sigmoid classification loss, in place of the focal loss.
    loss_bbox: that of a loss on centres and sizes in fractions of the image, in place of the L1 loss.
    loss_iou: that of a loss on xyxy boxes in pixels, in place of the GIoU loss.
    """

    def __init__(
        self,
        objectness_weight: float | None = None,
        l1_weight: float | None = None,
        giou_weight: float | None = None,
        extra_thr: float | None = None,
        extra_iou: float = 0.1,
        assigner: dict[str, Any] | None = None,
        loss_objectness: dict[str, Any] | None = None,
        loss_bbox: dict[str, Any] | None = None,
        loss_iou: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        weights: dict[str, Any] = {}
        for key, weight, loss in (
            ("objectness_weight", objectness_weight, loss_objectness),
            ("l1_weight", l1_weight, loss_bbox),
            ("giou_weight", giou_weight, loss_iou),
        ):
            if weight is None:
                continue
            if assigner and loss:
                raise UserError(f"`{key}` has no effect beside `assigner` and {loss['type']}. Set their own weights.")
            weights[key] = weight
        self.matcher = HungarianMatcher(
            **weights,
            extra_targets=None if extra_thr is None else ExtraTargets(extra_thr, extra_iou),
            stock_costs=None if assigner is None else StockCosts(assigner),
        )
        self.loss_objectness = build_loss("loss_objectness", loss_objectness)
        self.loss_bbox, self.loss_iou = build_loss("loss_bbox", loss_bbox), build_loss("loss_iou", loss_iou)
        if self.loss_objectness and not uses_sigmoid(self.loss_objectness):
            raise UserError("Objectness is one logit, so `loss_objectness` needs use_sigmoid=True.")

    def forward(self, layers: Sequence[tuple[Tensor, Tensor]], batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Give the losses, and (B, M) the last layer's proposal for each of `batch.padded.by_image`, or -1 for none.

        layers: each one's (B, Q) objectness logits and (B, Q, 4) boxes. Q may differ between them.
        """
        objectness, boxes = (torch.cat(column, 1) for column in zip(*layers, strict=True))
        sizes, rows = [each.shape[1] for each, _ in layers], batch.padded.by_image
        annotations, image_size = target_boxes(batch), batch.pixels.shape[1]
        matched = self.matcher(objectness, boxes, sizes, annotations, batch.padded.valid[rows], image_size)

        is_matched = matched >= 0
        columns = torch.stack([each + sum(sizes[:at]) for at, each in enumerate(matched.clamp(min=0).unbind(1))], 1)
        predicted = boxes.gather(1, columns.flatten(1)[..., None].expand(-1, -1, 4)).view(*matched.shape, 4)
        targets = torch.cat([annotations, layers[-1][1].detach()], 1)[:, None].expand_as(predicted)
        trains_box = is_matched & functional.pad(~batch.padded.pseudo[rows], (0, sizes[-1]), value=True)[:, None]
        pairs, count = _Pairs(columns, predicted, targets, is_matched, trains_box), normalisers(batch)[0]
        losses = {
            "loss_objectness": self._objectness_loss(objectness, pairs, count),
            "loss_bbox": self._box_loss(pairs, count),
            "loss_iou" if self.loss_iou else "loss_giou": self._iou_loss(pairs, image_size, count),
        }
        return losses, matched[:, -1, : rows.shape[1]]

    def _objectness_loss(self, objectness: Tensor, pairs: _Pairs, count: Tensor) -> Tensor:
        scores = pairs.is_matched.float()
        if self.loss_objectness and learns_iou(self.loss_objectness):
            iou = box_iou(corners(pairs.predicted.detach())[..., None, :], corners(pairs.targets)[..., None, :])
            scores = iou[..., 0, 0].where(pairs.is_matched, 0)
        wanted = torch.zeros_like(objectness).scatter_add(1, pairs.columns.flatten(1), scores.flatten(1))
        if self.loss_objectness:
            return self.loss_objectness(objectness.reshape(-1, 1), wanted.reshape(-1, 1), avg_factor=count)
        return self.matcher.objectness_weight * sigmoid_focal_loss(objectness, wanted, reduction="sum") / count

    def _box_loss(self, pairs: _Pairs, count: Tensor) -> Tensor:
        if self.loss_bbox:
            return self.loss_bbox(pairs.predicted[pairs.trains_box], pairs.targets[pairs.trains_box], avg_factor=count)
        return self.matcher.l1_weight * (l1_distance(pairs.predicted, pairs.targets) * pairs.trains_box).sum() / count

    def _iou_loss(self, pairs: _Pairs, image_size: int, count: Tensor) -> Tensor:
        if self.loss_iou:
            in_pixels = (corners(each[pairs.trains_box]) * image_size for each in (pairs.predicted, pairs.targets))
            return self.loss_iou(*in_pixels, avg_factor=count)
        total = ((1 - generalized_iou(pairs.predicted, pairs.targets)) * pairs.trains_box).sum()
        return self.matcher.giou_weight * total / count
