"""Running a graph of fixed shapes on any number of images."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from openvocab.inference.candidates import Array, Candidates
from openvocab.inference.info import StaticLayout

Arrays = Mapping[str, np.ndarray]


class RawOutputs(NamedTuple):
    """What a network gives at each of A places of B images, before any is chosen.

    scores: (B, A, P) from 0 to 1, for each prompt.
    boxes: (B, A, 4) xyxy in input pixels.
    coefficients: (B, A, C), and prototypes: (B, C, h, w), as in `Candidates`. None without masks.
    """

    scores: Array
    boxes: Array
    coefficients: Array = None
    prototypes: Array = None


def static_input(pixels: np.ndarray, layout: StaticLayout) -> np.ndarray:
    """Make a static graph's input from (B, H, W, 3) uint8 images. Too few are repeated to fill its batch."""
    pixels = np.resize(pixels, (layout.batch, *pixels.shape[1:]))
    return pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C") if layout.raw else pixels


def run_static(
    graph: Callable[[Arrays], Arrays], layout: StaticLayout, pixels: np.ndarray, score_thr: float
) -> Candidates:
    """Give the candidates that score above the threshold, as a graph of any shape would.

    graph, layout: a static export's.
    pixels: (B, H, W, 3) uint8 BGR, for any B.
    """
    starts = range(0, len(pixels), layout.batch)
    parts = [graph({"pixels": static_input(pixels[start : start + layout.batch], layout)}) for start in starts]
    outputs = {name: np.concatenate([part[name] for part in parts])[: len(pixels)] for name in parts[0]}
    passing = (outputs["scores"] > score_thr).nonzero()
    images, rows = passing[:2]
    labels = passing[2] if layout.raw else outputs["labels"][passing]
    masks = (outputs["coefficients"][images, rows], outputs["prototypes"]) if "prototypes" in outputs else ()
    return Candidates(images, labels, outputs["scores"][passing], outputs["boxes"][images, rows], *masks)
