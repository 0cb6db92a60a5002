"""Re-parameterisation (section 3.3): with the prompts fixed, the text path is a few constant matrices."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn
from torch.nn import functional

from openvocab.inference.candidates import MAX_CANDIDATES, Candidates
from openvocab.models.base import FoldedDetector
from openvocab.models.learned import LearnedPrompts
from yolo_world.contrast import TextMap
from yolo_world.head import YOLOWorldHead, by_anchor, decode_boxes

TRAINING_VOCABULARY = 80  # shorter ones were padded with the blank, so the neck expects it


def fuse_batch_norms(module: nn.Module) -> None:
    for block in module.modules():
        if isinstance(block, ConvModule) and isinstance(block.norm, nn.modules.batchnorm._BatchNorm):
            block.conv = nn.utils.fuse_conv_bn_eval(block.conv, block.norm)
            setattr(block, block.norm_name, nn.Identity())


class FoldedClassifier(nn.Module):
    """One level's class branch, which never forms the object embedding."""

    def __init__(self, branch: nn.Sequential, contrast: Any) -> None:
        super().__init__()
        self.hidden = branch[:2]
        self.narrow, text_map = contrast.folded(branch[2])
        self.text_map = TextMap(*(each.detach().clone() for each in text_map))  # no buffers: they stay float32

    def forward(self, x: Tensor) -> Tensor:
        """(B, K, H, W) features, on which each prompt is a linear classifier."""
        hidden = self.hidden(x)
        if self.narrow is None:
            return hidden
        return functional.normalize(self.narrow(hidden).float(), dim=1).to(x.dtype)


class FoldedYOLOWorld(FoldedDetector):
    """blank: (1, D) the embedding of the empty prompt."""

    @torch.no_grad()
    def __init__(
        self, backbone: nn.Module, neck: Any, head: YOLOWorldHead, learned: LearnedPrompts, blank: Tensor
    ) -> None:
        super().__init__()
        self.backbone, self.neck, self.head = deepcopy((backbone, neck, head))
        self.eval()  # MMYOLO's modules return nothing from it
        fuse_batch_norms(self)
        self.classifiers = nn.ModuleList(map(FoldedClassifier, self.head.cls_preds, self.head.cls_contrasts))
        del self.head.cls_preds, self.head.cls_contrasts
        self.split, self.blank = learned.split, blank.to(learned.zeros.device)
        stem = next(each for each in self.backbone.modules() if isinstance(each, nn.Conv2d))
        stem.weight.copy_(stem.weight.flip(1) / 255)  # it now reads BGR bytes
        self.dtype = torch.float32
        self.requires_grad_(False).to(memory_format=torch.channels_last)

    def set_precision(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.to(dtype)

    def fold(self, embeddings: Tensor) -> dict[str, Tensor]:
        prompts, vocabulary = self.split(embeddings), {}
        if hasattr(self.neck, "guides"):
            count = torch.as_tensor(embeddings.shape[0])
            text = torch.cat([prompts.text, self.blank])[: count + (count < TRAINING_VOCABULARY).long()]
            vocabulary |= self.neck.guides(text[None].to(self.dtype))
        for level, classifier in enumerate(self.classifiers):
            weight, bias = classifier.text_map.classifier(prompts.classes)
            vocabulary |= {f"weight{level}": weight, f"bias{level}": bias + prompts.bias}
        if self.head.extensions:
            vocabulary["extension"] = prompts.extension
        return {name: value.to(self.dtype).contiguous() for name, value in vocabulary.items()}

    def maps(self, pixels: Tensor, vocabulary: dict[str, Tensor]) -> Sequence[Tensor]:
        features = self.backbone(pixels.permute(0, 3, 1, 2).to(self.dtype))
        return self.neck(features, vocabulary) if hasattr(self.neck, "guides") else self.neck(features)

    def logits(self, maps: Sequence[Tensor], vocabulary: dict[str, Tensor]) -> Tensor:
        """(B, A, P)."""
        levels = [
            functional.linear(classifier(x).flatten(2).mT, vocabulary[f"weight{level}"], vocabulary[f"bias{level}"])
            for level, (classifier, x) in enumerate(zip(self.classifiers, maps, strict=True))
        ]
        logits = torch.cat(levels, 1)
        if self.head.extensions:
            logits = logits + functional.linear(self.head.extension_features(maps), vocabulary["extension"])
        return logits

    def forward(self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor) -> Candidates:
        maps = self.maps(pixels, vocabulary)
        logits = self.logits(maps, vocabulary)
        floor = score_thr.logit()
        images, anchors = (logits.amax(2).float() > floor).nonzero().unbind(1)
        passing = logits[images, anchors].float()
        rows, labels = (passing > floor).nonzero().unbind(1)
        bins = by_anchor(self.head.reg_preds, maps)[images, anchors].unflatten(1, (4, self.head.reg_max))
        boxes = decode_boxes(bins, self.head.anchors(maps)[anchors])
        candidates = Candidates(images[rows], labels, passing[rows, labels].sigmoid(), boxes[rows])
        coefficients, prototypes = self.head.mask_parts(maps)
        if coefficients is None or prototypes is None:
            return candidates
        return candidates._replace(
            coefficients=coefficients[images, anchors].float()[rows], prototypes=prototypes.float()
        )
