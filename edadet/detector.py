"""The detector: class-agnostic proposals, and a classifier that names them."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn
from torchvision.ops import box_iou

from edadet.classifier import Classes, Classifier, Semantics
from edadet.folding import FoldedEdaDet, added_features
from edadet.masks import MaskHead
from edadet.memory import PictureMemory
from edadet.prompts import LEFT_OUT, Background, as_classes
from edadet.proposals import Proposals
from edadet.set_loss import corners, target_boxes
from openvocab.data.batch import Batch
from openvocab.files import class_list
from openvocab.models.base import OpenVocabularyDetector
from openvocab.models.mask_loss import mask_loss
from openvocab.text.encoders import Unregistered

_FALSE_ALARMS, _FALSE_ALARM_IOU = 16, 0.3


@MODELS.register_module()
class EdaDet(OpenVocabularyDetector):
    """proposer, classifier: their configs. Without a classifier, every proposal answers every prompt.
    clip: the config of the image tower that goes with the text encoder. It is frozen, and no part of the state.
    background: the fields of `Background`, or None for none. Only fine-tuning's training sees these names.
    objectness_power: a detection's score is its objectness to this power, times its class score.
    """

    scope = "mmdet"
    mask_modules = ("mask_head",)
    finetuning_lr = 1e-4
    remembers_pictures = True

    def __init__(
        self,
        proposer: dict[str, Any],
        classifier: dict[str, Any] | None = None,
        clip: dict[str, Any] | None = None,
        background: dict[str, Any] | None = None,
        objectness_power: float = 1.0,
        class_weight: float = 2.0,
        mask_weight: float = 5.0,
        extensions: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(extensions=extensions, **kwargs)
        width = self.text_encoder.dim
        self.proposer = MODELS.build(proposer)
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
        self.objectness_power, self.class_weight, self.mask_weight = objectness_power, class_weight, mask_weight
        self._clip_config, self._clip, self._memory = clip, Unregistered(), Unregistered()
        self._training_background: Tensor | None = None

    def init_weights(self) -> None:
        self.proposer.init_weights()
        self.load_state_dict(self._with_own_layers(self.proposer.state_dict(prefix="proposer.")), strict=False)

    def adapt_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._with_own_layers(super().adapt_state(state))

    def _with_own_layers(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """A classifier's decoder layers start as copies of the proposer's."""
        sources = {key: key.replace("classifier.layers.", "proposer.detr.decoder.layers.") for key in self.state_dict()}
        return {key: state[source] for key, source in sources.items() if source in state} | state

    def clip(self) -> Any:
        """The image tower if the classifier needs one now, loaded on first use."""
        if not (self.classifier and self.classifier.uses_clip):
            return None
        if self._clip.value is None:
            self._clip.value = MODELS.build(self._clip_config or {"type": "OpenClipDense"})
        return self._clip.value.to(self.learned.zeros.device, memory_format=torch.channels_last)

    def background_embeddings(self) -> Tensor | None:
        if self.background is None:
            return None
        return torch.from_numpy(self.text_encoder.embed(class_list(self.background.names))).to(
            self.learned.zeros.device
        )

    def prepare_training(self, prompts: Sequence[str], device: torch.device) -> None:
        self._training_background = self.background_embeddings() if self.learned.names else None
        super().prepare_training(prompts, device)
        trained = [name for name, parameter in self.named_parameters() if parameter.requires_grad]
        only_prompts = all(name.startswith(("learned.", "extensions.")) for name in trained)
        self._memory.value = PictureMemory() if only_prompts else None

    def perceive(self, images: Tensor) -> tuple[Proposals, Semantics]:
        """All that does not depend on the prompts."""
        proposals = self.proposer(images)
        if self.classifier is None:
            return proposals, Semantics([], {})
        return proposals, self.classifier.semantics(images, proposals, self.clip())

    def _recall(self, images: Tensor) -> tuple[Proposals, Semantics]:
        def look(image: Tensor) -> list[Tensor]:
            proposals, semantics = self.perceive(image)
            return [proposals.objectness, proposals.boxes, *semantics.views]

        objectness, boxes, *views = self._memory.value(look, images)
        return Proposals(objectness, boxes, [], boxes[..., :0], [], []), Semantics(views, {})

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        proposals, semantics = (self._recall if self._memory.value else self.perceive)(batch.images())
        masks = self.mask_head(proposals.queries, proposals.stages) if self.mask_head and self.trains_masks else None
        with torch.autocast(batch.pixels.device.type, enabled=False):
            losses, matched = self.proposer.loss(proposals, batch)
            if self.classifier:
                losses["loss_cls"] = self.class_weight * self._class_loss(proposals, semantics.views, matched, batch)
            if masks:
                coefficients, prototypes = masks[0][batch.owners, matched][:, None], masks[1]
                objects, shares = torch.arange(len(matched), device=matched.device), (matched >= 0).float()
                total = mask_loss(coefficients, prototypes, objects[:, None], shares[:, None], batch)
                losses["loss_mask"] = self.mask_weight * total / len(batch.pixels)
        return losses | semantics.losses

    def _training_classes(self, batch: Batch) -> Classes:
        assert self.classifier
        prompts, temperature = self.learned.split(self.embeddings(batch)), self.classifier.temperature
        classes = as_classes(prompts._replace(bias=prompts.bias + LEFT_OUT * batch.blank), temperature)
        if self.background is None or self._training_background is None:
            return classes
        return self.background.append(classes, prompts.text, self._training_background, temperature)

    def _class_loss(self, proposals: Proposals, views: list[Tensor], matched: Tensor, batch: Batch) -> Tensor:
        """Cross-entropy on the matched proposals. With background classes, false alarms are trained as those."""
        assert self.classifier
        log_maps = self.classifier.log_map(views, self._training_classes(batch), added_features(self.extensions, views))
        count, named = batch.prompt_ids.shape[1], (matched >= 0) & (batch.labels >= 0)
        with_alarms = self._training_background is not None and batch.unknown is None
        with_alarms = with_alarms and count < ((self.background and self.background.below) or count + 1)
        total = 0 * log_maps[:, 0, 0, 0].sum()  # every rank must use every parameter
        per_box = (each.split(batch.counts) for each in (matched, batch.labels, named))
        pictures = zip(log_maps, proposals.corners().detach(), proposals.objectness.detach(), strict=True)
        for (log_map, boxes, objectness), targets, chosen, labels, own in zip(
            pictures, target_boxes(batch), *per_box, strict=True
        ):
            log_scores = self.classifier.log_scores(log_map, boxes, chosen[own])
            total = total - log_scores.gather(1, labels[own, None]).sum()
            if with_alarms:
                apart = (box_iou(boxes, corners(targets)) < _FALSE_ALARM_IOU).all(1)
                weights, alarms = (objectness.sigmoid() ** self.objectness_power * apart).topk(
                    min(_FALSE_ALARMS, len(boxes))
                )
                total = total - weights @ self.classifier.log_scores(log_map, boxes, alarms)[:, count:].logsumexp(1)
        return total / named.sum().clamp(min=1)

    def folded(self) -> FoldedEdaDet:
        return FoldedEdaDet(self)
