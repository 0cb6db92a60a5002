"""Detections as `supervision` holds them, and drawn on their image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from openvocab.inference.predictor import Found


def as_detections(found: Found, names: Sequence[str]) -> Any:
    from supervision import Detections  # takes most of a second

    data: dict[str, Any] = {"class_name": np.array([names[label] for label in found.labels], str)}
    return Detections(found.boxes, found.masks, found.scores, found.labels.astype(int), data=data)


def draw(image: np.ndarray, found: Found, names: Sequence[str], score_thr: float = 0.0) -> np.ndarray:
    """A copy of the BGR image with the detections above `score_thr`. Scores of 1, as annotations have, are not shown."""
    import supervision

    detections = as_detections(found, names)[found.scores > score_thr]
    texts = [
        name if score == 1 else f"{name} {score:.2f}"
        for name, score in zip(detections.data["class_name"], detections.confidence, strict=True)
    ]
    scale = max(image.shape[:2]) / 640
    picture = image.copy()
    if found.masks is not None:
        picture = supervision.MaskAnnotator().annotate(picture, detections)
    picture = supervision.BoxAnnotator(thickness=max(1, round(2 * scale))).annotate(picture, detections)
    labels = supervision.LabelAnnotator(text_scale=max(0.3, 0.4 * scale), text_padding=2, smart_position=False)
    return labels.annotate(picture, detections, texts)
