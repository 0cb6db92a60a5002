"""EdaDet for inference. With the prompts fixed, the text path is one matrix."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import pairwise
from typing import TYPE_CHECKING, cast

import torch
from open_clip.modified_resnet import ModifiedResNet
from timm.models import ResNet
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from edadet.classifier import Classes
from edadet.prompts import as_classes
from edadet.proposals import Proposals
from openvocab.errors import UserError
from openvocab.inference.candidates import Candidates, DenseCandidates
from openvocab.models.base import FoldedDetector

if TYPE_CHECKING:
    from edadet.detector import EdaDet

_BATCH_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, FrozenBatchNorm2d)


def added_features(extensions: nn.ModuleList, views: Sequence[Tensor]) -> Tensor | None:
    """Run the heads that fine-tuning added on the finest view, for (B, E, h, w). Without any it gives None."""
    return torch.cat([head(views[0]) for head in extensions], 1) if extensions else None


def fuse_resnet_norms(root: nn.Module) -> None:
    """Fold each BatchNorm of timm's and CLIP's ResNets into the convolution that is listed, and so run, before it."""
    for network in root.modules():
        if not isinstance(network, ResNet | ModifiedResNet):
            continue
        for module in list(network.modules()):
            for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, _BATCH_NORMS):
                    setattr(module, conv_name, nn.utils.fuse_conv_bn_eval(conv, cast(nn.BatchNorm2d, norm)))
                    setattr(module, norm_name, nn.Identity())


class FoldedEdaDet(FoldedDetector):
    """A frozen copy of an `EdaDet`, with its CLIP image tower, from pixels to candidates."""

    takes_any_shape = False  # a traced DETR keeps its positional encodings

    @torch.no_grad()
    def __init__(self, model: "EdaDet") -> None:
        super().__init__()
        parts = model.proposer, model.classifier, model.mask_head, model.extensions, model.clip()
        self.proposer, self.classifier, self.mask_head, self.extensions, self.clip = deepcopy(parts)
        self.split, self.objectness_power = model.learned.split, model.objectness_power
        self.background, self.background_text = model.background, model.background_embeddings()
        self.has_dense_path = self.proposer.has_fixed_shapes
        self.eval()
        fuse_resnet_norms(self)
        self.requires_grad_(False).to(memory_format=torch.channels_last)

    def set_precision(self, dtype: torch.dtype) -> None:
        """Set the backbone's and CLIP's. The transformer stays in float32: in bf16 its boxes would be pixels off."""
        for module in filter(None, (self.proposer.backbone, self.clip)):
            module.to(dtype)

    def fold(self, embeddings: Tensor) -> dict[str, Tensor]:
        prompts = self.split(embeddings[None])
        if self.classifier is None:
            return {"bias": prompts.bias}
        classes = as_classes(prompts, self.classifier.temperature)
        if self.background and self.background_text is not None:
            classes = self.background.append(classes, prompts.text, self.background_text, self.classifier.temperature)
        return {name: value for name, value in classes._asdict().items() if name != "extension" or self.extensions}

    def _log_maps(self, pixels: Tensor, vocabulary: dict[str, Tensor]) -> tuple[Proposals, Tensor, Tensor]:
        """The proposals, the prompts' log map, and the background classes'."""
        images = pixels.permute(0, 3, 1, 2).float().flip(1).contiguous(memory_format=torch.channels_last) / 255
        proposals = self.proposer(images)
        if self.classifier is None:
            return proposals, vocabulary["bias"], vocabulary["bias"]
        views = self.classifier.semantics(images, proposals, self.clip).views
        classes = Classes(vocabulary["weight"], vocabulary["bias"], vocabulary.get("extension", vocabulary["bias"]))
        log_map = self.classifier.log_map(views, classes, added_features(self.extensions, views))
        count = log_map.shape[1] - (0 if self.background_text is None else len(self.background_text))
        return proposals, log_map[:, :count], log_map[:, count:]

    def _score(self, proposals: Proposals, log_map: Tensor, score_thr: Tensor | None) -> Tensor:
        """The proposals' (B, Q, P) scores. score_thr: as in `Classifier.detection_scores`."""
        objectness = proposals.objectness.sigmoid() ** self.objectness_power
        if self.classifier is None:
            return objectness[..., None] + 0 * log_map
        return self.classifier.detection_scores(log_map, proposals.corners(), objectness, score_thr)

    def _regions(self, pixels: Tensor, proposals: Proposals, images: Tensor, rows: Tensor) -> list[Tensor]:
        """The boxes of the chosen proposals, and with masks their coefficients and the prototypes."""
        boxes = proposals.pixel_boxes(pixels.permute(0, 3, 1, 2))[images, rows]
        if self.mask_head is None:
            return [boxes]
        coefficients, prototypes = self.mask_head(proposals.queries, proposals.stages)
        return [boxes, coefficients[images, rows], prototypes]

    def forward(self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor) -> Candidates:
        if torch.jit.is_tracing() and not self.proposer.exportable:
            raise UserError(f"A model with an {type(self.proposer).__name__} can't be exported.")
        proposals, log_map, _ = self._log_maps(pixels, vocabulary)
        return self._candidates(pixels, proposals, log_map, score_thr)

    def _candidates(self, pixels: Tensor, proposals: Proposals, log_map: Tensor, score_thr: Tensor) -> Candidates:
        scores = self._score(proposals, log_map, score_thr)
        images, rows, labels = places = (scores > score_thr).nonzero().unbind(1)
        return Candidates(images, labels, scores[places], *self._regions(pixels, proposals, images, rows))

    def forward_dense(
        self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor, count: int
    ) -> DenseCandidates:
        proposals, log_map, _ = self._log_maps(pixels, vocabulary)
        scores = self._score(proposals, log_map, None)
        best, pairs = scores.where(scores > score_thr, 0).flatten(1).topk(min(count, scores[0].numel()))
        images, prompts = torch.arange(len(pixels), device=pixels.device)[:, None], scores.shape[2]
        return DenseCandidates(pairs % prompts, best, *self._regions(pixels, proposals, images, pairs // prompts))

    def forward_with_class_map(
        self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor
    ) -> tuple[Candidates, Tensor]:
        if self.classifier is None or not self.classifier.has_class_map():
            raise UserError("A class map needs dense alignment, which this EdaDet lacks. Leave out --maps.")
        proposals, prompts, background = self._log_maps(pixels, vocabulary)
        size = [side // 4 for side in pixels.shape[1:3]]
        labels = nn.functional.interpolate(torch.cat([prompts, background], 1), size, mode="bilinear").argmax(1)
        class_map = labels.masked_fill(labels >= prompts.shape[1], -1)
        return self._candidates(pixels, proposals, prompts, score_thr), class_map
