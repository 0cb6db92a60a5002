"""EdaDet for inference. With the prompts fixed, the text path is one matrix."""

from collections.abc import Sequence
from copy import deepcopy
from functools import reduce
from itertools import pairwise
from typing import TYPE_CHECKING, cast

import torch
from open_clip.modified_resnet import ModifiedResNet
from timm.models import ResNet
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from edadet.classifier import Classes, view_logits
from edadet.pooling import kth_best
from edadet.prompts import as_classes
from edadet.proposals import Proposals
from openvocab.errors import UserError
from openvocab.inference.candidates import Candidates, DenseCandidates
from openvocab.models.base import FoldedDetector
from openvocab.models.prompt_scan import PROMPTS_PER_STEP, is_large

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


def _classes(vocabulary: dict[str, Tensor]) -> Classes:
    return Classes(vocabulary["weight"], vocabulary["bias"], vocabulary.get("extension", vocabulary["bias"]))


def _parts(classes: Classes, count: int | None = None) -> list[Classes]:
    """Split the classes, or the first `count` of them, into views of a few at a time."""
    columns = (each[:, :count].split(PROMPTS_PER_STEP, 1) for each in classes)
    return [Classes(*part) for part in zip(*columns, strict=True)]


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

    def _features(self, pixels: Tensor) -> tuple[Proposals, list[Tensor]]:
        """Give the proposals, and the classifier's views if there is one."""
        images = pixels.permute(0, 3, 1, 2).float().flip(1).contiguous(memory_format=torch.channels_last) / 255
        proposals = self.proposer(images)
        if self.classifier is None:
            return proposals, []
        return proposals, self.classifier.semantics(images, proposals, self.clip).views

    def _prompt_count(self, class_count: int) -> int:
        """Count the classes that are prompts. The background's come after them."""
        return class_count - (0 if self.background_text is None else len(self.background_text))

    def _log_maps(self, views: Sequence[Tensor], vocabulary: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Give the prompts' log map, and the background classes'."""
        if self.classifier is None:
            return vocabulary["bias"], vocabulary["bias"]
        log_map = self.classifier.log_map(views, _classes(vocabulary), added_features(self.extensions, views))
        count = self._prompt_count(log_map.shape[1])
        return log_map[:, :count], log_map[:, count:]

    def _scored_proposals(
        self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor | None
    ) -> tuple[Proposals, Tensor]:
        """Give the proposals and the result of `_score`."""
        proposals, views = self._features(pixels)
        if views and not torch.jit.is_tracing() and is_large(vocabulary["bias"].shape[1]):
            return proposals, self._score_in_parts(proposals, views, _classes(vocabulary), score_thr)
        return proposals, self._score(proposals, self._log_maps(views, vocabulary)[0], score_thr)

    def _score_in_parts(
        self, proposals: Proposals, views: Sequence[Tensor], classes: Classes, score_thr: Tensor | None
    ) -> Tensor:
        """Do `_score` with a few classes' maps at a time, after a first pass for the softmaxes' denominators."""
        assert self.classifier is not None
        added, count = added_features(self.extensions, views), self._prompt_count(classes.bias.shape[1])
        log_sums = []
        for index, view in enumerate(views):
            logits = (view_logits(view, part, added if index == 0 else None) for part in _parts(classes))
            log_sums.append(reduce(torch.logaddexp, (each.logsumexp(1, keepdim=True) for each in logits)))
        scores = proposals.boxes.new_empty(*proposals.objectness.shape, count)
        for part, own in zip(_parts(classes, count), scores.split(PROMPTS_PER_STEP, 2), strict=True):
            own.copy_(self._score(proposals, self.classifier.log_map(views, part, added, log_sums), score_thr))
        return scores.masked_fill_(scores < kth_best(scores, self.classifier.labels), -1)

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
        return self._candidates(pixels, *self._scored_proposals(pixels, vocabulary, score_thr), score_thr)

    def _candidates(self, pixels: Tensor, proposals: Proposals, scores: Tensor, score_thr: Tensor) -> Candidates:
        images, rows, labels = places = (scores > score_thr).nonzero().unbind(1)
        return Candidates(images, labels, scores[places], *self._regions(pixels, proposals, images, rows))

    def forward_dense(
        self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor, count: int
    ) -> DenseCandidates:
        proposals, scores = self._scored_proposals(pixels, vocabulary, None)
        best, pairs = scores.where(scores > score_thr, 0).flatten(1).topk(min(count, scores[0].numel()))
        images, prompts = torch.arange(len(pixels), device=pixels.device)[:, None], scores.shape[2]
        return DenseCandidates(pairs % prompts, best, *self._regions(pixels, proposals, images, pairs // prompts))

    def forward_with_class_map(
        self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor
    ) -> tuple[Candidates, Tensor]:
        if self.classifier is None or not self.classifier.has_class_map():
            raise UserError("A class map needs dense alignment, which this EdaDet lacks. Leave out --maps.")
        proposals, views = self._features(pixels)
        prompts, background = self._log_maps(views, vocabulary)
        size = [side // 4 for side in pixels.shape[1:3]]
        labels = nn.functional.interpolate(torch.cat([prompts, background], 1), size, mode="bilinear").argmax(1)
        class_map = labels.masked_fill(labels >= prompts.shape[1], -1)
        return self._candidates(pixels, proposals, self._score(proposals, prompts, score_thr), score_thr), class_map
