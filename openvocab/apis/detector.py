"""The Python interface to prediction."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, overload

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from openvocab.apis.opening import open_backend
from openvocab.errors import UserError
from openvocab.files import PathLike, class_list
from openvocab.inference.predictor import Predictor
from openvocab.inference.saved_prompts import LearnedParts, read_saved_prompts, write_saved_prompts
from openvocab.media.drawing import as_detections
from openvocab.media.images import as_bgr
from openvocab.text.phrases import noun_phrases
from openvocab.text.prompt_files import read_prompts
from openvocab.text.vocabulary import Prompts, Vocabulary, clean, prompts_of_synonyms
from openvocab.threads import map_ahead

if TYPE_CHECKING:
    from supervision import Detections

ImageInput = PathLike | Image.Image | np.ndarray


class Detector:
    """Finds what prompts name in images: paths, PIL images, or BGR arrays as OpenCV gives them.

    model: a name from `openvocab models`, a model file, a checkpoint or an export.
    prompts: one, a list, or a list of synonym lists. Or give `prompts_file`, or a `caption` to take noun phrases from.
        The default is the model's own classes, or LVIS's if it has none.
    The other keywords are the options of `openvocab predict`.
    """

    def __init__(
        self,
        model: PathLike,
        prompts: Prompts | None = None,
        *,
        prompts_file: PathLike | None = None,
        caption: str | None = None,
        score_thr: float | None = None,
        max_detections: int = 300,
        size: int | None = None,
        square: bool = False,
        device: str | None = None,
        precision: str = "auto",
        engine: str = "auto",
        convert: bool = True,
        cuda_graphs: bool = False,
    ) -> None:
        self.model, self.device = model, device
        vocabulary, learned = choose_vocabulary(prompts, prompts_file, caption)
        backend = open_backend(model, device, precision, engine, convert, cuda_graphs)
        self.predictor = Predictor(backend, score_thr, max_detections, size, square)
        if learned:
            self.predictor.learned |= learned.for_model(backend.info)
        self.predictor.set_vocabulary(vocabulary or default_vocabulary(backend.info.classes, backend.info.prompts))

    @property
    def names(self) -> list[str]:
        """What a detection's `class_id` indexes."""
        return self.predictor.vocabulary.names

    def set_prompts(self, prompts: Prompts) -> None:
        """Change what is looked for, to one prompt, a list, or a list of synonym lists."""
        self.predictor.set_vocabulary(Vocabulary.of(prompts))

    @overload
    def __call__(self, images: ImageInput) -> "Detections": ...

    @overload
    def __call__(self, images: list[ImageInput] | tuple[ImageInput, ...]) -> list["Detections"]: ...

    def __call__(self, images: ImageInput | Iterable[ImageInput]) -> "Detections | list[Detections]":
        """Detections, best first and in the pixels of the upright image; a list of them for a list."""
        if not isinstance(images, str | os.PathLike | Image.Image | np.ndarray):
            return list(self.stream(images))
        (found,) = self.predictor.detect([self.predictor.prepare(as_bgr(images))])
        return as_detections(found, self.names)

    def stream(self, images: Iterable[ImageInput]) -> Iterator["Detections"]:
        """Detect in any number of images, which are decoded and scaled while the network runs."""
        if not isinstance(images, Iterable):
            raise UserError(f"Expected a path, a PIL image, an array or a list of them, and got {images!r}.")
        # A producer of frames may reuse its array.
        owned = (each.copy() if isinstance(each, np.ndarray | Image.Image) else each for each in images)
        inputs = map_ahead(lambda image: self.predictor.prepare(as_bgr(image)), owned)
        return (as_detections(found, self.names) for found in self.predictor.detect(inputs))

    def learn_prompt(self, name: str, examples: Iterable[tuple[ImageInput, ArrayLike]]) -> None:
        """Make the prompt `name` mean what some boxes show, and add it to the prompts.

        examples: pairs of an image and the xyxy boxes of all such things in it.
        """
        from openvocab.apis.finetuning.examples import learn_from_examples

        name, predictor = Vocabulary.of(name).prompts[0], self.predictor
        pairs = [(as_bgr(image), np.asarray(boxes, float)) for image, boxes in examples]
        predictor.learned[name] = learn_from_examples(self.model, name, pairs, predictor.size, self.device)
        current = predictor.vocabulary
        added = [] if name in current.prompts else [name]
        predictor.set_vocabulary(Vocabulary.of([*current.synonyms, *added], [*current.names, *added]))

    def save_prompts(self, path: PathLike) -> None:
        """Write the prompts, learned ones included, as a .safetensors file that `prompts_file` takes."""
        predictor = self.predictor
        write_saved_prompts(Path(path), predictor.vocabulary, predictor.learned, predictor.backend.info)


def choose_vocabulary(
    prompts: Prompts | None, prompts_file: PathLike | None, caption: str | None = None
) -> tuple[Vocabulary | None, LearnedParts | None]:
    """The vocabulary that was asked for, if any, and the learned parts that its file holds, if any."""
    if sum(each is not None for each in (prompts, prompts_file, caption)) > 1:
        raise UserError("Give only one of prompts, a prompts file and a caption.")
    if prompts_file is not None:
        path = Path(prompts_file)
        return read_saved_prompts(path) if path.suffix == ".safetensors" else (read_prompts(path), None)
    if caption is not None:
        prompts = list(dict.fromkeys(clean(phrase.text) for phrase in noun_phrases(caption)))
        if not prompts:
            raise UserError(f"The caption {caption!r} has no noun phrase. Name the things with prompts.")
    if isinstance(prompts, Mapping):
        return Vocabulary.of(list(prompts.values()), list(prompts)), None
    return (None if prompts is None else Vocabulary.of(prompts)), None


def default_vocabulary(classes: list[str], prompts: list[list[str]]) -> Vocabulary:
    """Give a model's own classes with their prompts, or LVIS's if it has none."""
    if classes:
        return Vocabulary.of(prompts, classes)
    return Vocabulary.of([prompts_of_synonyms([name])[0] for name in class_list("lvis_v1")])
