"""A frame of a video or a camera."""

from typing import NamedTuple

import numpy as np

USUAL_RATE = 30.0


class Frame(NamedTuple):
    """An image, and when it is shown.

    image: (H, W, 3) uint8 BGR, upright.
    time, duration: in seconds. The first frame is at 0.
    number: its place in the source, from 0. Frames that were skipped or dropped count too.
    """

    image: np.ndarray
    time: float = 0.0
    duration: float = 1 / USUAL_RATE
    number: int = 0
