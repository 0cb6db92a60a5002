"""From a tab's query to what `predict` would find, with as few runs of the network as can be."""

import copy
import time
from functools import lru_cache

import msgspec
import numpy as np

from openvocab.apis.demo.messages import ClassCount, Detection, Embedding, Query, Result, View
from openvocab.apis.demo.photo import Photo
from openvocab.apis.detector import default_vocabulary
from openvocab.errors import UserError, some_of
from openvocab.inference.backend import Backend
from openvocab.inference.predictor import Predictor, unreadable_prompts
from openvocab.inference.thresholds import Thresholds
from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import class_colour
from openvocab.text.typed import typed_vocabulary
from openvocab.text.vocabulary import Vocabulary

_LOWEST_THRESHOLD = 0.01  # of the page's slider
_PROMPTS_PER_STEP = 16
_SECONDS_PER_ANSWER = 0.5
_VOCABULARIES_KEPT = 8


class Searcher:
    """Answers the queries of any number of tabs with one backend.

    The network runs once, at the lowest threshold. No box is suppressed by a worse one, so the detections at a higher
    threshold are those among them that pass it.
    """

    def __init__(self, backend: Backend) -> None:
        info = backend.info
        self.backend, self.default = backend, default_vocabulary(info.classes, info.prompts)
        self._lowest = min(_LOWEST_THRESHOLD, info.settings.score_thr, *info.class_thresholds.values())
        self._embedded: set[str] = set()
        self._folded = lru_cache(_VOCABULARIES_KEPT)(self._fold)

    def _vocabulary(self, prompts: str) -> Vocabulary:
        return typed_vocabulary(prompts) if prompts.strip(", ") else self.default

    def _fold(self, prompts: str, learned: bytes) -> Predictor:
        predictor = Predictor(self.backend, self._lowest)
        predictor.set_vocabulary(self._vocabulary(prompts), msgspec.json.decode(learned))
        return predictor

    def predictor(self, query: Query) -> Predictor:
        """Give a predictor of the query's prompts, at the lowest threshold. Equal queries share it."""
        if query.model != self.backend.info.identity:
            raise UserError("The demo has been started again with another model. Reload the page.")
        return self._folded(query.prompts, msgspec.json.encode(query.learned))

    def embed_some(self, query: Query) -> Embedding | None:
        """Embed the query's prompts for a moment. Gives how far that came, or None if it left nothing to wait for."""
        if self.backend.info.fixed_vocabulary:
            return None
        prompts, deadline = set(self._vocabulary(query.prompts).prompts), time.monotonic() + _SECONDS_PER_ANSWER
        self.backend.check_prompt_count(len(prompts))
        missing = sorted(prompts - self._embedded, key=len)
        for start in range(0, len(missing), _PROMPTS_PER_STEP):
            part = missing[start : start + _PROMPTS_PER_STEP]
            self.backend.encode(part)  # into the cache on disk
            self._embedded.update(part)
            if time.monotonic() > deadline:
                return Embedding(len(prompts & self._embedded), len(prompts))
        return None

    def search(self, photo: Photo, query: Query, view: View) -> Result:
        """Detect in a photo, and draw it for a view."""
        predictor = self.predictor(query)
        names = predictor.vocabulary.names
        thresholds = Thresholds.of(query.threshold).over(predictor.snapshot.default_thresholds)
        candidates, by_class = photo.detect(predictor), thresholds.of_classes(names)
        is_full = len(candidates.scores) == predictor.max_detections
        if thresholds.by_name and is_full and by_class.min() < candidates.scores[-1]:
            # Boxes that fail a high threshold may have taken the places of some that pass a low one.
            exact = copy.copy(predictor)
            exact.thresholds = thresholds
            found = exact.detect_in_features(photo.features(predictor))
        else:
            found = _take(candidates, np.flatnonzero(candidates.scores > by_class[candidates.labels]))
        counts = np.bincount(found.labels, minlength=len(names)).tolist()
        return Result(
            image=photo.drawn(found, names, view),
            classes=[
                ClassCount(name, _css_colour(label), counts[label], thresholds.by_name.get(name))
                for label, name in enumerate(names)
            ],
            detections=list(map(Detection, found.labels.tolist(), found.scores.tolist(), found.boxes.tolist())),
            is_cut_off=len(found.scores) == predictor.max_detections,
            best_score=float(candidates.scores[0]) if len(candidates.scores) else None,
            warning=_language_warning(predictor),
        )


def _take(found: ImageDetections, rows: np.ndarray) -> ImageDetections:
    masks = None if found.masks is None else found.masks[rows]
    return ImageDetections(found.boxes[rows], found.scores[rows], found.labels[rows], masks)


def _css_colour(label: int) -> str:
    return "#" + bytes(class_colour(label)[::-1]).hex()


def _language_warning(predictor: Predictor) -> str:
    unreadable = unreadable_prompts(predictor.backend, predictor.vocabulary.prompts, predictor.learned)
    if not unreadable:
        return ""
    quoted = some_of(f"“{prompt}”" for prompt in unreadable)
    return f"This model does not know the language of {quoted}, so expect no right detections. Use English words."
