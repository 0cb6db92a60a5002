"""The head: YOLOv8's box branch, a class branch that is compared with the text, and optionally masks."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from mmcv.cnn import ConvModule
from mmengine.registry import MODELS
from torch import Tensor, nn

from openvocab import compat  # noqa: F401
from openvocab.models.learned import PromptParts
from yolo_world.contrast import TextContrast, by_cell
from yolo_world.neck import BATCH_NORM

# isort: split
from mmyolo.models.dense_heads import YOLOv8HeadModule
from mmyolo.models.dense_heads.yolov5_ins_head import ProtoModule

MASK_CHANNELS = 32


class Predictions(NamedTuple):
    """The head's output for A anchors, which run over the levels from fine to coarse, row by row.

    logits: (B, A, P).
    bins: (B, A, 4, 16) logits of the distance to the left, top, right and bottom, in strides.
    anchors: (A, 3) x and y of the cell's centre, and its stride.
    coefficients: (B, A, 32), and prototypes: (B, 32, H / 4, W / 4). None without masks.
    """

    logits: Tensor
    bins: Tensor
    anchors: Tensor
    coefficients: Tensor | None
    prototypes: Tensor | None


def expected_distances(bins: Tensor) -> Tensor:
    """Give the (..., 4) mean of each side's distribution, in strides, from its (..., 4, 16) logits."""
    return (bins.float().softmax(-1) * torch.arange(bins.shape[-1], device=bins.device)).sum(-1)


def decode_boxes(bins: Tensor, anchors: Tensor) -> Tensor:
    """Give (..., 4) xyxy in input pixels, from (..., 4, 16) bins at (..., 3) anchors."""
    distances, centres = expected_distances(bins) * anchors[..., 2:], anchors[..., :2]
    return torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], -1)


def cell_anchors(x: Tensor, stride: int) -> Tensor:
    """Give the (H · W, 3) centre and stride of each cell of a (B, C, H, W) map."""
    ys, xs = torch.meshgrid(*(torch.arange(side, device=x.device).float() for side in x.shape[2:]), indexing="ij")
    return torch.stack([xs + 0.5, ys + 0.5, torch.ones_like(xs)], 2).flatten(0, 1) * stride


def by_anchor(branches: Iterable[nn.Module], maps: Sequence[Tensor]) -> Tensor:
    """Run each level's branch on its map, and join the outputs as (B, A, channels)."""
    return torch.cat([by_cell(branch(x)) for branch, x in zip(branches, maps, strict=True)], 1)


@MODELS.register_module()
class YOLOWorldHead(YOLOv8HeadModule):
    """Predicts a box, a logit for each prompt and optionally a mask at each anchor.

    text_width: of the prompts' embeddings.
    normalisation: see `TextContrast`.
    masks: adds the mask branch and the prototypes.
    extensions: the width of each small class branch that fine-tuning added for learned prompts.
    min_class_width: the class branch's hidden width is this, or the finest level's channels if they are more.
    The other arguments are YOLOv8HeadModule's.
    """

    def __init__(
        self,
        text_width: int,
        normalisation: str | None = "batch",
        masks: bool = False,
        extensions: Sequence[int] = (),
        min_class_width: int = 80,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes=min_class_width, **kwargs)
        for branch in self.cls_preds:
            branch[-1] = nn.Conv2d(branch[-1].in_channels, text_width, 1)
        norm_cfg = self.norm_cfg or BATCH_NORM  # the embedding has its own even if the convolutions have none
        self.cls_contrasts = nn.ModuleList(
            TextContrast(text_width, normalisation, stride, norm_cfg) for stride in self.featmap_strides
        )
        self.extensions = nn.ModuleList(
            nn.ModuleList(self._two_convolutions(channels, width) for channels in self.in_channels)
            for width in extensions
        )
        self.seg_preds: nn.ModuleList | None = None
        if masks:
            width = max(self.in_channels[0] // 4, MASK_CHANNELS)
            self.seg_preds = nn.ModuleList(
                self._two_convolutions(channels, width).append(nn.Conv2d(width, MASK_CHANNELS, 1))
                for channels in self.in_channels
            )
            self.proto_pred = ProtoModule(in_channels=self.in_channels[0], norm_cfg=self.norm_cfg, act_cfg=self.act_cfg)

    def _two_convolutions(self, channels: int, width: int) -> nn.Sequential:
        layers = (
            ConvModule(each, width, 3, padding=1, norm_cfg=self.norm_cfg, act_cfg=self.act_cfg)
            for each in (channels, width)
        )
        return nn.Sequential(*layers)

    def init_weights(self) -> None:
        super().init_weights()
        for branch in self.cls_preds:
            nn.init.zeros_(branch[-1].bias)

    def forward(self, maps: Sequence[Tensor], prompts: PromptParts) -> Predictions:
        """Predict at every anchor.

        maps: the neck's (B, C, H, W) for each level.
        prompts: (B, P, ...) for each image.
        """
        levels = []
        for x, branch, contrast in zip(maps, self.cls_preds, self.cls_contrasts, strict=True):
            features, text_map = contrast(branch[1](branch[0](x)), branch[2])
            with torch.autocast(x.device.type, enabled=False):
                weight, bias = text_map.classifier(prompts.classes)
            levels.append(features @ weight.mT + (bias + prompts.bias)[:, None])
        logits = torch.cat(levels, 1)
        if self.extensions:
            added = torch.cat([by_anchor(head.children(), maps) for head in self.extensions], 2)
            logits = logits + added @ prompts.extension.mT
        bins = by_anchor(self.reg_preds, maps).unflatten(2, (4, self.reg_max))
        anchors = torch.cat([cell_anchors(x, stride) for x, stride in zip(maps, self.featmap_strides, strict=True)])
        if self.seg_preds is None:
            return Predictions(logits, bins, anchors, None, None)
        return Predictions(logits, bins, anchors, by_anchor(self.seg_preds, maps), self.proto_pred(maps[0]))
