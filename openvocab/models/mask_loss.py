"""The loss on instance masks that are a weighted sum of an image's prototypes."""

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx
from torch.nn import functional

from openvocab.loading.batch import PaddedBoxes
from openvocab.loading.masks import MASK_STRIDE

_VALUES_PER_CHUNK = {"cpu": 1 << 21}  # what stays in the cache
_VALUES_ELSEWHERE = 1 << 25


def mask_loss(coefficients: Tensor, prototypes: Tensor, gt_inds: Tensor, weights: Tensor, boxes: PaddedBoxes) -> Tensor:
    """Each positive's mean BCE over its object's box, averaged in each image and summed over the images.

    coefficients: (N, K, C) of K positives for each row of `boxes`, in that row's image.
    prototypes: (B, C, H / 4, W / 4).
    gt_inds: (N, K) the row that each positive is trained on.
    weights: (N, K) how much of a positive each one is; 0 for none.
    """
    weights = weights * (boxes.has_mask & ~boxes.pseudo)[gt_inds]
    image_totals = weights.new_zeros(len(prototypes)).index_add_(0, boxes.owners, weights.sum(1))
    weights = weights / image_totals.clamp(min=1)[boxes.owners, None]
    return _WeightedBceInBoxes.apply(coefficients.float(), prototypes.float(), gt_inds, weights, boxes)


class _WeightedBceInBoxes(Function):
    """Works out the gradient along with the loss, a few rows at a time, so that no logit is kept or computed twice."""

    @staticmethod
    def forward(
        context: FunctionCtx,
        coefficients: Tensor,
        prototypes: Tensor,
        gt_inds: Tensor,
        weights: Tensor,
        boxes: PaddedBoxes,
    ) -> Tensor:
        assert boxes.masks is not None
        height, width = prototypes.shape[2:]
        left, top, right, bottom = (boxes.boxes[gt_inds] / MASK_STRIDE).unbind(2)
        rows, columns = _cells_between(top, bottom, height), _cells_between(left, right, width)
        rows = rows * (weights / (rows.sum(2) * columns.sum(2)).clamp(min=1))[..., None]

        maps = prototypes.flatten(2).contiguous()
        loss, coefficient_gradient, map_gradient = (
            maps.new_zeros(()),
            torch.empty_like(coefficients),
            torch.zeros_like(maps),
        )
        budget = _VALUES_PER_CHUNK.get(maps.device.type, _VALUES_ELSEWHERE)
        step = max(1, budget // (max(coefficients.shape[1:]) * height * width))
        for start in range(0, len(coefficients), step):
            chunk = slice(start, start + step)
            own_maps = maps.index_select(0, boxes.owners[chunk])
            logits, targets = coefficients[chunk] @ own_maps, boxes.masks[gt_inds[chunk]].flatten(2) / 255
            cell_weights = (rows[chunk, :, :, None] * columns[chunk, :, None]).flatten(2)
            loss += functional.binary_cross_entropy_with_logits(logits, targets, cell_weights, reduction="sum")
            logit_gradient = logits.sigmoid_().sub_(targets).mul_(cell_weights)
            coefficient_gradient[chunk] = logit_gradient @ own_maps.mT
            map_gradient.index_add_(0, boxes.owners[chunk], coefficients[chunk].mT @ logit_gradient)
        context.save_for_backward(coefficient_gradient, map_gradient.view(prototypes.shape))
        return loss

    @staticmethod
    def backward(context: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        coefficient_gradient, prototype_gradient = context.saved_tensors  # type: ignore[attr-defined]
        return gradient * coefficient_gradient, gradient * prototype_gradient, None, None, None


def _cells_between(start: Tensor, stop: Tensor, count: int) -> Tensor:
    """(..., count) 1 for the cells of an axis that the interval touches, and 0 for the others."""
    cells = torch.arange(count, device=start.device)
    return ((cells + 1 > start[..., None]) & (cells < stop[..., None])).float()
