"""Task-aligned assignment, equal to MMYOLO's, on a flat list of boxes and with no host synchronisation."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from mmengine.registry import TASK_UTILS
from torch import Tensor

from openvocab import compat  # noqa: F401
from openvocab.loading.batch import PaddedBoxes

# isort: split
from mmyolo.models.losses import bbox_overlaps

_PAIRS_PER_CHUNK = {"cpu": 1 << 17}
_PAIRS_ELSEWHERE = 1 << 23


class Positives(NamedTuple):
    """The positive anchors: each of the N rows of `PaddedBoxes` claims K of them. All fields are (N, K).

    anchors: the anchor's index in its image.
    gt_inds: the row that the anchor is trained on: the one that claims it, or the best overlap if several do.
    weights: 1 / the number of claims on the anchor, so that it counts once; 0 if it is outside the claiming box.
    targets: the score that it should have.
    """

    anchors: Tensor
    gt_inds: Tensor
    weights: Tensor
    targets: Tensor


class Assigner(Protocol):
    """Chooses the anchors that are trained on each box."""

    def __call__(self, boxes: Tensor, logits: Tensor, anchors: Tensor, gts: PaddedBoxes) -> Positives:
        """Assign the anchors of a batch, without gradients.

        boxes: (B, A, 4) the predicted xyxy, in input pixels.
        logits: (B, A, P) for each image's prompts.
        anchors: (A, 3) x and y of the cell's centre, and its stride.
        gts: the ground truth.
        """


def complete_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Give the (...) CIoU of two sets of (..., 4) xyxy boxes, which broadcast."""
    return bbox_overlaps(boxes, others, iou_mode="ciou", bbox_format="xyxy")


@TASK_UTILS.register_module()
@dataclass(frozen=True)
class FlatTaskAlignedAssigner:
    """Lets each box claim the `topk` anchors inside it that have the best score ** alpha · CIoU ** beta."""

    topk: int = 10
    alpha: float = 0.5
    beta: float = 6.0
    eps: float = 1e-9

    @torch.no_grad()
    def __call__(self, boxes: Tensor, logits: Tensor, anchors: Tensor, gts: PaddedBoxes) -> Positives:
        points = anchors[:, :2]
        budget = _PAIRS_PER_CHUNK.get(boxes.device.type, _PAIRS_ELSEWHERE)
        candidate_gts = torch.arange(len(gts.boxes), device=boxes.device)
        chunks = candidate_gts.split(max(1, budget // max(len(points), self.topk * gts.by_image.shape[1])))
        coordinates = boxes.mT.contiguous()  # each coordinate's values side by side, which vectorises
        claims = [self._claim(coordinates, logits, points, gts, rows) for rows in chunks]
        anchor_inds, inside, best_overlapping = (torch.cat(parts) for parts in zip(*claims, strict=True))

        images = gts.owners[:, None]
        counts = boxes.new_zeros(boxes.shape[:2]).flatten()
        places = images * len(points) + anchor_inds
        counts = counts.index_add_(0, places.flatten(), inside.flatten().float())[places]
        gt_inds = torch.where(counts > 1, best_overlapping, candidate_gts[:, None])
        overlaps = complete_iou(boxes[images, anchor_inds], gts.boxes[gt_inds]).clamp(min=0) * inside
        alignment = self._alignment(logits[images, anchor_inds, gts.labels[gt_inds]], overlaps)

        def best_of_each_gt(values: Tensor) -> Tensor:
            best = values.new_zeros(len(candidate_gts))
            return best.scatter_reduce_(0, gt_inds.flatten(), values.flatten(), "amax")[gt_inds]

        targets = alignment * best_of_each_gt(overlaps) / (best_of_each_gt(alignment) + self.eps)
        return Positives(anchor_inds, gt_inds, inside * (gts.labels[gt_inds] >= 0) / counts.clamp(min=1), targets)

    def _alignment(self, logits: Tensor, overlaps: Tensor) -> Tensor:
        return logits.sigmoid() ** self.alpha * overlaps**self.beta

    def _claim(
        self, coordinates: Tensor, logits: Tensor, points: Tensor, gts: PaddedBoxes, rows: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Give some rows' anchors, whether each is inside, and the row of the image that overlaps it best.

        coordinates: (B, 4, A) the predicted boxes.
        """
        images, targets = gts.owners[rows], gts.boxes[rows, None]
        predicted = coordinates.index_select(0, images).mT
        (x, y), (left, top, right, bottom) = points.T.contiguous(), targets.unbind(2)
        inside = (x > left) & (x < right) & (y > top) & (y < bottom)
        overlaps = complete_iou(predicted, targets).clamp(min=0)
        anchor_inds = (self._alignment(logits[images, :, gts.labels[rows]], overlaps) * inside).topk(self.topk).indices

        competing_gts = gts.by_image[images]
        claimed = predicted.take_along_dim(anchor_inds[..., None], 1)
        overlaps = complete_iou(claimed[:, :, None], gts.boxes[competing_gts][:, None])
        return anchor_inds, inside.gather(1, anchor_inds), competing_gts.gather(1, overlaps.clamp(min=0).argmax(2))
