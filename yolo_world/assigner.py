"""Task-aligned assignment, equal to MMYOLO's, on a flat list of boxes: no padding and no host synchronisation."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from mmengine.registry import TASK_UTILS
from torch import Tensor

from openvocab import compat  # noqa: F401
from openvocab.data.batch import Batch

# isort: split
from mmyolo.models.losses import bbox_overlaps

_PAIRS_A_CHUNK = {"cpu": 1 << 17}
_PAIRS_ELSEWHERE = 1 << 22


class Positives(NamedTuple):
    """Each of the G boxes claims K anchors. All fields are (G, K).

    anchors: the anchor's index in its picture.
    objects: the box that the anchor is trained on: the claimant, or the best overlap if several claim it.
    shares: 1 / the number of claims on the anchor, so that it counts once; 0 if it is outside the claimant.
    targets: the score that it should have.
    """

    anchors: Tensor
    objects: Tensor
    shares: Tensor
    targets: Tensor


def complete_iou(boxes: Tensor, others: Tensor) -> Tensor:
    return bbox_overlaps(boxes, others, iou_mode="ciou", bbox_format="xyxy")


@TASK_UTILS.register_module()
@dataclass(frozen=True)
class FlatTaskAlignedAssigner:
    """A box claims the `topk` anchors inside it that have the best score ** alpha · CIoU ** beta."""

    topk: int = 10
    alpha: float = 0.5
    beta: float = 6.0
    eps: float = 1e-9

    @torch.no_grad()
    def __call__(self, boxes: Tensor, logits: Tensor, points: Tensor, batch: Batch) -> Positives:
        """boxes: (B, A, 4) and logits: (B, A, P) as predicted at the (A, 2) points."""
        budget = _PAIRS_A_CHUNK.get(boxes.device.type, _PAIRS_ELSEWHERE)
        claimants = torch.arange(len(batch.boxes), device=boxes.device)
        chunks = claimants.split(max(1, budget // max(len(points), self.topk * max(batch.counts))))
        claims = [self._claim(boxes, logits, points, batch, rows) for rows in chunks]
        anchors, inside, best_overlapping = (torch.cat(parts) for parts in zip(*claims, strict=True))

        pictures = batch.owners[:, None]
        counts = boxes.new_zeros(boxes.shape[:2]).flatten()
        places = pictures * len(points) + anchors
        counts = counts.index_add_(0, places.flatten(), inside.flatten().float())[places]
        objects = torch.where(counts > 1, best_overlapping, claimants[:, None])
        overlaps = complete_iou(boxes[pictures, anchors], batch.boxes[objects]).clamp(min=0) * inside
        alignment = self._alignment(logits[pictures, anchors, batch.labels[objects]], overlaps)

        def best_of_object(values: Tensor) -> Tensor:
            best = values.new_zeros(len(claimants))
            return best.scatter_reduce_(0, objects.flatten(), values.flatten(), "amax")[objects]

        targets = alignment * best_of_object(overlaps) / (best_of_object(alignment) + self.eps)
        return Positives(anchors, objects, inside * (batch.labels[objects] >= 0) / counts.clamp(min=1), targets)

    def _alignment(self, logits: Tensor, overlaps: Tensor) -> Tensor:
        return logits.sigmoid() ** self.alpha * overlaps**self.beta

    def _claim(
        self, boxes: Tensor, logits: Tensor, points: Tensor, batch: Batch, rows: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For some boxes: their anchors, whether each is inside, and the box of the picture that overlaps it best."""
        pictures, targets = batch.owners[rows], batch.boxes[rows, None]
        (x, y), (left, top, right, bottom) = points.T, targets.unbind(2)
        inside = (x > left) & (x < right) & (y > top) & (y < bottom)
        overlaps = complete_iou(boxes[pictures], targets).clamp(min=0)
        anchors = (self._alignment(logits[pictures, :, batch.labels[rows]], overlaps) * inside).topk(self.topk).indices

        first, end = (torch.searchsorted(batch.owners, pictures, right=right)[:, None] for right in (False, True))
        rivals = (first + torch.arange(max(1, *batch.counts), device=rows.device)).minimum(end - 1)
        overlaps = complete_iou(boxes[pictures[:, None], anchors][:, :, None], batch.boxes[rivals][:, None])
        return anchors, inside.gather(1, anchors), rivals.gather(1, overlaps.clamp(min=0).argmax(2))
