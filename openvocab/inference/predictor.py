"""The one inference path: a backend and a vocabulary, from images to boxes in those images' pixels."""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from openvocab.errors import UserError, some_of
from openvocab.inference.backend import Backend, Features, FoldedVocabulary
from openvocab.inference.candidates import Array, Candidates, Selection
from openvocab.inference.info import check_size
from openvocab.inference.letterbox import Letterbox
from openvocab.inference.masks import MaskInputs
from openvocab.inference.synonyms import SYNONYMS, synonym_table
from openvocab.inference.thresholds import ScoreThr, Thresholds, default_thresholds
from openvocab.inference.tiles import Tiles, check_tile, merge_views
from openvocab.media.detections import ImageDetections
from openvocab.text.matching import by_spelling, match_prompts
from openvocab.text.scripts import in_unknown_script, warn_of_unknown_script
from openvocab.text.typed import without_repeats
from openvocab.text.vocabulary import Vocabulary
from openvocab.threads import map_ahead

MAX_DETECTIONS = 300
_MOST_STRETCH = 3
_MOST_SHRINKING = 4


@cache
def _warn_of_stretching() -> None:
    """Once in a process."""
    logging.getLogger(__name__).warning(
        "An image is over %d times as long as it is wide. This model stretches it to a square, and will miss things. "
        "In `predict` and `evaluate`, give --tile with at most its short side.",
        _MOST_STRETCH,
    )


@cache
def _warn_of_shrinking(size: int) -> None:
    """Once in a process, for an input size."""
    logging.getLogger(__name__).warning(
        "An image is shrunk more than %d times to fit the model, so small objects may be missed. To look at it in "
        "tiles too, give `predict` or `evaluate` --tile %d, or a Detector tile=%d.",
        _MOST_SHRINKING,
        size,
        size,
    )


class LetterboxedImage(NamedTuple):
    """A network's (H, W, 3) uint8 BGR input, and the way back to the image that it was made from.

    tiles: of that image, if it is to be looked at in tiles too. They are letterboxed only when their turn comes.
    """

    pixels: np.ndarray
    letterbox: Letterbox
    tiles: Tiles | None = None


class ImageFeatures(NamedTuple):
    """An input with the backend's features of it, or None if the prompts take part in the whole network."""

    image: LetterboxedImage
    features: Features | None


class PromptSnapshot(NamedTuple):
    """All that a `Predictor` knows of its prompts at one time. It is replaced whole, and never changed.

    vocabulary: the classes, which a detection's label indexes.
    learned: the learned parts by prompt, those that the vocabulary leaves out included.
    folded: the backend's constants for the vocabulary's prompts.
    labels: (P,) the class of each prompt of `folded`, or -1 to ignore it, as one of the backend's arrays.
    default_thresholds: the model's score thresholds for these classes.
    """

    vocabulary: Vocabulary
    learned: Mapping[str, list[float]]
    folded: FoldedVocabulary
    labels: Array
    default_thresholds: Thresholds


def embed(backend: Backend, prompts: Sequence[str], learned: Mapping[str, Sequence[float]]) -> np.ndarray:
    """Give the (P, width) embeddings: each prompt's text embedding, and then its part in `learned` or zeros."""
    parts = np.zeros((len(prompts), backend.info.learned_width), np.float32)
    own = learned_parts(backend, prompts, learned)
    for row, prompt in zip(parts, prompts, strict=True):
        if prompt in own:
            row[: len(own[prompt])] = own[prompt]
    return np.concatenate([backend.encode(prompts), parts], 1)


def learned_parts(
    backend: Backend, prompts: Sequence[str], learned: Mapping[str, Sequence[float]]
) -> dict[str, Sequence[float]]:
    """Give each prompt's part in `learned`, if it has one under any spelling that the text encoder reads the same."""
    if backend.info.fixed_vocabulary:  # it has no text encoder to ask
        return {prompt: learned[prompt] for prompt in prompts if prompt in learned}
    return {prompt: learned[name] for prompt, name in match_prompts(prompts, learned, backend.encode).items()}


def unreadable_prompts(backend: Backend, prompts: Sequence[str], learned: Mapping[str, Sequence[float]]) -> list[str]:
    """Give the prompts in a script that the text encoder does not know. A learned or stored prompt may be in any."""
    if backend.info.fixed_vocabulary:
        return [prompt for prompt in backend.info.in_unknown_script if prompt in prompts]
    own = {*learned_parts(backend, prompts, learned), *backend.info.stored_embeddings}
    return in_unknown_script((prompt for prompt in prompts if prompt not in own), backend.tokenizer)


class Predictor:
    """Detects a vocabulary's classes with a backend. Call `set_vocabulary` first.

    Threads may share it. To name detections while another thread may change the prompts, read `snapshot` once, give
    it to `detect`, and take the names from it. A shallow copy shares the backend, and has prompts of its own.

    score_thr: detections score above it. A mapping from class names leaves other classes at the model's thresholds,
        which are the default, unless it has the key "*".
    max_detections: the most for an image. The default is 300, or with tiles 300 for each.
    size: the long side that images are scaled to; the model's own by default.
    square: pads to the full square, and not only to the stride.
    nms_iou: a box that overlaps a better one of its class by more is dropped; the model's own by default.
    agnostic_nms: whether a better box of any class drops it.
    tile: an image that is longer than this is also looked at in overlapping tiles of this side, in its own pixels.
    """

    snapshot: PromptSnapshot

    def __init__(
        self,
        backend: Backend,
        score_thr: ScoreThr | None = None,
        max_detections: int | None = None,
        size: int | None = None,
        square: bool = False,
        nms_iou: float | None = None,
        agnostic_nms: bool = False,
        tile: int | None = None,
    ) -> None:
        info = backend.info
        self.backend = backend
        self.learned: Mapping[str, list[float]] = info.learned
        self._changing_prompts = threading.RLock()  # detection never waits for it
        self.thresholds = Thresholds.of(score_thr)
        self.max_detections = MAX_DETECTIONS if max_detections is None else max_detections
        self.limits_merged = max_detections is not None  # whether that holds for all of an image's tiles together
        self.square, self.tile = square or info.fixed_size, tile
        if tile is not None:
            check_tile(tile)
        self.size = info.settings.input_size if size is None else size
        check_size(self.size, info.settings.stride)
        if info.fixed_size and self.size != info.settings.input_size:
            raise UserError(f"This export takes {info.settings.input_size} pixels. Export again with --size {size}.")
        if self.max_detections < 1:
            raise UserError(f"The most detections for an image is {max_detections}. It must be at least 1.")
        self.nms_iou, self.agnostic_nms = info.settings.nms_iou if nms_iou is None else nms_iou, agnostic_nms
        self._check_nms()

    def _check_nms(self) -> None:
        own_iou = self.backend.info.settings.nms_iou
        if not 0 <= self.nms_iou <= 1:
            raise UserError(f"The IoU of NMS is {self.nms_iou}. It must be from 0 to 1.")
        if self.agnostic_nms and self.nms_iou == 1:
            raise UserError("NMS at an IoU of 1 drops no box. Give --agnostic-nms a lower --nms-iou, such as 0.7.")
        if self.nms_iou != own_iou and self.backend.includes_nms():
            raise UserError(f"This export has NMS at an IoU of {own_iou} in its graph. Export again without --nms.")

    @property
    def score_thr(self) -> float:
        """The threshold of the classes that have none of their own. It can be set to what the constructor takes."""
        general = self.thresholds.general
        return self.backend.info.settings.score_thr if general is None else general

    @score_thr.setter
    def score_thr(self, score_thr: ScoreThr | None) -> None:
        self.thresholds = Thresholds.of(score_thr)

    @property
    def vocabulary(self) -> Vocabulary:
        """The classes that are looked for now."""
        return self.snapshot.vocabulary

    def set_vocabulary(self, vocabulary: Vocabulary, learned: Mapping[str, list[float]] | None = None) -> None:
        """Embed and fold the prompts that later calls of `detect` look for. If that fails, nothing changes.

        learned: the learned parts of some prompts, which join those that are known.
        """
        with self._changing_prompts:
            learned = {**self.learned, **(learned or {})}
            info = self.backend.info
            if not info.fixed_vocabulary:
                self.backend.check_prompt_count(len(vocabulary.prompts))
            encode = by_spelling(info.ignores_case) if info.fixed_vocabulary else self.backend.encode
            vocabulary = without_repeats(vocabulary, encode)
            warn_of_unknown_script(unreadable_prompts(self.backend, vocabulary.prompts, learned))
            folded: FoldedVocabulary = {}
            if info.fixed_vocabulary:
                labels = self._labels_of_fixed_prompts(vocabulary)
            else:
                # In one order, so that not even rounding depends on the user's.
                order = sorted(range(len(vocabulary.prompts)), key=vocabulary.prompts.__getitem__)
                folded = self.backend.fold(embed(self.backend, [vocabulary.prompts[at] for at in order], learned))
                labels = vocabulary.labels[order]
                if SYNONYMS in folded:
                    folded[SYNONYMS] = self.backend.from_numpy(synonym_table(labels))
            defaults = default_thresholds(self.backend, vocabulary)
            self.snapshot = PromptSnapshot(vocabulary, learned, folded, self.backend.from_numpy(labels), defaults)
            self.learned = learned

    def add_learned_prompt(self, prompt: str, part: list[float]) -> None:
        """Give a prompt, in any spelling, its learned part, and make it a class if the vocabulary lacks it."""
        with self._changing_prompts:
            current, encode = self.vocabulary, self.backend.encode
            added = [] if match_prompts([prompt], current.prompts, encode) else [prompt]
            parts = dict.fromkeys([prompt, *match_prompts(self.learned, [prompt], encode)], part)
            self.set_vocabulary(Vocabulary.of([*current.synonyms, *added], [*current.names, *added]), parts)

    def _labels_of_fixed_prompts(self, vocabulary: Vocabulary) -> np.ndarray:
        """For each prompt that is baked into an export, its class in `vocabulary`, or -1."""
        info = self.backend.info
        own = Vocabulary.of(info.prompts, info.classes)
        if own.prompts == vocabulary.prompts:
            return vocabulary.labels
        baked = match_prompts(vocabulary.prompts, own.prompts, by_spelling(info.ignores_case))
        prompts = [baked.get(prompt, prompt) for prompt in vocabulary.prompts]
        labels = dict(zip(prompts, vocabulary.labels.tolist(), strict=True))
        if missing := sorted(labels.keys() - set(own.prompts)):
            raise UserError(
                f"This export has its prompts baked in, and lacks {some_of(map(repr, missing))}. "
                "Export again with those prompts, or with none so that they can change."
            )
        return np.array([labels.get(prompt, -1) for prompt in own.prompts])

    def prepare(self, image: np.ndarray) -> LetterboxedImage:
        """Letterbox an (H, W, 3) uint8 BGR image for `detect`. It is safe to call from other threads."""
        tiles = Tiles.cover(image, self.tile) if self.tile and max(image.shape[:2]) > self.tile else None
        short, long = sorted(min(side, self.tile or side) for side in image.shape[:2])
        if self.backend.info.settings.resize == "stretch" and long > _MOST_STRETCH * short:
            _warn_of_stretching()
        if not self.tile and long > _MOST_SHRINKING * self.size:
            _warn_of_shrinking(self.size)
        return self._letterbox(image)._replace(tiles=tiles)

    def _letterbox(self, image: np.ndarray) -> LetterboxedImage:
        settings = self.backend.info.settings
        letterbox = Letterbox.fit(image, self.size, self.square, settings.resize, settings.stride)
        return LetterboxedImage(letterbox.apply(image, settings.antialias), letterbox)

    def detect(
        self,
        inputs: Iterable[LetterboxedImage],
        snapshot: PromptSnapshot | None = None,
        score_thr: ScoreThr | None = None,
    ) -> Iterator[ImageDetections]:
        """Give each input's detections. Only inputs of one shape share a batch, so no result depends on the others.

        snapshot: the prompts for all of the inputs. By default, those at the time of this call.
        score_thr: for this call. The classes that a mapping leaves out keep the predictor's thresholds.
        """
        snapshot = snapshot or self.snapshot
        selection = self._selection(snapshot, score_thr)
        return (found for batch in self._batches(inputs) for found in self._detect_batch(batch, snapshot, selection))

    def extract_features(self, inputs: Iterable[LetterboxedImage]) -> Iterator[ImageFeatures]:
        """Do as much for each input as the model can without prompts, for any number of `detect_in_features`."""
        for batch in self._batches(inputs):
            if not self.backend.has_feature_split:
                yield from (ImageFeatures(each, None) for each in batch)
                continue
            features = self.backend.extract_features(np.stack([each.pixels for each in batch]))
            for row, each in enumerate(batch):
                yield ImageFeatures(each, {name: value[row : row + 1] for name, value in features.items()})

    def detect_in_features(self, extracted: ImageFeatures, snapshot: PromptSnapshot | None = None) -> ImageDetections:
        """Give what `detect` would for an image of `extract_features`. `snapshot` is as for `detect`."""
        snapshot = snapshot or self.snapshot
        selection = self._selection(snapshot)
        if extracted.features is None:
            return self._detect_batch([extracted.image], snapshot, selection)[0]
        candidates = self.backend.score_features(extracted.features, snapshot.folded, selection.score_thr)
        detections = self.backend.choose_detections(candidates, 1, selection)
        (found,) = self._in_image_pixels([extracted.image], detections)
        return self._with_tiles(extracted.image, found, snapshot, selection)

    def detect_with_class_map(
        self, prepared: LetterboxedImage, snapshot: PromptSnapshot | None = None
    ) -> tuple[ImageDetections, np.ndarray]:
        """Give an image's detections, and (H, W) the class of each of its pixels, or -1 for none.

        The map is that of the whole image, whatever its tiles. `snapshot` is as for `detect`.
        """
        snapshot = snapshot or self.snapshot
        selection, pixels = self._selection(snapshot), prepared.pixels[None]
        candidates, prompts = self.backend.run_with_class_map(pixels, snapshot.folded, selection.score_thr)
        detections = self.backend.choose_detections(candidates, 1, selection)
        classes = np.append(self.backend.to_numpy(snapshot.labels), -1)[prompts[0]]
        (found,) = self._in_image_pixels([prepared], detections)
        return self._with_tiles(prepared, found, snapshot, selection), prepared.letterbox.map_to_original(classes)

    def _selection(self, snapshot: PromptSnapshot, score_thr: ScoreThr | None = None) -> Selection:
        """Gather the rules for one call. `score_thr` is as for `detect`."""
        names, given = snapshot.vocabulary.names, Thresholds.of(score_thr)
        given.check_names(names)
        thresholds = given.over(self.thresholds).over(snapshot.default_thresholds)
        lowest, by_class = thresholds.general, None
        if thresholds.by_name:
            values = thresholds.of_classes(names)
            lowest, by_class = float(values.min()), self.backend.from_numpy(values)
        assert lowest is not None
        return Selection(snapshot.labels, lowest, self.nms_iou, self.max_detections, self.agnostic_nms, by_class)

    def _batches(self, inputs: Iterable[LetterboxedImage]) -> Iterator[list[LetterboxedImage]]:
        """An input with tiles goes alone: it holds on to its large image, and its tiles fill batches."""
        for (_, has_tiles), alike in groupby(inputs, lambda each: (each.letterbox.canvas, each.tiles is not None)):
            while batch := list(islice(alike, 1 if has_tiles else self.backend.batch_size)):
                yield batch

    def _detect_batch(
        self, batch: Sequence[LetterboxedImage], snapshot: PromptSnapshot, selection: Selection
    ) -> list[ImageDetections]:
        pixels = np.stack([each.pixels for each in batch])
        found = self._in_image_pixels(batch, self.backend.detect(pixels, snapshot.folded, selection))
        return [self._with_tiles(each, whole, snapshot, selection) for each, whole in zip(batch, found, strict=True)]

    def _with_tiles(
        self, prepared: LetterboxedImage, whole: ImageDetections, snapshot: PromptSnapshot, selection: Selection
    ) -> ImageDetections:
        """Detect in an input's tiles, if it has any, and merge that with the detections in the whole of it."""
        if prepared.tiles is None:
            return whole
        views = [whole]
        for batch in self._batches(map_ahead(self._letterbox, prepared.tiles.crops())):
            views += self._detect_batch(batch, snapshot, selection)
        windows = np.vstack([(0, 0, *prepared.letterbox.original), prepared.tiles.windows])
        limit = selection.limit if self.limits_merged else None
        return merge_views(views, windows, selection.nms_iou, selection.agnostic, limit)

    def _in_image_pixels(
        self, batch: Sequence[LetterboxedImage], detections: Sequence[Candidates]
    ) -> list[ImageDetections]:
        found = [
            ImageDetections(each.letterbox.to_original(best.boxes), best.scores, best.labels)
            for each, best in zip(batch, detections, strict=True)
        ]
        if not self.backend.info.masks:
            return found
        inputs = [
            MaskInputs(best.coefficients, best.prototypes[image], found[image].boxes, batch[image].letterbox)
            for image, best in enumerate(detections)
        ]
        return [
            each._replace(masks=masks) for each, masks in zip(found, self.backend.decode_masks(inputs), strict=True)
        ]
