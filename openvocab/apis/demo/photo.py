"""A visitor's photo, with what has been computed for it."""

import base64
import threading
from collections.abc import Sequence
from functools import lru_cache, partial

import cv2
import numpy as np

from openvocab.apis.demo.messages import View
from openvocab.inference.predictor import ImageFeatures, Predictor
from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import draw

_PREVIEW_SIDE = 1600
_JPEG = (cv2.IMWRITE_JPEG_QUALITY, 90, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)


class Photo:
    """Keeps the work that a change of prompts or of the threshold need not repeat.

    image: (H, W, 3) uint8 BGR.
    """

    def __init__(self, image: np.ndarray) -> None:
        self.image = image
        self._scaled = lru_cache(maxsize=1)(partial(_scale, image))
        self._features: ImageFeatures | None = None
        self._last: tuple[Predictor, ImageDetections] | None = None
        self._detecting = threading.RLock()

    def features(self, predictor: Predictor) -> ImageFeatures:
        """Give all that the model can compute without prompts."""
        with self._detecting:
            if self._features is None:
                self._features = next(predictor.extract_features([predictor.prepare(self.image)]))
            return self._features

    def detect(self, predictor: Predictor) -> ImageDetections:
        """Give a predictor's detections. They are kept until another one asks, so it must not change."""
        with self._detecting:
            if self._last is None or self._last[0] is not predictor:
                self._last = predictor, predictor.detect_in_features(self.features(predictor))
            return self._last[1]

    def preview(self) -> str:
        """Give a data URL of the photo alone, in a size for a screen."""
        height, width = self.image.shape[:2]
        zoom = min(1, _PREVIEW_SIDE / max(width, height))
        return _data_url(self._scaled(max(1, round(width * zoom)), max(1, round(height * zoom))))

    def drawn(self, found: ImageDetections, names: Sequence[str], view: View) -> str:
        """Give a data URL of the photo with detections. It is scaled first, so that its labels suit the screen."""
        zoom = np.divide((view.width, view.height), self.image.shape[1::-1])
        masks = None if found.masks is None else found.masks.resize((view.height, view.width))
        scaled = found._replace(boxes=found.boxes * np.tile(zoom, 2), masks=masks)
        return _data_url(draw(self._scaled(view.width, view.height), scaled, names, font_size=view.font_size))


def _scale(image: np.ndarray, width: int, height: int) -> np.ndarray:
    interpolation = cv2.INTER_AREA if width < image.shape[1] else cv2.INTER_CUBIC
    return cv2.resize(image, (width, height), interpolation=interpolation)


def _data_url(image: np.ndarray) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(cv2.imencode(".jpg", image, _JPEG)[1]).decode()
