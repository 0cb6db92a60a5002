"""OWL-ViT for inference. The image's features do not depend on the prompts, which are one matrix."""

from copy import deepcopy
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from openvocab.inference.candidates import Candidates, DenseCandidates
from openvocab.models.base import FoldedDetector
from openvocab.models.topk import best_first, best_pairs, take_rows
from owl_vit.head import classifier_weights, prompt_logits

if TYPE_CHECKING:
    from owl_vit.detector import OwlVit


class FoldedOwlVit(FoldedDetector):
    """A frozen copy of an `OwlVit`, from pixels to candidates."""

    takes_any_shape = False  # a trace keeps the position embeddings of its size
    has_feature_split = True
    has_dense_path = True

    def __init__(self, model: "OwlVit") -> None:
        super().__init__()
        self.scorer, self.extensions = deepcopy((model.scorer, model.extensions))
        self.split = model.learned.split
        self.eval().requires_grad_(False)

    def set_precision(self, dtype: torch.dtype) -> None:
        self.scorer.set_precision(dtype)

    def fold(self, embeddings: Tensor) -> dict[str, Tensor]:
        return classifier_weights(self.scorer, self.split(embeddings[None]))

    def extract_features(self, pixels: Tensor) -> dict[str, Tensor]:
        return self.scorer.extract_features(pixels.permute(0, 3, 1, 2).float().flip(1) / 255)

    def _scores_and_boxes(self, features: dict[str, Tensor], vocabulary: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Give the (B, Q, P) scores, and the (B, Q, 4) boxes in the pixels of the square input."""
        size = int(features["box_offsets"].shape[1]) * self.scorer.architecture.patch_size
        logits = prompt_logits(self.scorer, self.extensions, features, vocabulary)
        return logits.sigmoid(), self.scorer.boxes(features) * size

    def score_features(
        self, features: dict[str, Tensor], vocabulary: dict[str, Tensor], score_thr: Tensor
    ) -> Candidates:
        scores, boxes = self._scores_and_boxes(features, vocabulary)
        images, rows, labels = pairs = (scores > score_thr).nonzero().unbind(1)
        return Candidates(images, labels, scores[pairs], boxes[images, rows])

    def forward_dense(
        self, pixels: Tensor, vocabulary: dict[str, Tensor], score_thr: Tensor, count: int
    ) -> DenseCandidates:
        scores, boxes = self._scores_and_boxes(self.extract_features(pixels), vocabulary)
        best, rows, labels = best_pairs(scores, count)
        order = best_first(best, rows * scores.shape[2] + labels)
        best, rows, labels = (each.gather(1, order) for each in (best, rows, labels))
        return DenseCandidates(labels, best.where(best > score_thr, 0), take_rows(boxes, rows))
