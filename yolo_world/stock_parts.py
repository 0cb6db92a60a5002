"""MMYOLO's assigners and the losses of MMDetection and MMYOLO, fitted to prompts and to our flat list of boxes."""

from typing import Any

import torch
from mmengine.registry import MODELS, TASK_UTILS
from torch import Tensor

from openvocab import compat  # noqa: F401
from openvocab.errors import UserError
from openvocab.loading.batch import PaddedBoxes
from openvocab.models.building import part_class
from yolo_world.assigner import Assigner, Positives

# isort: split
from mmyolo.models.losses import IoULoss
from mmyolo.models.task_modules.assigners import (
    BatchATSSAssigner,
    BatchDynamicSoftLabelAssigner,
    BatchTaskAlignedAssigner,
)

_STOCK_ASSIGNERS = (BatchTaskAlignedAssigner, BatchATSSAssigner, BatchDynamicSoftLabelAssigner)


def build_assigner(config: dict[str, Any]) -> Assigner:
    """Build an `Assigner`, or one of MMYOLO's inside a `StockAssigner`."""
    kind = part_class(config, TASK_UTILS)
    if issubclass(kind, _STOCK_ASSIGNERS):
        if "num_classes" in config:
            raise UserError("Leave `num_classes` out of the assigner's config. Each batch brings its own prompts.")
        return StockAssigner(TASK_UTILS.build(config | {"type": kind, "num_classes": 1}))
    if kind.__module__.startswith(("mmdet.", "mmyolo.")):
        names = ", ".join(each.__name__ for each in _STOCK_ASSIGNERS)
        raise UserError(f"{kind.__name__} does not fit YOLO-World's head. Use FlatTaskAlignedAssigner, {names}.")
    return TASK_UTILS.build(config | {"type": kind})


class StockAssigner:
    """Runs one of MMYOLO's batch assigners as an `Assigner`. It waits for the device.

    They give each anchor a class, while masks and pseudo boxes need its box. So each box is shown as a class of its
    own, whose scores are those of its prompt.
    """

    def __init__(self, assigner: BatchTaskAlignedAssigner | BatchATSSAssigner | BatchDynamicSoftLabelAssigner) -> None:
        self.assigner = assigner

    @torch.no_grad()
    def __call__(self, boxes: Tensor, logits: Tensor, anchors: Tensor, gts: PaddedBoxes) -> Positives:
        labels = gts.labels[gts.by_image] % logits.shape[2]
        slots, targets = self._assign(boxes, logits.take_along_dim(labels[:, None], 2), anchors, gts)
        images, anchor_inds = (slots < labels.shape[1]).nonzero().unbind(1)
        gt_inds = gts.by_image[images, slots[images, anchor_inds]]
        has_class = gts.labels[gt_inds] >= 0
        return _group_by_gt(
            gt_inds[has_class], anchor_inds[has_class], targets[images, anchor_inds][has_class], len(gts.boxes)
        )

    def _assign(self, boxes: Tensor, logits: Tensor, anchors: Tensor, gts: PaddedBoxes) -> tuple[Tensor, Tensor]:
        """Give each anchor's (B, A) column of `gts.by_image`, or M for the background, and its (B, A) target score.

        logits: (B, A, M) for each of an image's boxes.
        """
        assigner, (batch_size, count) = self.assigner, gts.by_image.shape
        assigner.num_classes = count
        slots = torch.arange(count, device=boxes.device).expand(batch_size, -1)
        truth = slots[..., None].float(), gts.boxes[gts.by_image], gts.valid[gts.by_image][..., None].float()
        priors = anchors[:, [0, 1, 2, 2]]
        if isinstance(assigner, BatchDynamicSoftLabelAssigner):
            result = assigner(boxes, logits, priors, *truth)
            return result["assigned_labels"], result["assign_metrics"]
        if isinstance(assigner, BatchATSSAssigner):
            level_sizes = anchors[:, 2].unique_consecutive(return_counts=True)[1].tolist()
            result = assigner(boxes, priors, level_sizes, *truth)
        else:
            result = assigner(boxes, logits.sigmoid(), priors, *truth)
        return result["assigned_labels"].where(result["fg_mask_pre_prior"], count), result["assigned_scores"].sum(2)


def _group_by_gt(gt_inds: Tensor, anchor_inds: Tensor, targets: Tensor, gt_count: int) -> Positives:
    """Arrange a list of positives in one row for each box, padded with weights of 0."""
    gt_inds, order = gt_inds.sort(stable=True)
    columns = torch.arange(len(gt_inds), device=gt_inds.device) - torch.searchsorted(gt_inds, gt_inds)
    width = max(1, int(gt_inds.bincount(minlength=1).max()))

    def in_rows(values: Tensor) -> Tensor:
        return values.new_zeros(gt_count, width).index_put_((gt_inds, columns), values[order])

    rows = torch.arange(gt_count, device=gt_inds.device)[:, None].expand(-1, width)
    return Positives(in_rows(anchor_inds), rows, in_rows(torch.ones_like(targets)), in_rows(targets))


class StockClassLoss:
    """Runs a loss on logits and soft targets, such as `QualityFocalLoss`. config: its own."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.loss = MODELS.build(config | {"type": part_class(config, MODELS)})
        settings = vars(self.loss)
        if not settings.get("use_sigmoid", True) or settings.get("activated"):
            raise UserError("`loss_cls` gets a logit for each prompt. Set use_sigmoid=True, and leave out `activated`.")

    def __call__(self, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Give the weighted sum of the losses. All three are (B, A, P)."""
        # As a single class, since some losses sum over the classes before any weight applies.
        losses = self.loss(logits.reshape(-1, 1), targets.reshape(-1, 1), reduction_override="none")
        return (losses.view_as(logits) * weights).sum()


class StockBoxLoss:
    """Runs a loss on pairs of boxes, such as `GIoULoss`. config: its own."""

    def __init__(self, config: dict[str, Any]) -> None:
        kind = part_class(config, MODELS)
        required = {"bbox_format": "xyxy", "return_iou": False} if issubclass(kind, IoULoss) else {}
        for key, value in required.items():
            if config.get(key, value) != value:
                raise UserError(f"`loss_bbox` needs {key}={value!r}. Set that, or leave it out.")
        self.loss = MODELS.build(config | required | {"type": kind})

    def __call__(self, boxes: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Give the weighted sum of the losses.

        boxes, targets: (N, K, 4) xyxy, in strides as in MMYOLO.
        weights: (N, K). Pairs with 0 are left out, since padding can make a loss infinite.
        """
        counted = weights > 0
        boxes, targets, weights = boxes[counted], targets[counted], weights[counted]
        if not len(boxes):
            return boxes.sum()
        losses = self.loss(boxes, targets, reduction_override="none")
        return losses.reshape(len(boxes), -1).sum(1) @ weights
