"""The loss on instance masks that are a weighted sum of an image's prototypes."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from openvocab.data.batch import Batch
from openvocab.data.masks import MASK_STRIDE

_VALUES_A_CHUNK = 1 << 23


def mask_loss(coefficients: Tensor, prototypes: Tensor, objects: Tensor, shares: Tensor, batch: Batch) -> Tensor:
    """Each positive's mean BCE over its object's box, averaged in each picture and summed over the pictures.

    coefficients: (G, K, C) of K positives for each box of the batch.
    prototypes: (B, C, H / 4, W / 4).
    objects: (G, K) the box that each positive is trained on.
    shares: (G, K) how much of a positive each one is; 0 for none.
    """
    assert batch.masks is not None
    weights = shares * (batch.has_mask & ~batch.pseudo)[objects]
    step = max(1, _VALUES_A_CHUNK // prototypes[0, 0].numel())
    total = 0 * (coefficients.sum() + prototypes[:, :, 0, 0].sum())  # every rank must use every parameter
    pictures = zip(prototypes, *(each.split(batch.counts) for each in (coefficients, objects, weights)), strict=True)
    for maps, own_coefficients, own_objects, own_weights in pictures:
        own_weights = own_weights / own_weights.sum().clamp(min=1)
        chunks = (each.flatten(0, 1).split(step) for each in (own_coefficients, own_objects, own_weights))
        for chunk, rows, weight in zip(*chunks, strict=True):
            # Recomputed in the backward pass, so that memory doesn't follow the number of objects.
            losses = checkpoint(_mean_in_boxes, chunk, maps, batch.masks[rows], batch.boxes[rows], use_reentrant=False)
            total = total + (losses * weight).sum()
    return total


def _mean_in_boxes(coefficients: Tensor, maps: Tensor, coverage: Tensor, boxes: Tensor) -> Tensor:
    logits = (coefficients @ maps.flatten(1)).view(coverage.shape)
    losses = functional.binary_cross_entropy_with_logits(logits, coverage / 255, reduction="none")
    cells = torch.arange(max(coverage.shape[1:]), device=boxes.device)
    start, stop = (boxes[:, :, None] / MASK_STRIDE).split(2, 1)
    columns, rows = ((cells + 1 > start) & (cells < stop)).float().unbind(1)
    columns, rows = columns[:, : coverage.shape[2]], rows[:, : coverage.shape[1]]
    return ((losses * columns[:, None]).sum(2) * rows).sum(1) / (columns.sum(1) * rows.sum(1)).clamp(min=1)
