"""An image's final detections."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from supervision import CompactMask

NO_TRACK = -1


class ImageDetections(NamedTuple):
    """An image's N detections, best first. N may be 0.

    boxes: (N, 4) xyxy in the image's pixels. labels: (N,) indices of the vocabulary's classes.
    masks: a `supervision.CompactMask`, or None if the model has no masks.
    tracks: (N,) the id of each one's object in its video, or NO_TRACK. None without tracking.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    masks: "CompactMask | None" = None
    tracks: np.ndarray | None = None
