"""EdaDet for inference. With the prompts fixed, the text path is one matrix."""

from copy import deepcopy
from itertools import pairwise
from typing import TYPE_CHECKING, cast

import torch
from open_clip.modified_resnet import ModifiedResNet
from timm.models import ResNet
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from edadet.dense_clip import DenseClip
from edadet.folded_base import FoldedProposalScorer, as_images, named_views
from edadet.frozen_features import propose_and_embed
from edadet.joined_clip import JoinedDenseClip
from edadet.pooling import kth_best
from edadet.proposals import PublicDetrProposer
from openvocab.errors import UserError
from openvocab.models.feature_cache import Features
from openvocab.models.prompt_scan import PROMPTS_PER_STEP

if TYPE_CHECKING:
    from edadet.detector import EdaDet

_BATCH_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, FrozenBatchNorm2d)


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


def _traces_any_shape(clip: nn.Module | None) -> bool:
    """Tell whether one trace of an image tower is known to hold for all image sizes."""
    if isinstance(clip, JoinedDenseClip):
        return all(map(_traces_any_shape, clip.towers))
    return clip is None or isinstance(clip, DenseClip)


class FoldedEdaDet(FoldedProposalScorer):
    """A frozen copy of an `EdaDet`, with its CLIP image tower, from pixels to candidates.

    proposals_only: leaves out the classifier, so that every proposal answers every prompt with its objectness.
    """

    is_converted_for_cpus = False  # OpenVINO would run the transformer in bf16; see `set_precision`

    @torch.no_grad()
    def __init__(self, model: "EdaDet", proposals_only: bool = False) -> None:
        if proposals_only:
            super().__init__(None, nn.ModuleList(), None, None)
            clip, self.objectness_power = None, 1.0
        else:
            super().__init__(model.classifier, model.extensions, model.background, model.background_embeddings())
            clip, self.objectness_power = model.clip(), model.objectness_power
        self.proposer, self.mask_head, self.clip = deepcopy((model.proposer, model.mask_head, clip))
        self.split, self.frozen_features = model.learned.split, model.frozen_features
        self.has_dense_path = self.proposer.has_fixed_shapes
        self.takes_any_shape = self.proposer.backbone_adapter.traces_any_shape and _traces_any_shape(self.clip)
        self.is_misled_by_padding = isinstance(self.proposer, PublicDetrProposer)  # its training masked the padding
        self.eval()
        fuse_resnet_norms(self)
        self.requires_grad_(False).to(memory_format=torch.channels_last)

    def set_precision(self, dtype: torch.dtype) -> None:
        """Set the backbone's and CLIP's. The transformer stays in float32: in bf16 its boxes would be pixels off."""
        for module in filter(None, (self.proposer.backbone, self.clip)):
            module.to(dtype)

    def fold(self, embeddings: Tensor) -> dict[str, Tensor]:
        prompts = self.split(embeddings[None])
        return {"bias": prompts.bias} if self.classifier is None else self.fold_classes(prompts)

    def extract_features(self, pixels: Tensor) -> Features:
        if torch.jit.is_tracing() and not self.proposer.exportable:
            raise UserError(f"A model with an {type(self.proposer).__name__} can't be exported.")
        images = as_images(pixels)
        proposals, semantics = propose_and_embed(
            images, self.proposer, self.classifier, self.clip, self.frozen_features
        )
        features = {
            "objectness": proposals.objectness.sigmoid() ** self.objectness_power,
            "corners": proposals.corners(),
            "pixel_boxes": proposals.pixel_boxes(images),
        } | named_views(semantics.views)
        if self.mask_head is not None:
            coefficients, prototypes = self.mask_head(proposals.queries, proposals.stages)
            features |= {"mask_coefficients": coefficients, "mask_prototypes": prototypes}
        return features

    def pixel_boxes(self, features: Features) -> Tensor:
        return features["pixel_boxes"]

    def pair_scores(self, features: Features, vocabulary: dict[str, Tensor], score_thr: Tensor | None) -> Tensor:
        boxes, objectness = features["corners"], features["objectness"]
        if self.classifier is None:
            return objectness[..., None] + 0 * vocabulary["bias"]
        if not self.goes_in_parts(vocabulary):
            log_map = self.prompt_log_map(features, vocabulary)
            return self.classifier.detection_scores(log_map, boxes, objectness, score_thr)
        scores = boxes.new_empty(*objectness.shape, self.prompt_count(vocabulary))
        parts = self.prompt_log_map_parts(features, vocabulary)
        for log_map, own in zip(parts, scores.split(PROMPTS_PER_STEP, 2), strict=True):
            own.copy_(self.classifier.detection_scores(log_map, boxes, objectness, score_thr))
        return scores.masked_fill_(scores < kth_best(scores, self.classifier.labels), -1)
