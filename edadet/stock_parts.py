"""MMDetection's assigner and losses, built from configs and checked to fit a detector with one objectness logit."""

from typing import Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor, nn

from edadet.boxes import corners
from openvocab import compat  # noqa: F401
from openvocab.errors import UserError

# isort: split
from mmdet.models.losses import QualityFocalLoss, VarifocalLoss
from mmdet.models.task_modules.assigners import ClassificationCost, HungarianAssigner
from mmdet.registry import MODELS, TASK_UTILS


class StockCosts:
    """Sums the match costs of MMDetection's `HungarianAssigner`, given what its DETR heads give them.

    config: the assigner's. Its costs see one class, with the objectness as its logit.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        if TASK_UTILS.get(config["type"]) is not HungarianAssigner:
            raise UserError(
                f"EdaDet matches one to one, so its `assigner` can't be {config['type']}. "
                "Give a HungarianAssigner, with any `match_costs`."
            )
        self.match_costs = TASK_UTILS.build(config).match_costs
        if any(isinstance(each, ClassificationCost) for each in self.match_costs):
            raise UserError("ClassificationCost is constant for one objectness logit. Use FocalLossCost.")
        try:
            self(torch.zeros(1), torch.ones(1, 4), torch.ones(1, 4), 1)
        except AttributeError as error:
            raise UserError(f"EdaDet's `match_costs` are given only scores, bboxes and labels: {error}") from error

    def __call__(self, objectness: Tensor, boxes: Tensor, targets: Tensor, image_size: int) -> Tensor:
        """Give the (..., T, Q) costs. The arguments are as for `HungarianMatcher.costs`."""
        if boxes.dim() > 2:
            return torch.stack([self(*each, image_size) for each in zip(objectness, boxes, targets, strict=True)])
        instances = {
            "pred_instances": InstanceData(scores=objectness[:, None], bboxes=corners(boxes) * image_size),
            "gt_instances": InstanceData(
                labels=targets.new_zeros(len(targets)).long(), bboxes=corners(targets) * image_size
            ),
            "img_meta": {"img_shape": (image_size, image_size)},
        }
        return torch.stack([cost(**instances) for cost in self.match_costs]).sum(0).transpose(0, 1)


def build_loss(key: str, config: dict[str, Any] | None) -> nn.Module | None:
    """Build a loss that is called as `loss(predictions, targets, avg_factor=count)`.

    key: its name in the config, for messages.
    config: None gives None.
    """
    if config is None:
        return None
    if config.get("reduction", "mean") != "mean":
        raise UserError(f"`{key}` is divided by the number of boxes. Leave out its `reduction`.")
    return MODELS.build(config)


def uses_sigmoid(loss: nn.Module) -> bool:
    """Whether a classification loss scores each class alone, which MMDetection's heads also read from `use_sigmoid`."""
    return bool(getattr(loss, "use_sigmoid", False))


def learns_iou(loss: nn.Module) -> bool:
    """Whether a classification loss takes a box's IoU with its target as the score to learn."""
    return isinstance(loss, QualityFocalLoss | VarifocalLoss)
