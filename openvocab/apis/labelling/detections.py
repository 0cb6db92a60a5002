"""The teacher's detections of named classes. They are kept down to a low score, so that thresholds can change."""

import logging
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain, dropwhile, repeat
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from openvocab.apis.detector import choose_vocabulary
from openvocab.apis.labelling.journal import Journal
from openvocab.apis.labelling.ranks import Rank
from openvocab.apis.labelling.teachers import as_xywh, teacher_stamps
from openvocab.apis.opening import open_backend
from openvocab.data.writers.image_files import converted_suffix
from openvocab.errors import UserError
from openvocab.files import digest, file_stamp, read_json, write_json
from openvocab.inference.candidates import suppress_on_host
from openvocab.inference.predictor import LetterboxedImage, Predictor
from openvocab.inference.thresholds import Thresholds
from openvocab.media.detections import ImageDetections
from openvocab.media.images import UnreadableImage, decode_image
from openvocab.text.vocabulary import Prompts
from openvocab.threads import map_ahead

logger = logging.getLogger(__name__)

_FLOOR = 0.05
_MAX_DETECTIONS = 1000


class Detection(msgspec.Struct, array_like=True, gc=False):
    """One class's claim on a box.

    box: xywh in the upright image's pixels.
    mask: the `counts` of a compressed RLE, or None if the teacher has no masks.
    """

    label: int
    score: float
    box: list[float]
    mask: str | None


class Entry(msgspec.Struct):
    """An image's line in the journal.

    version: of the image's file, from `image_version`.
    floor: the score above which detections were kept.
    converted_suffix: see the function of that name.
    encoded: its detections. They stay JSON until they are needed, which takes far less memory.
    """

    version: str
    floor: float
    width: int
    height: int
    converted_suffix: str | None
    encoded: msgspec.Raw

    def detections(self) -> list[Detection]:
        """Decode the detections, best first."""
        return msgspec.json.decode(self.encoded, type=list[Detection])


class _Setup(msgspec.Struct):
    """What a later run needs to know of the teacher.

    names, prompts: of each class, without the repeats that the teacher's text encoder found.
    thresholds: the teacher's own for each class.
    """

    names: list[str]
    prompts: list[list[str]]
    thresholds: list[float]
    nms_iou: float


class _Loaded(NamedTuple):
    version: str
    converted_suffix: str | None
    prepared: LetterboxedImage


class JournalledTeacher:
    """Finds named classes in the images that its journal lacks. The model is opened only if there are any.

    model: any MODEL.
    prompts, prompts_file: as for `Detector`.
    thresholds: the user's. The classes that they leave out have the teacher's own.
    journals: the folder that has a journal for each teacher and vocabulary.
    rank: this process.
    """

    def __init__(
        self,
        model: str,
        prompts: Prompts | None,
        prompts_file: Path | None,
        thresholds: Thresholds,
        journals: Path,
        rank: Rank,
    ) -> None:
        vocabulary, self._learned = choose_vocabulary(prompts, prompts_file)
        if vocabulary is None:
            raise UserError("Name the classes, with --prompts or --prompts-file.")
        self._model, self._vocabulary, self._rank = model, vocabulary, rank
        thresholds.check_names(vocabulary.names)
        learned = self._learned.rows if self._learned else None
        folder = journals / digest(teacher_stamps(model) or model, vocabulary.names, vocabulary.synonyms, learned)
        self.setup = self._read_setup(folder / "teacher.json")
        thresholds.check_names(self.setup.names)
        own = Thresholds(None, dict(zip(self.setup.names, self.setup.thresholds, strict=True)))
        self.thresholds = [_rounded(each) for each in thresholds.over(own).of_classes(self.setup.names)]
        self._journal = Journal(folder, Entry)

    @cached_property
    def _predictor(self) -> Predictor:
        backend = open_backend(self._model, str(self._rank.device))
        predictor = Predictor(backend, max_detections=_MAX_DETECTIONS)
        predictor.set_vocabulary(self._vocabulary, self._learned.for_model(backend.info) if self._learned else None)
        return predictor

    def _read_setup(self, path: Path) -> _Setup:
        if not path.exists():
            snapshot = self._predictor.snapshot
            names = snapshot.vocabulary.names
            if repeated := [name for at, name in enumerate(names) if name in names[:at]]:
                raise UserError(f"Two classes are named {repeated[0]!r}. Rename one, or join their prompts with |.")
            thresholds = snapshot.default_thresholds.of_classes(names).tolist()
            setup = _Setup(names, snapshot.vocabulary.synonyms, thresholds, self._predictor.nms_iou)
            write_json(path, msgspec.to_builtins(setup))
        return read_json(path, _Setup)

    def entries(self) -> dict[str, Entry]:
        """Give the journal's entries that go low enough for the thresholds, by their images' versions."""
        lowest = min(self.thresholds)
        return {entry.version: entry for entry in chain(*self._journal.runs()) if entry.floor <= lowest}

    def detect(self, paths: Sequence[Path]) -> None:
        """Add this rank's share of the images to the journal, and warn of those that can't be read."""
        done, floor = self.entries().keys(), min(_FLOOR, *self.thresholds)
        missing = [path for path in self._rank.share(paths) if image_version(path) not in done]
        missing = list(dropwhile(lambda path: _read(path) is None, missing))  # damaged files alone need no model
        if not missing:
            return
        predictor = self._predictor
        readable = filter(None, map_ahead(partial(_load, predictor), missing, threads=2))
        for batch in self._rank.batches(readable, len(missing)):
            found = predictor.detect([each.prepared for each in batch], score_thr=floor)
            self._journal.append(
                Entry(version, floor, *prepared.letterbox.original, suffix, _encode(own))
                for (version, suffix, prepared), own in zip(batch, found, strict=True)
            )

    def choose(self, detections: Sequence[Detection]) -> list[Detection]:
        """Keep the detections above their thresholds, with one class for each object.

        A model's scores for two names are not comparable. So the class wins whose score is the largest multiple of
        its threshold, which under one threshold for all is the best score.
        """

        def margin(detection: Detection) -> float:
            return detection.score / max(self.thresholds[detection.label], 1e-6)

        above = sorted(
            (each for each in detections if each.score > self.thresholds[each.label]), key=margin, reverse=True
        )
        if not above:
            return []
        corners = np.reshape([each.box for each in above], (-1, 2, 2)).cumsum(1).reshape(-1, 4)
        margins, one_class = np.array([margin(each) for each in above]), np.zeros(len(above), int)
        return [above[at] for at in suppress_on_host(corners, margins, one_class, self.setup.nms_iou)]


def image_version(path: Path) -> str | None:
    """Give a text that changes when the file does, or None if it is missing."""
    try:
        return digest(ascii(file_stamp(path)[:3]))
    except OSError:
        return None


def _rounded(value: float) -> float:
    return round(float(value), 5)


def _read(path: Path) -> tuple[bytes, np.ndarray] | None:
    """Give a file's bytes and its BGR pixels, or warn that it is skipped."""
    try:
        content = path.read_bytes()
        return content, decode_image(content, path)
    except OSError as error:
        logger.warning("Skipped: %s can't be opened: %s.", path, error.strerror)
    except UnreadableImage as error:
        logger.warning("Skipped: %s", error)
    return None


def _load(predictor: Predictor, path: Path) -> _Loaded | None:
    version = image_version(path)
    if (read := _read(path)) is None:
        return None
    content, image = read
    return _Loaded(version or "", converted_suffix(content, path.suffix), predictor.prepare(image))


def _encode(found: ImageDetections) -> msgspec.Raw:
    """Give the detections as JSON, without the boxes that are thinner than a pixel."""
    masks = repeat(None) if found.masks is None else (rle["counts"] for rle in found.masks.to_coco_rle())
    columns = found.labels.tolist(), map(_rounded, found.scores), map(as_xywh, found.boxes), masks
    return msgspec.Raw(msgspec.json.encode([each for each in map(Detection, *columns) if min(each.box[2:]) >= 1]))
