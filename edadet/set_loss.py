"""The box loss of section 3.2: bipartite matching on objectness and boxes, with no class in it."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, box_iou, generalized_box_iou, generalized_box_iou_loss, nms, sigmoid_focal_loss

from openvocab.data.batch import Batch

_DUPLICATE_IOU = 0.5


def corners(boxes: Tensor) -> Tensor:
    """From centre and size to xyxy."""
    return box_convert(boxes, "cxcywh", "xyxy")


def target_boxes(batch: Batch) -> tuple[Tensor, ...]:
    """Each picture's, as centre and size in fractions of it."""
    return box_convert(batch.boxes / batch.pixels.shape[1], "xyxy", "cxcywh").split(batch.counts)


@dataclass(frozen=True)
class SetLoss:
    """The weights hold for the matching too.

    extra_thr, extra_iou: an unmatched proposal with more objectness than the one, and less overlap with every
        annotation than the other, becomes a target itself. None switches that off.
    """

    objectness_weight: float = 2.0
    l1_weight: float = 5.0
    giou_weight: float = 2.0
    extra_thr: float | None = None
    extra_iou: float = 0.1

    def __call__(self, layers: list[tuple[Tensor, Tensor]], batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """layers: each one's (B, Q) objectness logits and (B, Q, 4) boxes.

        Gives the losses, and for each of the batch's boxes its proposal in the last layer, or -1 if none was left.
        """
        totals, matched = torch.zeros(3, device=batch.boxes.device), []
        count = 0
        for picture, (targets, pseudo) in enumerate(
            zip(target_boxes(batch), batch.pseudo.split(batch.counts), strict=True)
        ):
            own = [(objectness[picture], boxes[picture]) for objectness, boxes in layers]
            extra = self.extra_targets(*own[-1], targets)
            trusted = torch.cat([~pseudo, pseudo.new_ones(len(extra))])
            targets = torch.cat([targets, extra])
            for objectness, boxes in own:
                proposals, objects = self.match(objectness, boxes, targets)
                totals = totals + self._losses(
                    objectness, boxes[proposals], proposals, targets[objects], trusted[objects]
                )
            matched.append(objects.new_full((len(targets),), -1).index_put((objects,), proposals)[: len(pseudo)])
            count += len(targets)
        losses = dict(zip(("loss_objectness", "loss_bbox", "loss_giou"), totals / max(1, count), strict=True))
        return losses, torch.cat(matched)

    @torch.no_grad()
    def match(self, objectness: Tensor, boxes: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The indices of the proposals and of the targets that are paired at the least cost."""
        as_object, as_nothing = (sigmoid_focal_loss(objectness, torch.full_like(objectness, each)) for each in (1, 0))
        costs = (
            self.objectness_weight * (as_object - as_nothing)[:, None]
            + self.l1_weight * torch.cdist(boxes, targets, p=1)
            - self.giou_weight * generalized_box_iou(corners(boxes), corners(targets))
        )
        # A step that has overflowed must reach the optimizer, which skips it.
        pairs = torch.from_numpy(np.stack(linear_sum_assignment(costs.nan_to_num(0, 0, 0).cpu()))).to(boxes.device)
        return pairs[0], pairs[1]

    @torch.no_grad()
    def extra_targets(self, objectness: Tensor, boxes: Tensor, targets: Tensor) -> Tensor:
        if self.extra_thr is None:
            return boxes[:0].detach()
        free = (box_iou(corners(boxes), corners(targets)) < self.extra_iou).all(1)
        free[self.match(objectness, boxes, targets)[0]] = False
        chosen = free & (objectness.sigmoid() > self.extra_thr)
        return boxes[chosen][nms(corners(boxes[chosen]), objectness[chosen], _DUPLICATE_IOU)]

    def _losses(self, objectness: Tensor, boxes: Tensor, proposals: Tensor, targets: Tensor, trusted: Tensor) -> Tensor:
        is_object = torch.zeros_like(objectness).index_fill(0, proposals, 1)
        return torch.stack(
            [
                self.objectness_weight * sigmoid_focal_loss(objectness, is_object, reduction="sum"),
                self.l1_weight * ((boxes - targets).abs().sum(1) * trusted).sum(),
                self.giou_weight * (generalized_box_iou_loss(corners(boxes), corners(targets)) * trusted).sum(),
            ]
        )
