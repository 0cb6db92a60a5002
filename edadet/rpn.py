"""MMDetection's region proposal network, for COCO's extra boxes and for the CLIP-RPN baseline."""

from typing import Any

import torch
from mmengine.config import ConfigDict
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_convert, box_iou

from edadet.boxes import corners, target_boxes
from edadet.proposals import Proposals, Proposer
from openvocab.loading.batch import Batch

_NO_OBJECT = -100.0


@MODELS.register_module()
class AnchorProposer(Proposer):
    """Proposes with an FPN and MMDetection's `RPNHead`.

    backbone: the config of any that `build_backbone` takes.
    queries: the number of proposals that it keeps for an image.
    width: the channels of the FPN.
    """

    exportable = False
    has_fixed_shapes = False

    def __init__(self, backbone: dict[str, Any], queries: int = 300, width: int = 256) -> None:
        super().__init__(backbone, width)
        self.queries = queries
        self.neck = MODELS.build({"type": "FPN", "in_channels": self.channels, "out_channels": width, "num_outs": 5})
        assigner = {"type": "MaxIoUAssigner", "pos_iou_thr": 0.7, "neg_iou_thr": 0.3, "min_pos_iou": 0.3}
        sampler = {"type": "RandomSampler", "num": 256, "pos_fraction": 0.5, "add_gt_as_proposals": False}
        self.head = MODELS.build(
            ConfigDict(
                type="RPNHead",
                in_channels=width,
                feat_channels=width,
                anchor_generator={
                    "type": "AnchorGenerator",
                    "scales": [8],
                    "ratios": [0.5, 1.0, 2.0],
                    "strides": [4, 8, 16, 32, 64],
                },
                loss_bbox={"type": "L1Loss"},
                train_cfg={"assigner": assigner, "sampler": sampler, "allowed_border": -1, "pos_weight": -1},
                test_cfg={
                    "nms_pre": 1000,
                    "max_per_img": queries,
                    "nms": {"type": "nms", "iou_threshold": 0.7},
                    "min_bbox_size": 0,
                },
            )
        )

    def init_weights(self) -> None:
        self.init_backbone()
        for part in (self.neck, self.head):
            part.init_weights()

    def forward(self, images: Tensor) -> Proposals:
        stages, (height, width) = self.stages(images), images.shape[2:]
        logits, deltas = ([x.float() for x in outputs] for outputs in self.head(self.neck(stages)))
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            kept = self.head.predict_by_feat(logits, deltas, batch_img_metas=_metas(len(images), height, width))
        objectness = torch.stack([self._padded(each.scores.logit(1e-7)[:, None], _NO_OBJECT)[:, 0] for each in kept])
        boxes = torch.stack([self._padded(each.bboxes, 0) for each in kept]) / images.new_tensor([width, height] * 2)
        levels = list(zip(logits, deltas, strict=True))
        return Proposals(objectness, box_convert(boxes, "xyxy", "cxcywh"), levels, boxes[..., :0], stages, [])

    def _padded(self, rows: Tensor, value: float) -> Tensor:
        return functional.pad(rows, (0, 0, 0, self.queries - len(rows)), value=value)

    def loss(self, proposals: Proposals, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Each box is matched with the proposal that overlaps it most."""
        matched = box_iou(corners(proposals.boxes), corners(target_boxes(batch))).argmax(1)
        matched = matched.where(batch.padded.valid[batch.padded.by_image], -1)
        if not proposals.auxiliary:
            return {}, matched
        targets = [
            InstanceData(bboxes=boxes, labels=boxes.new_zeros(len(boxes), dtype=torch.long))
            for boxes in batch.boxes.split(batch.counts)
        ]
        logits, deltas = map(list, zip(*proposals.auxiliary, strict=True))
        losses = self.head.loss_by_feat(logits, deltas, targets, _metas(*batch.pixels.shape[:3]))
        return {name: torch.stack(levels).sum() for name, levels in losses.items()}, matched


def _metas(count: int, height: int, width: int) -> list[dict[str, Any]]:
    return [{"img_shape": (height, width), "pad_shape": (height, width)}] * count
