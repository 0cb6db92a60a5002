"""Detections as `supervision` holds them, and drawn on their image."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import cv2
import numpy as np

from openvocab.media.detections import NO_TRACK, ImageDetections

if TYPE_CHECKING:
    from supervision import Detections

_LEAST_NAMED_SHARE = 0.003


def as_detections(found: ImageDetections, names: Sequence[str]) -> "Detections":
    """Convert to `supervision.Detections`, with each one's entry of `names` as its `class_name`."""
    from supervision import Detections  # takes most of a second

    data: dict[str, Any] = {"class_name": np.array([names[label] for label in found.labels], str)}
    return Detections(found.boxes, found.masks, found.scores, found.labels.astype(int), found.tracks, data=data)


@cache  # supervision parses its palette each time
def class_colour(label: int) -> tuple[int, int, int]:
    """Give the BGR colour in which a class is drawn."""
    from supervision import ColorPalette

    return ColorPalette.DEFAULT.by_idx(label).as_bgr()


def draw(
    image: np.ndarray,
    found: ImageDetections,
    names: Sequence[str],
    score_thr: float = 0.0,
    font_size: int | None = None,
) -> np.ndarray:
    """Draw the detections above `score_thr` on a copy of a BGR image. An annotation's score of 1 is not shown.

    font_size: of the labels, in pixels. By default it follows the image's size.
    """
    import supervision

    from openvocab.media.labels import Label, font_size_for, write_labels  # loads fonts

    rows = np.flatnonzero(found.scores > score_thr)
    detections = cast("Detections", as_detections(found, names)[rows[::-1]])  # the best on top
    canvas = image.copy()
    if found.masks is not None:
        canvas = supervision.MaskAnnotator().annotate(canvas, detections)
    thickness = max(1, round((font_size or font_size_for(image)) / 8))
    canvas = supervision.BoxAnnotator(thickness=thickness).annotate(canvas, detections)
    boxes = found.boxes.clip(0, image.shape[1::-1] * 2).astype(int).tolist()
    labels = []
    for row in rows:
        box, label, score = boxes[row], int(found.labels[row]), found.scores[row]
        track = NO_TRACK if found.tracks is None else int(found.tracks[row])
        name = names[label] if track == NO_TRACK else f"#{track} {names[label]}"
        turn = (track == NO_TRACK, track, label, sum(box))
        labels.append(Label(box, name, "" if score == 1 else f"{score:.2f}", class_colour(label), turn))
    write_labels(canvas, labels, font_size)
    return canvas


def draw_class_map(image: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Tint each pixel in its class's colour, and name the larger areas.

    labels: (H, W) indices of `names`, and -1 for none.
    """
    from openvocab.media.labels import Label, write_labels  # loads fonts

    colours = np.array([*map(class_colour, range(labels.max() + 1)), (0, 0, 0)], np.uint8)
    canvas = cv2.addWeighted(image, 0.4, colours[labels], 0.6, 0)
    named = []
    for label in np.flatnonzero(np.bincount(labels[labels >= 0]) > _LEAST_NAMED_SHARE * labels.size).tolist():
        depth = cv2.distanceTransform(np.pad(labels == label, 1).astype(np.uint8), cv2.DIST_L2, 3)
        x, y = cv2.minMaxLoc(depth)[3]
        named.append(Label([x, y, x, y], names[label], "", class_colour(label), (label,)))
    write_labels(canvas, named)
    return canvas
