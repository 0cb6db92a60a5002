"""The Python interface to prediction."""

import copy
import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast, overload

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from openvocab.apis.opening import absolute_model, open_backend
from openvocab.apis.streaming import stream_sources
from openvocab.errors import UserError
from openvocab.files import PathLike, class_list
from openvocab.inference.predictor import Predictor, learned_parts
from openvocab.inference.saved_prompts import LearnedParts, read_saved_prompts, write_saved_prompts
from openvocab.inference.thresholds import ScoreThr
from openvocab.media.addresses import is_address
from openvocab.media.drawing import as_detections
from openvocab.media.images import EncodedImage, as_bgr
from openvocab.media.sources import VIDEO_SUFFIXES, find_sources
from openvocab.text.phrases import noun_phrases
from openvocab.text.prompt_files import read_prompts
from openvocab.text.typed import typed_vocabulary
from openvocab.text.vocabulary import Prompts, Vocabulary, clean, prompts_of_synonyms
from openvocab.threads import map_ahead

if TYPE_CHECKING:
    from supervision import Detections

Item = TypeVar("Item")
ImageInput = PathLike | EncodedImage | Image.Image | np.ndarray
# From each class's name, or its id, to its prompt or synonyms.
NamedPrompts = Mapping[str, str | Sequence[str]] | Mapping[int, str | Sequence[str]]


class _Pickled(NamedTuple):
    """What a pickle keeps of a `Detector`. The weights stay in the model's file.

    identity: the model's `ModelInfo.identity`.
    backend_options, predictor_options: the keywords of `open_backend` and of `Predictor`.
    """

    model: PathLike
    identity: str
    backend_options: dict[str, Any]
    predictor_options: dict[str, Any]
    vocabulary: Vocabulary
    learned: Mapping[str, list[float]]


class Detector:
    """Finds what prompts name in images: paths, files' bytes, PIL images, or BGR arrays as OpenCV gives them.

    Threads may share it: a call or a stream keeps the prompts that it started with. It can be copied and pickled,
    with its current prompts. A pickle names the model's file, which must still be there when it is loaded.

    model: a name from `openvocab models`, a model file, a checkpoint or an export.
    prompts: a string with commas between them, a list, synonym lists, or a mapping from class names to prompts.
        Or give `prompts_file`, or a `caption` to take noun phrases from.
        The default is the model's own classes, or LVIS's if it has none.
    score_thr: a number, or a mapping from class names to numbers, in which "*" stands for all other classes.
        The default is the model's, also for the classes that a mapping leaves out.
    The other keywords are the options of `openvocab predict`.
    """

    def __init__(
        self,
        model: PathLike,
        prompts: Prompts | NamedPrompts | None = None,
        *,
        prompts_file: PathLike | None = None,
        caption: str | None = None,
        score_thr: ScoreThr | None = None,
        max_detections: int | None = None,
        size: int | None = None,
        square: bool = False,
        nms_iou: float | None = None,
        agnostic_nms: bool = False,
        tile: int | None = None,
        device: str | None = None,
        precision: str = "auto",
        engine: str = "auto",
        convert: bool = True,
        cuda_graphs: bool = False,
    ) -> None:
        self.model, self.device = absolute_model(model), device
        vocabulary, learned = choose_vocabulary(prompts, prompts_file, caption)
        self._backend_options: dict[str, Any] = {
            "device": device,
            "precision": precision,
            "engine": engine,
            "convert": convert,
            "cuda_graphs": cuda_graphs,
            "size": size,
        }
        backend = open_backend(self.model, **self._backend_options)
        self.predictor = Predictor(backend, score_thr, max_detections, size, square, nms_iou, agnostic_nms, tile)
        self.predictor.set_vocabulary(
            vocabulary or default_vocabulary(backend.info.classes, backend.info.prompts),
            learned.for_model(backend.info) if learned else None,
        )
        self.predictor.thresholds.check_names(self.names)

    def __getstate__(self) -> _Pickled:
        predictor, snapshot = self.predictor, self.predictor.snapshot
        options = {
            "score_thr": predictor.thresholds.as_score_thr(),
            "max_detections": predictor.max_detections if predictor.limits_merged else None,
            "size": predictor.size,
            "square": predictor.square,
            "nms_iou": predictor.nms_iou,
            "agnostic_nms": predictor.agnostic_nms,
            "tile": predictor.tile,
        }
        identity = predictor.backend.info.identity
        return _Pickled(self.model, identity, self._backend_options, options, snapshot.vocabulary, snapshot.learned)

    def __setstate__(self, state: _Pickled) -> None:
        self.model, self.device = state.model, state.backend_options["device"]
        self._backend_options = state.backend_options
        backend = open_backend(self.model, **self._backend_options)
        if backend.info.identity != state.identity:
            raise UserError(f"{self.model} has other weights than when this Detector was pickled. Make a new one.")
        self.predictor = Predictor(backend, **state.predictor_options)
        self.predictor.set_vocabulary(state.vocabulary, state.learned)

    def __copy__(self) -> Self:
        """Give a detector with prompts and options of its own. The weights never change, so they are shared."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), predictor=copy.copy(self.predictor))
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return copy.copy(self)

    @property
    def names(self) -> list[str]:
        """What a detection's `class_id` indexes."""
        return self.predictor.vocabulary.names

    def set_prompts(self, prompts: Prompts | NamedPrompts) -> None:
        """Change what later calls look for. `prompts` is as for the constructor."""
        self.predictor.set_vocabulary(_as_vocabulary(prompts))

    @overload
    def __call__(self, images: ImageInput, score_thr: ScoreThr | None = None) -> "Detections": ...

    @overload
    def __call__(
        self, images: list[ImageInput] | tuple[ImageInput, ...], score_thr: ScoreThr | None = None
    ) -> list["Detections"]: ...

    def __call__(
        self, images: ImageInput | Iterable[ImageInput], score_thr: ScoreThr | None = None
    ) -> "Detections | list[Detections]":
        """Give the detections, best first and in the pixels of the upright image; a list of them for a list.

        score_thr: for this call alone. The classes that a mapping leaves out keep the detector's thresholds.
        """
        if not isinstance(images, str | os.PathLike | EncodedImage | Image.Image | np.ndarray):
            return list(self.stream(images, score_thr))
        snapshot = self.predictor.snapshot
        (found,) = self.predictor.detect([self.predictor.prepare(_read(images))], snapshot, score_thr)
        return as_detections(found, snapshot.vocabulary.names)

    def stream(
        self,
        images: PathLike | int | EncodedImage | Iterable[ImageInput],
        score_thr: ScoreThr | None = None,
        *,
        every: int = 1,
        track: bool = False,
    ) -> Iterator["Detections"]:
        """Detect in any number of images, which are decoded and scaled while the network runs.

        images: an iterable of images, or a SOURCE of `openvocab predict`: an image, a video, a folder, a pattern, an
            address or a camera's number. One that can't be read raises a UserError, after the detections before it.
        score_thr: as for a call.
        every: takes only every Nth frame of a video. `data["frame"]` has the frame's number.
        track: gives each detection in a video a `tracker_id`.
        """
        if isinstance(images, str | os.PathLike | int):
            sources = find_sources([str(images) if isinstance(images, int) else os.fspath(images)])
            return stream_sources(self.predictor, sources, score_thr, every, track)
        if track or every != 1:
            raise UserError("`track` and `every` need the frames' times. Give a video's path, an address or a camera.")
        snapshot = self.predictor.snapshot
        faults: list[UserError] = []
        frames = _until_fault(_frames(images), faults)
        inputs = map_ahead(lambda image: self.predictor.prepare(_read(image)), frames)
        results = self.predictor.detect(_until_fault(inputs, faults), snapshot, score_thr)

        def detections() -> Iterator["Detections"]:
            for found in results:
                yield as_detections(found, snapshot.vocabulary.names)
            if faults:
                raise faults[-1]  # of two, that of the earlier image

        return detections()

    def learn_prompt(self, name: str, examples: Iterable[tuple[ImageInput, ArrayLike]]) -> None:
        """Make the prompt `name` mean what some boxes show, and add it to the prompts.

        examples: pairs of an image and the xyxy boxes of all such things in it.
        """
        from openvocab.apis.finetuning.examples import learn_from_examples

        name, predictor = Vocabulary.of(name).prompts[0], self.predictor
        pairs = [(_read(_refuse_tensor(image)), np.asarray(boxes, float)) for image, boxes in examples]
        predictor.add_learned_prompt(name, learn_from_examples(self.model, name, pairs, predictor.size, self.device))

    def save_prompts(self, path: PathLike) -> None:
        """Write the prompts, learned ones included, as a .safetensors file that `prompts_file` takes."""
        snapshot = self.predictor.snapshot
        learned = learned_parts(self.predictor.backend, snapshot.vocabulary.prompts, snapshot.learned)
        write_saved_prompts(Path(path), snapshot.vocabulary, learned, self.predictor.backend.info)


def _read(image: ImageInput) -> np.ndarray:
    """Give an image as BGR. An address is refused without being repeated, since it may hold a password."""
    if isinstance(image, str | os.PathLike) and (
        is_address(os.fspath(image)) or Path(image).suffix.lower() in VIDEO_SUFFIXES
    ):
        raise UserError("Got an address or a video in place of an image. Give it to `Detector.stream`, not in a list.")
    return as_bgr(image)


def _frames(images: EncodedImage | Iterable[ImageInput]) -> Iterator[ImageInput]:
    """Give the images that the argument of `Detector.stream` stands for. A wrong argument is refused at once."""
    if isinstance(images, io.IOBase):  # it would be taken line by line
        raise UserError("Got an open file. Give its bytes, as in `detector(file.read())`.")
    is_grey = isinstance(images, np.ndarray) and images.ndim == 2
    is_colour = isinstance(images, np.ndarray) and images.ndim == 3 and images.shape[2] in (1, 3, 4)
    if isinstance(images, Image.Image | EncodedImage) or is_grey or is_colour:
        images = [cast(ImageInput, images)]
    if not isinstance(_refuse_tensor(images), Iterable):
        raise UserError(f"Expected a path, bytes, a PIL image, an array or a list of them, and got {images!r}.")
    return map(_own_copy, cast(Iterable[ImageInput], images))


def _own_copy(image: ImageInput) -> ImageInput:
    """A producer of frames may reuse its array or its buffer."""
    if isinstance(image, EncodedImage):
        return bytes(image)
    return image.copy() if isinstance(image, np.ndarray | Image.Image) else _refuse_tensor(image)


def _refuse_tensor(value: Item) -> Item:
    """Pass anything on but a torch tensor, which does not say whether it is RGB or BGR, nor what its range is."""
    torch = sys.modules.get("torch")  # an export runs without it
    if torch and isinstance(value, torch.Tensor):
        raise UserError(
            f"Got a torch tensor of shape {tuple(value.shape)}, whose colour order and range can't be told. Give a "
            "(height, width, 3) uint8 array in BGR, or for (3, height, width) RGB, torchvision's `to_pil_image`."
        )
    return value


def _until_fault(items: Iterator[Item], faults: list[UserError]) -> Iterator[Item]:
    """End at the first UserError and add it to `faults`, so that the items that were read ahead are not lost."""
    try:
        yield from items
    except UserError as error:
        faults.append(error)


def _as_vocabulary(prompts: Prompts | NamedPrompts) -> Vocabulary:
    if not isinstance(prompts, Mapping):
        return typed_vocabulary(prompts)
    names = [key for key in prompts if isinstance(key, str)]
    if not names:  # the keys are ids, as in Ultralytics' `model.names`
        return typed_vocabulary(list(prompts.values()))
    if len(names) < len(prompts):
        raise UserError("The prompts' keys mix names and ids. Give each class a name, or give a list.")
    return Vocabulary.of(list(prompts.values()), names)


def choose_vocabulary(
    prompts: Prompts | NamedPrompts | None, prompts_file: PathLike | None, caption: str | None = None
) -> tuple[Vocabulary | None, LearnedParts | None]:
    """Give the vocabulary that was asked for, if any, and the learned parts that its file holds, if any."""
    if sum(each is not None for each in (prompts, prompts_file, caption)) > 1:
        raise UserError("Give only one of prompts, a prompts file and a caption.")
    if prompts_file is not None:
        path = Path(prompts_file)
        return read_saved_prompts(path) if path.suffix == ".safetensors" else (read_prompts(path), None)
    if caption is not None:
        prompts = list(dict.fromkeys(clean(phrase.text) for phrase in noun_phrases(caption)))
        if not prompts:
            raise UserError(f"The caption {caption!r} has no noun phrase. Name the things with prompts.")
    return (None if prompts is None else _as_vocabulary(prompts)), None


def default_vocabulary(classes: list[str], prompts: list[list[str]]) -> Vocabulary:
    """Give a model's own classes with their prompts, or LVIS's if it has none."""
    if classes:
        return Vocabulary.of(prompts, classes)
    return Vocabulary.of([prompts_of_synonyms([name])[0] for name in class_list("lvis_v1")])
