"""EdaDet over the boxes of another open-vocabulary detector, whose scores take the trained map's place in Eq. 4."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, cast

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional

from edadet.alignment import DenseClassifier
from edadet.classifier import as_probabilities
from edadet.dense_clip import FrozenTower
from edadet.folded_base import FoldedProposalScorer, as_images, named_views, views_of
from edadet.paired_text import PairedTextEncoder
from edadet.prompts import Background, background_embeddings, training_classes
from openvocab.errors import UserError
from openvocab.loading.batch import Batch
from openvocab.models.base import FinetuningDefaults, OpenVocabularyDetector
from openvocab.models.box_scorer import BoxScorer
from openvocab.models.feature_cache import FeatureCache, Features
from openvocab.models.prompt_scan import PROMPTS_PER_STEP


def ensemble_scores(own: Tensor, pooled: Tensor, clip_weight: float) -> Tensor:
    """Compute Eq. 4 for pairs of a box and a prompt: the geometric mean of the scorer's score and the map's."""
    return own ** (1 - clip_weight) * pooled**clip_weight


@MODELS.register_module()
class EnsembledEdaDet(OpenVocabularyDetector):
    """Rescores a detector's boxes with a frozen dense map.

    scorer: the config of a `BoxScorer`.
    clip: that of the dense image tower. It is frozen, and no part of the state.
    text_encoder: that of a `PairedTextEncoder`, with the text encoders of those two.
    clip_weight: λ of Eq. 4, the map's share of a score.
    labels: for how many of its best prompts, by the scorer's scores, a box is rescored and reported.
    temperature, bins, top: see `DenseClassifier`.
    background: the fields of `Background`, or None for none.
    kwargs: as for `OpenVocabularyDetector`. It has no mask head, and `masks` adds none.
    """

    finetuning = FinetuningDefaults(lr=1e-5, augment_when_frozen=False)
    text_encoder: PairedTextEncoder

    def __init__(
        self,
        scorer: dict[str, Any],
        clip: dict[str, Any],
        text_encoder: dict[str, Any],
        clip_weight: float = 0.3,
        labels: int = 32,
        temperature: float = 0.01,
        bins: int = 14,
        top: int = 100,
        background: dict[str, Any] | None = None,
        extensions: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(text_encoder, **kwargs)
        if not isinstance(self.text_encoder, PairedTextEncoder):
            raise UserError("EnsembledEdaDet needs a PairedTextEncoder, with the scorer's text encoder and CLIP's.")
        if extensions:
            raise UserError("EnsembledEdaDet has no heads for --mode extend. Use --mode prompts or full.")
        if not 0 < clip_weight < 1:
            raise UserError(f"`clip_weight` is {clip_weight}. It must be above 0 and below 1.")
        self.scorer: BoxScorer = MODELS.build(scorer)
        self.classifier = DenseClassifier(
            None, self.text_encoder.clip.dim, clip_weight=1, bins=bins, top=top, temperature=temperature, labels=labels
        )
        self.clip_weight = clip_weight
        self.background = None if background is None else Background(**background)
        self._clip = FrozenTower(clip, self.text_encoder.clip.dim)
        self._cache = FeatureCache()
        self._training_background: Tensor | None = None

    @classmethod
    def default_finetuning_mode(cls, config: dict[str, Any]) -> str:
        """Learning prompts takes minutes on a CPU, where training the scorer would take hours."""
        return "prompts"

    def clip(self) -> nn.Module:
        """Give the dense image tower, loaded on first use."""
        return self._clip.on(self.device)

    def background_embeddings(self) -> Tensor | None:
        """Give the (N, D) embeddings of the background names, or None if there are none."""
        return background_embeddings(self.background, self.text_encoder.clip, self.device)

    def prepare_training(self, prompts: Sequence[str], device: torch.device) -> None:
        self._training_background = self.background_embeddings()
        super().prepare_training(prompts, device)
        self.clip()  # so that the first step does not wait for its upload

    def _extract_features(self, images: Tensor) -> Features:
        return self.scorer.extract_features(images) | named_views([self.clip()(images).dense])

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Give the scorer's own losses, and the cross-entropy of the map within the annotated boxes."""
        if any(each.requires_grad for each in cast(nn.Module, self.scorer).parameters()):
            features = self._extract_features(batch.images())
        else:
            features = self._cache.of_batch(self._extract_features, batch)
        own, dense = self.text_encoder.split(self.learned.split(self.embeddings(batch).float()))
        with torch.autocast(self.device.type, enabled=False):
            logits = self.scorer.logits(features, own.with_offset(self.scorer.offset_gain)) + own.bias[:, None]
            losses = self.scorer.losses(logits, self.scorer.boxes(features), batch)
            classes = training_classes(
                dense, batch.blank, self.classifier.temperature, self.background, self._training_background
            )
            log_map, padded = self.classifier.log_map(views_of(features), classes), batch.padded
            boxes, has_class = padded.boxes / batch.pixels.shape[1], padded.labels >= 0
            rows = torch.arange(len(boxes), device=self.device)
            by_box = self.classifier.cross_entropy(log_map, boxes, padded.owners, rows, padded.labels.clamp(min=0))
            return losses | {"loss_map": self.clip_weight * (by_box * has_class).sum() / has_class.sum().clamp(min=1)}

    def folded(self) -> "FoldedEnsemble":
        if self.predicts_masks:
            raise UserError("EnsembledEdaDet has no mask head. Leave out `masks`.")
        return FoldedEnsemble(self)


class FoldedEnsemble(FoldedProposalScorer):
    """A frozen copy of an `EnsembledEdaDet`, with its dense image tower, from pixels to candidates."""

    has_dense_path = True
    classifier: DenseClassifier

    @torch.no_grad()
    def __init__(self, model: EnsembledEdaDet) -> None:
        super().__init__(model.classifier, nn.ModuleList(), model.background, model.background_embeddings())
        self.scorer, self.clip = deepcopy((model.scorer, model.clip()))
        self.split, self.split_pair, self.clip_weight = model.learned.split, model.text_encoder.split, model.clip_weight
        self.eval().requires_grad_(False)

    def set_precision(self, dtype: torch.dtype) -> None:
        self.scorer.set_precision(dtype)
        self.clip.to(dtype)

    def fold(self, embeddings: Tensor) -> dict[str, Tensor]:
        own, dense = self.split_pair(self.split(embeddings[None]))
        weight = own.with_offset(self.scorer.offset_gain)
        return self.fold_classes(dense) | {"scorer_weight": weight, "scorer_bias": own.bias}

    def extract_features(self, pixels: Tensor) -> Features:
        images = as_images(pixels)
        one, (height, width) = torch.ones_like(images[:, :1, 0, :1]), map(int, images.shape[2:])
        input_size = torch.cat([one * width, one * height, one * width, one * height], 2)
        views = named_views([self.clip(images).dense])
        return self.scorer.extract_features(images) | views | {"input_size": input_size}

    def pixel_boxes(self, features: Features) -> Tensor:
        return self.scorer.boxes(features) * features["input_size"]

    def pair_scores(self, features: Features, vocabulary: dict[str, Tensor], score_thr: Tensor | None) -> Tensor:
        """Rescore each box's best prompts, so that the pooling does not grow with the vocabulary.

        The map's score is at most 1, which bounds the result. Only the pairs that this bound leaves open are pooled.
        """
        logits = self.scorer.logits(features, vocabulary["scorer_weight"]) + vocabulary["scorer_bias"][:, None]
        labels = self.classifier.labels
        padded = functional.pad(logits.sigmoid(), (0, labels))  # there may be fewer prompts than labels
        best, columns = padded.topk(labels)
        if score_thr is None:
            ranges = (torch.arange(count, device=best.device) for count in best.shape)
            pairs = tuple(each.flatten() for each in torch.meshgrid(*ranges, indexing="ij"))
        else:
            bounds = best ** (1 - self.clip_weight)
            # The best pair is always pooled, since not every backend takes an empty tensor.
            pairs = (bounds >= score_thr.minimum(bounds.max())).nonzero().unbind(1)
        images, rows, ranks = pairs
        own, columns = best[images, rows, ranks], columns[images, rows, ranks]
        prompts = columns * (own > 0)  # the padding borrows the first prompt's map
        maps = as_probabilities(self._log_maps_of(features, vocabulary, images, prompts))
        pooled = self.classifier.pooling.own_map_scores(maps, self.scorer.boxes(features).clamp(0, 1)[images, rows])
        scores = ensemble_scores(own, pooled, self.clip_weight)
        return torch.full_like(padded, -1).index_put((images, rows, columns), scores)[..., :-labels]

    def _log_maps_of(
        self, features: Features, vocabulary: dict[str, Tensor], images: Tensor, prompts: Tensor
    ) -> Tensor:
        """Give the (N, h, w) log maps of N pairs of an image and a prompt."""
        if not self.goes_in_parts(vocabulary):
            return self.prompt_log_map(features, vocabulary)[images, prompts]
        log_maps = torch.zeros((), device=prompts.device)
        for index, part in enumerate(self.prompt_log_map_parts(features, vocabulary)):
            in_part = prompts // PROMPTS_PER_STEP == index
            log_maps = part[images, prompts % PROMPTS_PER_STEP * in_part].where(in_part[:, None, None], log_maps)
        return log_maps
