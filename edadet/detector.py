"""The detector: class-agnostic proposals, and a classifier that names them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn
from torchvision.ops import box_iou

from edadet.boxes import corners, target_boxes
from edadet.classifier import Classes, Classifier, Semantics
from edadet.dense_clip import FrozenTower
from edadet.folded_base import added_features, named_views, views_of
from edadet.folding import FoldedEdaDet
from edadet.frozen_features import FrozenFeatures, propose_and_embed
from edadet.masks import MaskHead
from edadet.prompts import Background, background_embeddings, training_classes
from edadet.proposals import DetrProposer, Proposals, Proposer
from edadet.set_loss import normalisers
from edadet.stock_parts import build_loss
from openvocab.errors import UserError
from openvocab.loading.batch import Batch
from openvocab.models.base import FinetuningDefaults, OpenVocabularyDetector
from openvocab.models.feature_cache import FeatureCache, Features
from openvocab.models.mask_loss import mask_loss
from openvocab.text.encoders import SharedRef

_FALSE_ALARMS, _FALSE_ALARM_IOU = 16, 0.3


@MODELS.register_module()
class EdaDet(OpenVocabularyDetector):
    """Proposes boxes without classes, and scores each against the prompts.

    proposer, classifier: their configs. Without a classifier, every proposal answers every prompt.
    clip: the config of the image tower that goes with the text encoder. It is frozen, and no part of the state.
    background: the fields of `Background`, or None for none. Only fine-tuning's training sees these names.
    objectness_power: a detection's score is its objectness to this power, times its class score.
    class_weight: that of the built-in cross-entropy. The default is 2.
    loss_cls: the config of one of MMDetection's classification losses, in its place.
    mask_weight: that of the mask loss.
    """

    scope = "mmdet"
    normalises_by_step = True
    finetuning = FinetuningDefaults(lr=1e-4, augment_when_frozen=False)

    def __init__(
        self,
        proposer: dict[str, Any],
        classifier: dict[str, Any] | None = None,
        clip: dict[str, Any] | None = None,
        background: dict[str, Any] | None = None,
        objectness_power: float = 1.0,
        class_weight: float | None = None,
        mask_weight: float = 5.0,
        extensions: Sequence[int] = (),
        loss_cls: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(extensions=extensions, **kwargs)
        width = self.text_encoder.dim
        self.proposer: Proposer = MODELS.build(proposer)
        self.classifier: Classifier | None = None
        if classifier:
            self.classifier = MODELS.build({"proposer": self.proposer, "text_width": width} | classifier)
        self.mask_head = MaskHead(self.proposer.channels, self.proposer.width) if self.predicts_masks else None
        self.extensions = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, 4 * each, 1), nn.GroupNorm(1, 4 * each), nn.ReLU(), nn.Conv2d(4 * each, each, 1)
            )
            for each in extensions
        )
        self.background = None if background is None else Background(**background)
        if loss_cls and (class_weight is not None or not classifier):
            raise UserError("`loss_cls` needs a classifier, and has its own `loss_weight` in place of `class_weight`.")
        self.loss_cls = build_loss("loss_cls", loss_cls)
        if class_weight is None:
            class_weight = loss_cls.get("loss_weight", 1.0) if loss_cls else 2.0
        self.objectness_power, self.class_weight, self.mask_weight = objectness_power, class_weight, mask_weight
        self._clip = FrozenTower(clip or {"type": "OpenClipDense"}, width)
        self._proposer_config = proposer
        self.frozen_features: FrozenFeatures | None = None
        self._feature_cache: SharedRef[FeatureCache] = SharedRef()
        self._training_background: Tensor | None = None

    def mask_layers(self) -> list[nn.Module]:
        return [] if self.mask_head is None else [self.mask_head]

    def compiled_parts(self) -> list[nn.Module]:
        return [self.proposer.backbone]

    def extension_heads(self) -> list[nn.Module]:
        return list(self.extensions)

    def init_weights(self) -> None:
        self.proposer.init_weights()
        self.load_state_dict(self._with_own_layers(self.proposer.state_dict(prefix="proposer.")), strict=False)

    def adapt_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._with_own_layers(super().adapt_state(state))

    def _with_own_layers(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """A classifier's decoder layers start as copies of the proposer's."""
        sources = {key: key.replace("classifier.layers.", "proposer.detr.decoder.layers.") for key in self.state_dict()}
        return {key: state[source] for key, source in sources.items() if source in state} | state

    def clip(self) -> nn.Module | None:
        """Give the image tower if the classifier needs one now, loaded on first use."""
        if not (self.classifier and self.classifier.uses_clip):
            return None
        return self._clip.on(self.device)

    def keep_frozen_features(self, folder: Path) -> None:
        if self.predicts_masks or not isinstance(self.proposer, DetrProposer):
            raise UserError("`feature_cache` keeps too little for masks or for an RPN. Remove it from the config.")
        self.frozen_features = FrozenFeatures(
            folder, self.proposer, self._proposer_config, self.clip(), self._clip.config
        )

    def background_embeddings(self) -> Tensor | None:
        """Give the (N, D) embeddings of the background names, or None if there are none."""
        return background_embeddings(self.background, self.text_encoder, self.device)

    def prepare_training(self, prompts: Sequence[str], device: torch.device) -> None:
        self._training_background = self.background_embeddings() if self.learned.names else None
        super().prepare_training(prompts, device)
        of_prompts = {*self.learned.parameters(), *self.extensions.parameters()}
        only_prompts = all(each in of_prompts for each in self.parameters() if each.requires_grad)
        self._feature_cache.value = FeatureCache() if only_prompts else None
        self.clip()  # so that the first step does not wait for its upload

    def extract_features(self, images: Tensor) -> tuple[Proposals, Semantics]:
        """Compute all that does not depend on the prompts, from (B, 3, H, W) RGB in [0, 1]."""
        return propose_and_embed(images, self.proposer, self.classifier, self.clip(), self.frozen_features)

    def _cached_features(self, cache: FeatureCache, images: Tensor) -> tuple[Proposals, Semantics]:
        def extract(image: Tensor) -> Features:
            proposals, semantics = self.extract_features(image)
            return {"objectness": proposals.objectness, "boxes": proposals.boxes} | named_views(semantics.views)

        features = cache(extract, images)
        objectness, boxes = features["objectness"], features["boxes"]
        return Proposals(objectness, boxes, [], boxes[..., :0], [], []), Semantics(views_of(features), {})

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        if cache := self._feature_cache.value:
            proposals, semantics = self._cached_features(cache, batch.images())
        else:
            proposals, semantics = self.extract_features(batch.images())
        padded, masks = batch.padded, None
        if self.mask_head and batch.masks is not None:
            masks = self.mask_head(proposals.queries, proposals.stages)
        with torch.autocast(self.device.type, enabled=False):
            losses, by_image = self.proposer.loss(proposals, batch)
            matched = torch.full_like(padded.labels, -1).scatter(0, padded.by_image.flatten(), by_image.flatten())
            if self.classifier:
                losses["loss_cls"] = self._class_loss(proposals, semantics.views, matched, batch)
            if masks:
                coefficients, prototypes = masks[0][padded.owners, matched.clamp(min=0)], masks[1]
                gt_inds, weights = torch.arange(len(matched), device=self.device), (matched >= 0).float()
                total = mask_loss(coefficients[:, None], prototypes, gt_inds[:, None], weights[:, None], padded)
                losses["loss_mask"] = self.mask_weight * total / len(batch.pixels)
        return losses | semantics.losses

    def _training_classes(self, batch: Batch) -> Classes:
        assert self.classifier
        prompts, temperature = self.learned.split(self.embeddings(batch)), self.classifier.temperature
        return training_classes(prompts, batch.blank, temperature, self.background, self._training_background)

    def _class_loss(self, proposals: Proposals, views: list[Tensor], matched: Tensor, batch: Batch) -> Tensor:
        """Compute the class loss of the matched proposals. matched: (N,) each padded box's proposal, or -1."""
        assert self.classifier
        log_map = self.classifier.log_map(views, self._training_classes(batch), added_features(self.extensions, views))
        images, labels, chosen = batch.padded.owners, batch.padded.labels, matched.clamp(min=0)
        boxes = proposals.corners().detach()[images, chosen]
        has_class, count = (matched >= 0) & (labels >= 0), normalisers(batch)[1]
        if self.loss_cls:
            logits, targets = self.classifier.loss_inputs(
                self.loss_cls, log_map, boxes, images, chosen, labels.clamp(min=0)
            )
            loss = self.loss_cls(logits[has_class], targets[has_class], avg_factor=count)
        else:
            losses = self.classifier.cross_entropy(log_map, boxes, images, chosen, labels.clamp(min=0))
            loss = self.class_weight * ((losses * has_class).sum() / count)
        if self._trains_false_alarms(batch):
            loss = loss + self.class_weight * self._false_alarm_loss(proposals, log_map, batch) / count
        return loss

    def _trains_false_alarms(self, batch: Batch) -> bool:
        """Whether the background classes take part, and what is not annotated is known to be none of the prompts."""
        if self.background is None or self._training_background is None or batch.ignore_mask is not None:
            return False
        return self.background.below is None or batch.prompt_ids.shape[1] < self.background.below

    def _false_alarm_loss(self, proposals: Proposals, log_map: Tensor, batch: Batch) -> Tensor:
        """Trains the most confident proposals that overlap no annotation as any of the background classes."""
        assert self.classifier
        boxes, valid = proposals.corners().detach(), batch.padded.valid[batch.padded.by_image]
        apart = ((box_iou(boxes, corners(target_boxes(batch))) < _FALSE_ALARM_IOU) | ~valid[:, None]).all(2)
        confidence = proposals.objectness.detach().sigmoid() ** self.objectness_power * apart
        weights, alarms = confidence.topk(min(_FALSE_ALARMS, boxes.shape[1]))
        images = torch.arange(len(boxes), device=self.device)[:, None].expand_as(alarms)
        chosen = boxes[images, alarms].flatten(0, 1), images.flatten(), alarms.flatten()
        background = self.classifier.log_total(log_map[:, batch.prompt_ids.shape[1] :], *chosen)
        return weights.flatten() @ (self.classifier.log_total(log_map, *chosen) - background)

    def folded(self) -> FoldedEdaDet:
        return FoldedEdaDet(self)

    def folded_proposals(self) -> FoldedEdaDet:
        return FoldedEdaDet(self, proposals_only=True)
