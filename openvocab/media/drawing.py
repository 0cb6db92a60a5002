"""Detections as `supervision` holds them, and drawn on their image."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import cv2
import numpy as np

from openvocab.media.detections import NO_TRACK, ImageDetections

if TYPE_CHECKING:
    from supervision import Detections

_LEAST_NAMED_SHARE = 0.003
_LUMA_OF_BGR = (0.114, 0.587, 0.299)


def as_detections(found: ImageDetections, names: Sequence[str]) -> "Detections":
    """Convert to `supervision.Detections`, with each one's entry of `names` as its `class_name`."""
    from supervision import Detections  # takes most of a second

    data: dict[str, Any] = {"class_name": np.array([names[label] for label in found.labels], str)}
    return Detections(found.boxes, found.masks, found.scores, found.labels.astype(int), found.tracks, data=data)


def draw(image: np.ndarray, found: ImageDetections, names: Sequence[str], score_thr: float = 0.0) -> np.ndarray:
    """Draw the detections above `score_thr` on a copy of a BGR image. An annotation's score of 1 is not shown."""
    import supervision

    rows = np.flatnonzero(found.scores > score_thr)[::-1]  # the best on top
    detections = cast("Detections", as_detections(found, names)[rows])
    texts = [
        names[label] if score == 1 else f"{names[label]} {score:.2f}"
        for label, score in zip(found.labels[rows], found.scores[rows], strict=True)
    ]
    if found.tracks is not None:
        ids = ["" if track == NO_TRACK else f"#{track} " for track in found.tracks[rows]]
        texts = [track + text for track, text in zip(ids, texts, strict=True)]
    canvas = image.copy()
    if found.masks is not None:
        canvas = supervision.MaskAnnotator().annotate(canvas, detections)
    thickness = max(1, round(max(image.shape[:2]) / 320))
    canvas = supervision.BoxAnnotator(thickness=thickness).annotate(canvas, detections)
    return _write(canvas, detections, texts)


def draw_class_map(image: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Tint each pixel in its class's colour, and name the larger areas.

    labels: (H, W) indices of `names`, and -1 for none.
    """
    import supervision

    colours = np.array([(0, 0, 0), *(each.as_bgr() for each in supervision.ColorPalette.DEFAULT.colors)], np.uint8)
    canvas = cv2.addWeighted(image, 0.4, colours[np.where(labels < 0, 0, 1 + labels % (len(colours) - 1))], 0.6, 0)
    named = np.flatnonzero(np.bincount(labels[labels >= 0]) > _LEAST_NAMED_SHARE * labels.size)
    areas = (np.pad(labels == label, 1).astype(np.uint8) for label in named)
    middles = [cv2.minMaxLoc(cv2.distanceTransform(area, cv2.DIST_L2, 3))[3] * 2 for area in areas]
    places = supervision.Detections(np.array(middles, float).reshape(-1, 4), class_id=named)
    return _write(canvas, places, [names[label] for label in named.tolist()])


def _write(image: np.ndarray, detections: "Detections", texts: list[str]) -> np.ndarray:
    from supervision import Detections, LabelAnnotator

    scale = max(0.3, max(image.shape[:2]) / 1600)
    if not all(text.isascii() for text in texts):
        return _write_any_script(image, detections, texts, size=max(13, round(30 * scale)))
    lowered = np.maximum(detections.xyxy, [0, 25 * scale + 4, 0, 0])  # a text sits above its corner
    detections = Detections(lowered, class_id=detections.class_id)
    return LabelAnnotator(text_scale=scale, text_padding=2, smart_position=False).annotate(image, detections, texts)


def _write_any_script(image: np.ndarray, detections: "Detections", texts: list[str], size: int) -> np.ndarray:
    from supervision import ColorPalette

    from openvocab.media.lettering import render_text  # loads fonts

    assert detections.class_id is not None
    for (x, y, _, _), label, text in zip(detections.xyxy.tolist(), detections.class_id.tolist(), texts, strict=True):
        ink = render_text(text, size)[: image.shape[0], : image.shape[1], None] / np.float32(255)
        height, width = ink.shape[:2]
        top = np.clip(round(y) - height, 0, image.shape[0] - height)
        left = np.clip(round(x), 0, image.shape[1] - width)
        background = np.array(ColorPalette.DEFAULT.by_idx(label).as_bgr())
        colour = 0 if background @ _LUMA_OF_BGR > 150 else 255
        image[top : top + height, left : left + width] = background + ink * (colour - background)
    return image
