"""What every folded EdaDet shares: from a vocabulary to class maps, and from proposals' scores to candidates."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import reduce

import torch
from torch import Tensor, nn

from edadet.classifier import Classes, Classifier, synonym_surplus, view_logits
from edadet.prompts import Background, as_classes
from openvocab.errors import UserError
from openvocab.inference.candidates import Candidates, DenseCandidates
from openvocab.inference.synonyms import NO_SYNONYMS, SYNONYMS
from openvocab.models.base import FoldedDetector
from openvocab.models.feature_cache import Features
from openvocab.models.learned import PromptParts
from openvocab.models.prompt_scan import PROMPTS_PER_STEP, is_large
from openvocab.transfer import upload

_VIEW = "view_"


def as_images(pixels: Tensor) -> Tensor:
    """Turn (B, H, W, 3) uint8 BGR into (B, 3, H, W) RGB in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).float().flip(1).contiguous(memory_format=torch.channels_last) / 255


def named_views(views: Sequence[Tensor]) -> Features:
    """Give a classifier's views the names that they have among the features."""
    return {f"{_VIEW}{index}": view for index, view in enumerate(views)}


def views_of(features: Features) -> list[Tensor]:
    """Take the classifier's views out of the features, the finest first."""
    return [features[name] for name in sorted(features) if name.startswith(_VIEW)]


def added_features(extensions: nn.ModuleList, views: Sequence[Tensor]) -> Tensor | None:
    """Run the heads that fine-tuning added on the finest view, for (B, E, h, w). Without any it gives None."""
    return torch.cat([head(views[0]) for head in extensions], 1) if extensions else None


def _classes(vocabulary: dict[str, Tensor]) -> Classes:
    return Classes(vocabulary["weight"], vocabulary["bias"], vocabulary.get("extension", vocabulary["bias"]))


def _parts(classes: Classes, count: int | None = None) -> list[Classes]:
    """Split the classes, or the first `count` of them, into views of a few at a time."""
    columns = (each[:, :count].split(PROMPTS_PER_STEP, 1) for each in classes)
    return [Classes(*part) for part in zip(*columns, strict=True)]


def _log_denominator(view: Tensor, classes: Classes, added: Tensor | None, synonyms: Tensor) -> Tensor:
    """Give (B, 1, h · w) the logarithm of the denominator of a view's softmax, from a few classes at a time."""
    log_sums = (view_logits(view, part, added).logsumexp(1, keepdim=True) for part in _parts(classes))
    log_sum = reduce(torch.logaddexp, log_sums)
    surplus = torch.zeros_like(log_sum)
    for groups in synonyms.split(max(1, PROMPTS_PER_STEP // synonyms.shape[1])):
        part = Classes(*(each[:, groups.clamp(min=0).flatten()] for each in classes))
        surplus += synonym_surplus((view_logits(view, part, added) - log_sum).unflatten(1, groups.shape), groups)
    return log_sum + (1 - surplus).log()


class FoldedProposalScorer(FoldedDetector):
    """Scores each of a fixed number of proposals for each prompt.

    A subclass implements `fold`, `extract_features`, `pixel_boxes` and `pair_scores`. Its features include the
    `named_views`, and with masks "mask_coefficients" and "mask_prototypes".

    classifier, extensions: the detector's, which are copied.
    background, background_text: its `Background`, and the (N, D) embeddings of those names. Both may be None.
    """

    takes_any_shape = False  # unless a subclass knows that its parts do
    has_feature_split = True

    def __init__(
        self,
        classifier: Classifier | None,
        extensions: nn.ModuleList,
        background: Background | None,
        background_text: Tensor | None,
    ) -> None:
        super().__init__()
        self.classifier, self.extensions = deepcopy((classifier, extensions))
        self.background, self.background_text = background, background_text

    def pixel_boxes(self, features: Features) -> Tensor:
        """Give the proposals as (B, Q, 4) xyxy in input pixels."""
        raise NotImplementedError

    def pair_scores(self, features: Features, vocabulary: dict[str, Tensor], score_thr: Tensor | None) -> Tensor:
        """Give the (B, Q, P) scores of proposals and prompts. A pair that is never reported has a negative one.

        score_thr: scores below this need not be exact. With None, all are, and no shape depends on the data.
        """
        raise NotImplementedError

    def fold_classes(self, prompts: PromptParts) -> dict[str, Tensor]:
        """Give the classifier's part of the folded vocabulary, for prompts with a leading axis of 1."""
        assert self.classifier is not None
        classes = as_classes(prompts, self.classifier.temperature)
        if self.background and self.background_text is not None:
            classes = self.background.append(classes, prompts.text, self.background_text, self.classifier.temperature)
        folded = {name: value for name, value in classes._asdict().items() if name != "extension" or self.extensions}
        return folded | {SYNONYMS: upload(torch.tensor(NO_SYNONYMS), prompts.text.device)}

    def prompt_count(self, vocabulary: dict[str, Tensor]) -> int:
        """Count the classes that are prompts. The background's come after them."""
        return vocabulary["bias"].shape[1] - (0 if self.background_text is None else len(self.background_text))

    def goes_in_parts(self, vocabulary: dict[str, Tensor]) -> bool:
        """Whether the vocabulary is so large that `prompt_log_map_parts` should take the place of the whole map."""
        return not torch.jit.is_tracing() and is_large(vocabulary["bias"].shape[1])

    def _log_map(self, features: Features, vocabulary: dict[str, Tensor]) -> Tensor:
        assert self.classifier is not None
        views = views_of(features)
        added = added_features(self.extensions, views)
        return self.classifier.log_map(views, _classes(vocabulary), added, synonyms=vocabulary[SYNONYMS])

    def prompt_log_map(self, features: Features, vocabulary: dict[str, Tensor]) -> Tensor:
        """Give the prompts' (B, P, h, w) `Classifier.log_map`, without the background's."""
        return self._log_map(features, vocabulary)[:, : self.prompt_count(vocabulary)]

    def prompt_log_map_parts(self, features: Features, vocabulary: dict[str, Tensor]) -> Iterator[Tensor]:
        """Yield `prompt_log_map` for `PROMPTS_PER_STEP` prompts at a time, after a first pass for the denominators."""
        assert self.classifier is not None
        views, classes = views_of(features), _classes(vocabulary)
        added = added_features(self.extensions, views)
        log_sums = [
            _log_denominator(view, classes, added if index == 0 else None, vocabulary[SYNONYMS])
            for index, view in enumerate(views)
        ]
        for part in _parts(classes, self.prompt_count(vocabulary)):
            yield self.classifier.log_map(views, part, added, log_sums)

    def score_features(self, features: Features, vocabulary: dict[str, Tensor], score_thr: Tensor) -> Candidates:
        scores = self.pair_scores(features, vocabulary, score_thr)
        images, rows, labels = places = (scores > score_thr).nonzero().unbind(1)
        return Candidates(images, labels, scores[places], *self._regions(features, images, rows))

    def forward_dense(
        self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor, count: int
    ) -> DenseCandidates:
        features = self.extract_features(pixels)
        scores = self.pair_scores(features, vocabulary, None)
        best, pairs = scores.where(scores > score_thr, 0).flatten(1).topk(min(count, scores[0].numel()))
        images, prompts = torch.arange(len(pixels), device=pixels.device)[:, None], scores.shape[2]
        return DenseCandidates(pairs % prompts, best, *self._regions(features, images, pairs // prompts))

    def forward_with_class_map(
        self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor
    ) -> tuple[Candidates, Tensor]:
        if self.classifier is None or not self.classifier.has_class_map():
            raise UserError("A class map needs dense alignment, which this EdaDet lacks. Leave out --maps.")
        features, size = self.extract_features(pixels), [side // 4 for side in pixels.shape[1:3]]
        labels = nn.functional.interpolate(self._log_map(features, vocabulary), size, mode="bilinear").argmax(1)
        class_map = labels.masked_fill(labels >= self.prompt_count(vocabulary), -1)
        return self.score_features(features, vocabulary, score_thr), class_map

    def _regions(self, features: Features, images: Tensor, rows: Tensor) -> list[Tensor]:
        """Give the boxes of the chosen proposals, and with masks their coefficients and the prototypes."""
        boxes = self.pixel_boxes(features)[images, rows]
        if "mask_prototypes" not in features:
            return [boxes]
        return [boxes, features["mask_coefficients"][images, rows], features["mask_prototypes"]]
