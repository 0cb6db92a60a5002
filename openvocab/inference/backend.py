"""What runs a folded detector."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from openvocab.errors import UserError
from openvocab.inference.candidates import Array, Candidates, select, suppress_on_host
from openvocab.inference.info import ModelInfo
from openvocab.inference.masks import MaskInputs, decode_masks

if TYPE_CHECKING:
    from supervision import CompactMask


class Backend:
    """The defaults are for backends whose arrays are NumPy's."""

    info: ModelInfo
    batch_size = 1  # the number of images at which it is fastest

    def encode(self, prompts: Sequence[str]) -> np.ndarray:
        """(prompts, D) text embeddings."""
        raise NotImplementedError

    def fold(self, embeddings: np.ndarray) -> Any:
        """The vocabulary that `run` takes."""
        raise NotImplementedError

    def run(self, pixels: np.ndarray, vocabulary: Any, score_thr: float) -> Candidates:
        """pixels: (B, H, W, 3) uint8 BGR."""
        raise NotImplementedError

    def detect(
        self, pixels: np.ndarray, vocabulary: Any, classes: Array, score_thr: float, limit: int
    ) -> list[Candidates]:
        """Give each image's detections after NMS, best first. Only the parts of masks stay the backend's arrays.

        pixels, vocabulary, score_thr: as for `run`.
        classes: (P,) each prompt's class, which becomes the label, or -1 to ignore the prompt.
        limit: the most detections for an image.
        """
        candidates = self.run(pixels, vocabulary, score_thr)
        candidates = candidates._replace(labels=classes[candidates.labels])
        detections = []
        for image in range(len(pixels)):
            own = candidates.take((candidates.images == image) & (candidates.labels >= 0))
            best = select(own, self.suppress, self.info.settings.nms_iou, limit)
            images, labels, scores, boxes = map(self.to_numpy, best[:4])
            detections.append(Candidates(images, labels, scores, boxes, best.coefficients, best.prototypes))
        return detections

    def decode_masks(self, images: Sequence[MaskInputs]) -> list["CompactMask"]:
        """Give the masks of each image of a batch."""
        return [
            decode_masks(self.to_numpy(coefficients), self.to_numpy(prototypes), boxes, letterbox)
            for coefficients, prototypes, boxes, letterbox in images
        ]

    def class_map(self, pixels: np.ndarray, vocabulary: Any) -> np.ndarray:
        """See `FoldedDetector.class_map`."""
        raise UserError("An export has no class map. Use the model that it was made from.")

    def suppress(self, boxes: Array, scores: Array, labels: Array, iou: float) -> Array:
        """See `select`."""
        return suppress_on_host(boxes, scores, labels, iou)

    def from_numpy(self, array: np.ndarray) -> Array:
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        return array
