"""What runs a folded detector."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from openvocab.errors import UserError
from openvocab.inference.candidates import Array, Candidates
from openvocab.inference.info import ModelInfo

NO_CLASS_MAP = "Class maps need an EdaDet with dense alignment, such as edadet-zero, and not an export of it."


class Engine:
    """The defaults are for engines whose arrays are NumPy's."""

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

    def class_map(self, pixels: np.ndarray, vocabulary: Any) -> np.ndarray:
        """See `FoldedDetector.class_map`."""
        raise UserError(NO_CLASS_MAP)

    def suppress(self, boxes: Array, scores: Array, labels: Array, iou: float) -> Array:
        """See `select`."""
        sizes = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1, dtype=np.float64)
        kept = []
        order = labels.argsort(stable=True)
        for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            kept.append(rows if len(rows) == 1 else rows[cv2.dnn.NMSBoxes(sizes[rows], scores[rows], 0, iou)])
        return np.sort(np.concatenate(kept))

    def from_numpy(self, array: np.ndarray) -> Array:
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        return array
