"""The loss on instance masks that are a weighted sum of an image's prototypes."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from openvocab.data.batch import PaddedBoxes
from openvocab.data.masks import MASK_STRIDE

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

    budget = _VALUES_PER_CHUNK.get(prototypes.device.type, _VALUES_ELSEWHERE)
    step = max(1, budget // (max(coefficients.shape[1:]) * prototypes.shape[2:].numel()))
    maps = prototypes.flatten(2).contiguous()
    chunks = zip(*(each.split(step) for each in (coefficients, boxes.owners, gt_inds)), strict=True)
    # Recomputed in the backward pass, so that memory doesn't follow the number of objects.
    losses = [
        checkpoint(_mean_bce_in_boxes, *chunk, maps, boxes, use_reentrant=False, preserve_rng_state=False)
        for chunk in chunks
    ]
    return (torch.cat(losses) * weights).sum()


def _mean_bce_in_boxes(
    coefficients: Tensor, owners: Tensor, gt_inds: Tensor, maps: Tensor, boxes: PaddedBoxes
) -> Tensor:
    """(n, K) for n rows. maps: (B, C, h · w) the prototypes."""
    assert boxes.masks is not None
    coverage = boxes.masks[gt_inds]
    logits = (coefficients @ maps.index_select(0, owners)).view(coverage.shape)
    losses = functional.binary_cross_entropy_with_logits(logits, coverage / 255, reduction="none")
    left, top, right, bottom = (boxes.boxes[gt_inds] / MASK_STRIDE).unbind(2)
    rows, columns = _cells_between(top, bottom, coverage.shape[2]), _cells_between(left, right, coverage.shape[3])
    return ((losses * columns[:, :, None]).sum(3) * rows).sum(2) / (columns.sum(2) * rows.sum(2)).clamp(min=1)


def _cells_between(start: Tensor, stop: Tensor, count: int) -> Tensor:
    """(..., count) 1 for the cells of an axis that the interval touches, and 0 for the others."""
    cells = torch.arange(count, device=start.device)
    return ((cells + 1 > start[..., None]) & (cells < stop[..., None])).float()
