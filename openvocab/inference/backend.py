"""What runs a folded detector."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from openvocab.errors import UserError
from openvocab.inference.candidates import Array, Candidates, Selection, select, suppress_on_host
from openvocab.inference.info import ModelInfo
from openvocab.inference.masks import MaskInputs, decode_masks

if TYPE_CHECKING:
    from supervision import CompactMask

    from openvocab.text.tokenizer import Tokenizer


LARGE_VOCABULARY = 2048  # more prompts than this are gone through in parts, to bound memory

FoldedVocabulary = dict[str, Array]  # all that is constant for some prompts; empty if they are baked into an export
Features = dict[str, Array]  # all that is constant for some images; each array has a row for each image


class Backend:
    """Runs a folded detector in one inference runtime. The defaults are for those whose arrays are NumPy's."""

    info: ModelInfo
    batch_size = 1  # the number of images at which it is fastest
    has_feature_split = False  # whether it can do `run` in two steps, `extract_features` and `score_features`

    def encode(self, prompts: Sequence[str]) -> np.ndarray:
        """Give the prompts' (P, D) text embeddings."""
        raise NotImplementedError

    def tokenizer(self) -> "Tokenizer | None":
        """Give the text encoder's tokenizer, if it has one. That may load the encoder."""
        return None

    def check_prompt_count(self, count: int) -> None:
        """Refuse more prompts than this backend can hold, before they are embedded."""

    def fold(self, embeddings: np.ndarray) -> FoldedVocabulary:
        """Turn the (P, width) embeddings of `embed` into the vocabulary that `run` takes."""
        raise NotImplementedError

    def run(self, pixels: np.ndarray, vocabulary: FoldedVocabulary, score_thr: float) -> Candidates:
        """Give a batch's candidates, before NMS.

        pixels: (B, H, W, 3) uint8 BGR.
        vocabulary: from `fold`.
        score_thr: candidates score above it.
        """
        raise NotImplementedError

    def extract_features(self, pixels: np.ndarray) -> Features:
        """Do the part of `run` that does not depend on the prompts. `pixels` is as for `run`."""
        raise NotImplementedError

    def score_features(self, features: Features, vocabulary: FoldedVocabulary, score_thr: float) -> Candidates:
        """Do the rest of `run`, on the result of `extract_features`."""
        raise NotImplementedError

    def includes_nms(self) -> bool:
        """Tell whether the candidates of `run` have been through NMS already, at the model's own `nms_iou`."""
        return False

    def detect(self, pixels: np.ndarray, vocabulary: FoldedVocabulary, selection: Selection) -> list[Candidates]:
        """Give each image's detections after NMS, best first. Only the parts of masks stay the backend's arrays.

        pixels, vocabulary: as for `run`.
        selection: with the backend's arrays.
        """
        return self.choose_detections(self.run(pixels, vocabulary, selection.score_thr), len(pixels), selection)

    def choose_detections(self, candidates: Candidates, batch_size: int, selection: Selection) -> list[Candidates]:
        """Run NMS on each image's candidates. The arguments and the result are as for `detect`."""
        candidates = candidates._replace(labels=selection.classes[candidates.labels])
        eligible = candidates.labels >= 0
        if selection.class_thresholds is not None:
            eligible &= candidates.scores > selection.class_thresholds[candidates.labels]
        detections = []
        for image in range(batch_size):
            own = candidates.take((candidates.images == image) & eligible)
            best = select(own, self.suppress, selection.nms_iou, selection.limit, selection.agnostic)
            images, labels, scores, boxes = map(self.to_numpy, best[:4])
            detections.append(Candidates(images, labels, scores, boxes, best.coefficients, best.prototypes))
        return detections

    def decode_masks(self, images: Sequence[MaskInputs]) -> list["CompactMask"]:
        """Give the masks of each image of a batch."""
        return [
            decode_masks(self.to_numpy(coefficients), self.to_numpy(prototypes), boxes, letterbox)
            for coefficients, prototypes, boxes, letterbox in images
        ]

    def run_with_class_map(
        self, pixels: np.ndarray, vocabulary: FoldedVocabulary, score_thr: float
    ) -> tuple[Candidates, np.ndarray]:
        """Give the candidates of `run`, and (B, h, w) each place's best prompt, or -1 for none."""
        raise UserError("An export has no class map. Use the model that it was made from.")

    def suppress(self, boxes: Array, scores: Array, labels: Array, iou: float) -> Array:
        """Run per-class NMS, as the `suppress` of `select`."""
        return suppress_on_host(boxes, scores, labels, iou)

    def from_numpy(self, array: np.ndarray) -> Array:
        """Give the backend's own kind of array, on its device."""
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        """Give one of the backend's arrays as NumPy's."""
        return array
