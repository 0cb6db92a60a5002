"""Bipartite matching of targets with proposals (section 3.2), for all layers and images from one transfer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_iou, nms, sigmoid_focal_loss

from edadet.boxes import corners, generalized_iou, l1_distance
from edadet.stock_parts import StockCosts
from openvocab.transfer import upload

_DUPLICATE_IOU = 0.5


@dataclass(frozen=True)
class ExtraTargets:
    """Makes targets of unmatched proposals that look like objects which nobody annotated.

    score_thr: such a proposal has more objectness than this.
    iou_thr: it overlaps every annotation less than this.
    """

    score_thr: float
    iou_thr: float = 0.1

    def __call__(self, objectness: Tensor, boxes: Tensor, targets: Tensor, matched: Tensor) -> Tensor:
        """Give the indices of those among one image's proposals.

        objectness: (Q,) logits. boxes: (Q, 4).
        targets: (T, 4) the annotations. matched: (T,) each one's proposal, or -1.
        """
        free = (box_iou(corners(boxes), corners(targets)) < self.iou_thr).all(1)
        free[matched[matched >= 0]] = False
        chosen = (free & (objectness.sigmoid() > self.score_thr)).nonzero()[:, 0]
        return chosen[nms(corners(boxes[chosen]), objectness[chosen], _DUPLICATE_IOU)]


@dataclass(frozen=True)
class HungarianMatcher:
    """Pairs each target with one proposal of each layer, at the least total cost.

    objectness_weight, l1_weight, giou_weight: those of the cost's three terms.
    extra_targets: chooses further targets among the last layer's proposals. None for none.
    stock_costs: replaces the three terms. None keeps them.
    """

    objectness_weight: float = 2.0
    l1_weight: float = 5.0
    giou_weight: float = 2.0
    extra_targets: ExtraTargets | None = None
    stock_costs: StockCosts | None = None

    @torch.no_grad()
    def __call__(
        self,
        objectness: Tensor,
        boxes: Tensor,
        layer_sizes: Sequence[int],
        targets: Tensor,
        valid: Tensor,
        image_size: int,
    ) -> Tensor:
        """Give (B, L, M + Q) each target's proposal within each layer, or -1 for none. It waits for the device once.

        The M annotations come first. The last layer's Q boxes follow, matched only if they are extra targets.

        objectness: (B, S) logits, and boxes: (B, S, 4), of all L layers end to end.
        layer_sizes: the number of proposals in each layer.
        targets: (B, M, 4), and valid: (B, M) whether each is a box. Padding comes last.
        image_size: the side of the square images, in pixels.
        """
        costs = self.costs(objectness, boxes, targets, image_size)
        on_host = _download(costs, objectness, boxes, targets, valid.sum(1))
        matched = [self._match_image(list(layer_sizes), image_size, *image) for image in zip(*on_host, strict=True)]
        return upload(torch.stack(matched), boxes.device)

    def costs(self, objectness: Tensor, boxes: Tensor, targets: Tensor, image_size: int) -> Tensor:
        """Give the (..., T, Q) cost of each pair of a target and a proposal.

        objectness: (..., Q) logits.
        boxes, targets: (..., Q, 4) and (..., T, 4) centres and sizes, as fractions of the image.
        image_size: its side, in pixels.
        """
        if self.stock_costs:
            costs = self.stock_costs(objectness, boxes, targets, image_size)
        else:
            costs = self._built_in_costs(objectness, boxes, targets)
        return costs.nan_to_num(0, 0, 0)  # a step that has overflowed must reach the optimizer, which skips it

    def _built_in_costs(self, objectness: Tensor, boxes: Tensor, targets: Tensor) -> Tensor:
        as_object, as_nothing = (sigmoid_focal_loss(objectness, torch.full_like(objectness, each)) for each in (1, 0))
        pairs = boxes[..., None, :, :], targets[..., None, :]
        return (
            self.objectness_weight * (as_object - as_nothing)[..., None, :]
            + self.l1_weight * l1_distance(*pairs)
            - self.giou_weight * generalized_iou(*pairs)
        )

    def _match_image(
        self,
        layer_sizes: list[int],
        image_size: int,
        costs: Tensor,
        objectness: Tensor,
        boxes: Tensor,
        targets: Tensor,
        count: Tensor,
    ) -> Tensor:
        rows, queries = torch.arange(int(count)), layer_sizes[-1]
        costs = costs[: len(rows)]
        if self.extra_targets:
            last = slice(-queries, None)
            extra = self.extra_targets(objectness[last], boxes[last], targets[rows], assign(costs[:, last]))
            # These depend on a matching, so their few costs are computed here and not on the device.
            costs = torch.cat([costs, self.costs(objectness, boxes, boxes[last][extra], image_size)])
            rows = torch.cat([rows, len(targets) + extra])
        matched = torch.full((len(layer_sizes), len(targets) + queries), -1)
        matched[:, rows] = torch.stack([assign(layer) for layer in costs.split(layer_sizes, 1)])
        return matched


def assign(costs: Tensor) -> Tensor:
    """Give (T,) each target's proposal at the least total of the (T, Q) costs on the host, or -1 if none was left."""
    targets, proposals = map(torch.from_numpy, linear_sum_assignment(costs.numpy()))
    return torch.full((len(costs),), -1).index_put((targets,), proposals)


def _download(*tensors: Tensor) -> list[Tensor]:
    """Copy tensors to the host as float32, in one transfer."""
    parts = torch.cat([each.flatten().float() for each in tensors]).cpu().split([each.numel() for each in tensors])
    return [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]
