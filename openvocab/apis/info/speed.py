"""A model's costs, and the measuring of its speed in any backend."""

import statistics
import time
from typing import NamedTuple

import numpy as np

from openvocab.apis.detector import default_vocabulary
from openvocab.inference.backend import Backend
from openvocab.inference.letterbox import PAD_VALUE
from openvocab.inference.predictor import Predictor
from openvocab.text.vocabulary import Vocabulary

PROMPT_COUNT = 80  # as in the papers' tables for COCO
_FEWEST_SECONDS = 2.0


class Costs(NamedTuple):
    """A model's size and speed. A figure that can't be had is None.

    conditions: a sentence on how they were measured, or on why they were not.
    parameters: the detector's, without the text encoder and without frozen towers that are not stored with it.
    gflops: of the convolutions and matrix products for one image, after folding. A multiply-add counts as two.
    images_per_second: at a batch size of 1, from letterboxed pixels to boxes after NMS.
    """

    conditions: str
    parameters: int | None = None
    gflops: float | None = None
    images_per_second: float | None = None


def time_backend(backend: Backend, where: str) -> Costs:
    """Measure the median speed on a blank square, with `PROMPT_COUNT` prompts unless others are baked in.

    where: the backend and its device, in words.
    """
    info, predictor = backend.info, Predictor(backend, square=True)
    if info.fixed_vocabulary:
        predictor.set_vocabulary(Vocabulary.of(info.prompts, info.classes))
    else:
        predictor.set_vocabulary(Vocabulary.of(default_vocabulary([], []).prompts[:PROMPT_COUNT]))
    prepared = predictor.prepare(np.full((predictor.size, predictor.size, 3), PAD_VALUE, np.uint8))

    def time_one_image() -> float:
        start = time.perf_counter()
        list(predictor.detect([prepared]))
        return time.perf_counter() - start

    time_one_image()  # the first run chooses kernels
    seconds: list[float] = []
    while sum(seconds) <= _FEWEST_SECONDS:
        seconds.append(time_one_image())
    prompts = len(predictor.vocabulary.prompts)
    conditions = f"Measured on a blank image of {predictor.size} x {predictor.size} with {prompts} prompts, in {where}."
    return Costs(conditions, images_per_second=1 / statistics.median(seconds))
