"""The detector that proposes boxes for phrases."""

from collections.abc import Sequence

import numpy as np
import torch

from openvocab.apis.opening import open_backend
from openvocab.errors import UserError
from openvocab.inference.predictor import Predictor
from openvocab.media.detections import ImageDetections
from openvocab.text.vocabulary import Vocabulary


class Teacher:
    """Proposes boxes for phrases with any MODEL. Its `region_thr` and `image_thr` are the defaults of `Labeller`."""

    def __init__(self, model: str, device: torch.device) -> None:
        backend = open_backend(model, str(device))
        self.score_thr, self.region_thr, self.image_thr = backend.info.settings.teacher_thresholds
        self.predictor, self.tokenizer = Predictor(backend, self.score_thr), backend.tokenizer()

    def can_read(self, phrase: str) -> bool:
        """Tell whether a phrase is short enough for the text encoder."""
        try:
            if self.tokenizer:
                self.tokenizer([phrase], ["{}"])
        except UserError:
            return False
        return True

    def detect(self, images: Sequence[np.ndarray], phrases: Sequence[list[str]]) -> list[ImageDetections]:
        """Give each BGR image's boxes for its own phrases, which the labels index."""
        predictor, found = self.predictor, []
        for features, own in zip(predictor.extract_features(map(predictor.prepare, images)), phrases, strict=True):
            predictor.set_vocabulary(Vocabulary.of(own))
            found.append(predictor.detect_in_features(features))
        return found
