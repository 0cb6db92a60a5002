"""The box loss of section 3.2: on objectness and boxes, with no class in it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from edadet.boxes import generalized_iou, l1_distance, target_boxes
from edadet.matching import ExtraTargets, HungarianMatcher
from openvocab.loading.batch import Batch


def normalisers(batch: Batch) -> Tensor:
    """(2,) what the sums over boxes, and over boxes that have a class, are divided by."""
    counts = batch.box_counts() if batch.step_counts is None else batch.step_counts
    return counts.where(counts > 0, 1)  # not clamped: a batch's share of a step's boxes may be less than one


@dataclass(frozen=True)
class SetLoss:
    """Sums three losses over the layers, and divides them by the number of annotated boxes.

    objectness_weight, l1_weight, giou_weight: they hold for the matching too.
    extra_thr, extra_iou: the `score_thr` and `iou_thr` of `ExtraTargets`. None switches those off.
    """

    objectness_weight: float = 2.0
    l1_weight: float = 5.0
    giou_weight: float = 2.0
    extra_thr: float | None = None
    extra_iou: float = 0.1

    @property
    def matcher(self) -> HungarianMatcher:
        extra_targets = None if self.extra_thr is None else ExtraTargets(self.extra_thr, self.extra_iou)
        return HungarianMatcher(self.objectness_weight, self.l1_weight, self.giou_weight, extra_targets)

    def __call__(self, layers: Sequence[tuple[Tensor, Tensor]], batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """The losses, and (B, M) the last layer's proposal for each of `batch.padded.by_image`, or -1 for none.

        layers: each one's (B, Q) objectness logits and (B, Q, 4) boxes. Q may differ between them.
        """
        objectness, boxes = (torch.cat(column, 1) for column in zip(*layers, strict=True))
        sizes, rows = [each.shape[1] for each, _ in layers], batch.padded.by_image
        annotations = target_boxes(batch)
        matched = self.matcher(objectness, boxes, sizes, annotations, batch.padded.valid[rows])

        is_matched = matched >= 0
        columns = torch.stack([each + sum(sizes[:at]) for at, each in enumerate(matched.clamp(min=0).unbind(1))], 1)
        is_object = torch.zeros_like(objectness).scatter_add(1, columns.flatten(1), is_matched.flatten(1).float())
        predicted = boxes.gather(1, columns.flatten(1)[..., None].expand(-1, -1, 4)).view(*matched.shape, 4)
        targets = torch.cat([annotations, layers[-1][1].detach()], 1)[:, None]
        trusted = is_matched & functional.pad(~batch.padded.pseudo[rows], (0, sizes[-1]), value=True)[:, None]
        totals = {
            "loss_objectness": self.objectness_weight * sigmoid_focal_loss(objectness, is_object, reduction="sum"),
            "loss_bbox": self.l1_weight * (l1_distance(predicted, targets) * trusted).sum(),
            "loss_giou": self.giou_weight * ((1 - generalized_iou(predicted, targets)) * trusted).sum(),
        }
        count = normalisers(batch)[0]
        return {name: total / count for name, total in totals.items()}, matched[:, -1, : rows.shape[1]]
