"""The detector that proposes boxes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from openvocab.apis.opening import absolute_model, open_backend
from openvocab.data.listing import Listing
from openvocab.errors import UserError
from openvocab.files import file_stamp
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


def teacher_name(model: str) -> str:
    """Name a MODEL for the labels' metadata, without the folders of this computer."""
    return Path(model).name if Path(model).exists() else model


def teacher_stamps(model: str) -> list[tuple[str, int, int]]:
    """Give what changes when a MODEL's file or folder does, or [] for a name."""
    path = absolute_model(model)
    return [file_stamp(file)[:3] for file in Listing(path).files()] if isinstance(path, Path) else []


def as_xywh(box: np.ndarray) -> list[float]:
    """Convert an xyxy box to xywh, in hundredths of a pixel."""
    x1, y1, x2, y2 = box.astype(float).round(2)
    return np.array([x1, y1, x2 - x1, y2 - y1]).round(2).tolist()
