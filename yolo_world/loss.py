"""The training loss (Eq. 4): region-text contrast, and YOLOv8's two box losses on boxes that people labelled."""

from dataclasses import dataclass, field
from typing import Any

import torch
from mmengine.registry import MODELS
from torch import Tensor
from torch.nn import functional

from openvocab.errors import UserError
from openvocab.loading.batch import Batch, PaddedBoxes
from openvocab.models.mask_loss import mask_loss
from yolo_world.assigner import FlatTaskAlignedAssigner, Positives, complete_iou
from yolo_world.head import Predictions, decode_boxes
from yolo_world.stock_parts import StockAssigner, StockBoxLoss, StockClassLoss, build_assigner


def at_anchors(values: Tensor, images: Tensor, anchors: Tensor) -> Tensor:
    """Give `values[images, anchors]` for (B, A, ...) values, with a backward pass that need not sort the indices."""
    rows = images * values.shape[1] + anchors
    return values.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def distribution_focal_loss(bins: Tensor, boxes: Tensor, anchors: Tensor) -> Tensor:
    """Give the (...) cross-entropy with the two bins around each true distance, summed over the four sides.

    bins: (..., 4, 16) logits.
    boxes: (..., 4) the true xyxy.
    anchors: (..., 3) centre and stride.
    """
    centres, strides = anchors[..., :2], anchors[..., 2:]
    distances = torch.cat([centres - boxes[..., :2], boxes[..., 2:] - centres], -1) / strides
    distances = distances.clamp(0, bins.shape[-1] - 1.01)
    targets = (1 - (distances[..., None] - torch.arange(bins.shape[-1], device=bins.device)).abs()).clamp(min=0)
    return -(bins.log_softmax(-1) * targets).sum((-2, -1))


@MODELS.register_module()
@dataclass
class RegionTextLoss:
    """Computes the class, box, distribution focal and mask losses.

    cls_weight, bbox_weight: of the built-in BCE and CIoU losses; 0.5 and 7.5 by default.
    dfl_weight, mask_weight: of the distribution focal loss and the mask loss.
    mask_blank: whether the blank that pads a vocabulary is left out (v2.1), or is a negative class (v1 and v2).
    assigner: the config of an `Assigner`, or of one of MMYOLO's.
    loss_cls, loss_bbox: the config of a loss of MMDetection or MMYOLO, with its own `loss_weight`, that takes the
        built-in one's place. It is summed and divided by the sum of the target scores, whatever its `reduction`.
    """

    cls_weight: float | None = None
    bbox_weight: float | None = None
    dfl_weight: float = 0.375
    mask_weight: float = 1.0
    mask_blank: bool = True
    assigner: dict[str, Any] = field(default_factory=dict)
    loss_cls: dict[str, Any] | None = None
    loss_bbox: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.assign = build_assigner({"type": FlatTaskAlignedAssigner} | self.assigner)
        self._stock_class_loss = StockClassLoss(self.loss_cls) if self.loss_cls else None
        self._stock_box_loss = StockBoxLoss(self.loss_bbox) if self.loss_bbox else None
        self._cls_weight = _term_weight("cls", self.cls_weight, self.loss_cls, default=0.5)
        self._bbox_weight = _term_weight("bbox", self.bbox_weight, self.loss_bbox, default=7.5)

    @property
    def has_stock_parts(self) -> bool:
        """Whether a part of MMDetection or MMYOLO is used. They wait for the device, which rules out CUDA graphs."""
        return bool(self.loss_cls or self.loss_bbox) or isinstance(self.assign, StockAssigner)

    def __call__(self, predictions: Predictions, batch: Batch) -> dict[str, Tensor]:
        """Give each term, which grows with the batch. Call it outside autocast."""
        logits, anchors, gts = predictions.logits.float(), predictions.anchors, batch.padded
        with torch.no_grad():
            positives = self.assign(decode_boxes(predictions.bins, anchors), logits, anchors, gts)
        places = gts.owners[:, None], positives.anchors
        weights = positives.targets * positives.weights
        scale = len(logits) / weights.sum().clamp(min=1)

        bins, own_anchors = at_anchors(predictions.bins, *places).float(), anchors[positives.anchors]
        boxes, box_weights = gts.boxes[positives.gt_inds], weights * ~gts.pseudo[positives.gt_inds]  # λ_I
        box_loss = self._box_loss(bins, own_anchors, boxes, box_weights)
        distribution_losses = distribution_focal_loss(bins, boxes, own_anchors)
        losses = {
            "loss_cls": self._cls_weight * scale * self._class_loss(logits, anchors, positives, batch),
            "loss_bbox": self._bbox_weight * scale * box_loss,
            "loss_dfl": self.dfl_weight * scale * (distribution_losses * box_weights).sum(),
        }
        if gts.masks is not None and predictions.coefficients is not None and predictions.prototypes is not None:
            parts = at_anchors(predictions.coefficients, *places).float(), predictions.prototypes.float()
            losses["loss_mask"] = self.mask_weight * mask_loss(*parts, positives.gt_inds, positives.weights, gts)
        return losses

    def _box_loss(self, bins: Tensor, anchors: Tensor, gt_boxes: Tensor, weights: Tensor) -> Tensor:
        boxes = decode_boxes(bins, anchors)
        if self._stock_box_loss is None:
            return ((1 - complete_iou(boxes, gt_boxes)) * weights).sum()
        strides = anchors[..., 2:]
        return self._stock_box_loss(boxes / strides, gt_boxes / strides, weights)

    def _class_loss(self, logits: Tensor, anchors: Tensor, positives: Positives, batch: Batch) -> Tensor:
        known = batch.known(anchors[:, :2])
        prompt_weights = batch.prompt_weights * ~batch.blank if self.mask_blank else batch.prompt_weights
        if self._stock_class_loss is None:
            return _sparse_bce(logits, positives, batch.padded, known, prompt_weights)
        targets, is_positive = _dense_targets(logits, positives, batch.padded)
        weights = prompt_weights[:, None] if known is None else prompt_weights[:, None] * (known | is_positive)
        return self._stock_class_loss(logits, targets, weights)


def _term_weight(term: str, weight: float | None, stock_loss: dict[str, Any] | None, default: float) -> float:
    """Give the factor of a term. A stock loss applies its own."""
    if not stock_loss:
        return default if weight is None else weight
    if weight is not None:
        raise UserError(f"`{term}_weight` is the built-in loss's. With `loss_{term}`, set its `loss_weight` instead.")
    return 1.0


def _sparse_bce(
    logits: Tensor, positives: Positives, gts: PaddedBoxes, known: Tensor | None, prompt_weights: Tensor
) -> Tensor:
    """Sum the binary cross-entropy, softplus(logit) − target · logit, without forming the dense targets.

    known: (B, A, P) where a prompt may count as a negative, or None for everywhere. A positive always counts.
    prompt_weights: (B, P).
    """
    places = gts.owners[:, None], positives.anchors
    labels = gts.labels[positives.gt_inds, None].clamp(min=0)
    positive_logits = at_anchors(logits, *places).gather(2, labels)[..., 0]
    as_negative = functional.softplus(logits)
    positive_terms = -positives.targets * positive_logits
    if known is not None:
        as_negative = as_negative * known
        positive_terms = positive_terms + functional.softplus(positive_logits) * ~known[*places, labels[..., 0]]
    return (as_negative.sum(1) * prompt_weights).sum() + (positive_terms * positives.weights).sum()


def _dense_targets(logits: Tensor, positives: Positives, gts: PaddedBoxes) -> tuple[Tensor, Tensor]:
    """Give the (B, A, P) target scores, and whether each pair of an anchor and a prompt is a positive."""
    pairs = gts.owners[:, None], positives.anchors, gts.labels[positives.gt_inds].clamp(min=0)
    targets = torch.zeros_like(logits).index_put_(pairs, positives.targets * positives.weights, accumulate=True)
    claims = torch.zeros_like(logits).index_put_(pairs, positives.weights, accumulate=True)
    return targets, claims > 0
