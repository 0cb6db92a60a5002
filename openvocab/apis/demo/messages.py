"""What the page and the server send each other, as JSON."""

from typing import Annotated

from msgspec import Meta, Struct

from openvocab.inference.info import Score

Side = Annotated[int, Meta(ge=1, le=8192)]


class ModelSummary(Struct):
    """What the page shows of the model.

    identity: its `ModelInfo.identity`.
    classes: its own, if it has any.
    default_count: the number of classes that are looked for without prompts.
    is_export: if so, it can neither learn nor be exported.
    export_cost: a sentence on the time and the memory of an export, or empty if they are small.
    """

    name: str
    identity: str
    classes: list[str]
    default_count: int
    score_thr: float
    is_export: bool
    export_cost: str


class Query(Struct):
    """What a tab looks for. It comes with every request, so no tab can change another's.

    model: the identity of the model that the page was opened with.
    prompts: as they were typed. Without any, the model's default is used.
    threshold: for all classes, or None for the model's own.
    learned: the learned part of each prompt that the tab has examples of.
    """

    model: str
    prompts: str
    threshold: Score | None
    learned: dict[str, list[float]]


class View(Struct):
    """The size at which a photo is shown, and that of its labels, in the screen's pixels."""

    width: Side
    height: Side
    font_size: Annotated[int, Meta(ge=8, le=64)]


class Search(Struct):
    """A request for a photo's detections."""

    query: Query
    view: View


class Example(Struct):
    """A request to learn a prompt from xyxy boxes in a photo's pixels."""

    name: str
    boxes: list[tuple[float, float, float, float]]


class OpenedPhoto(Struct):
    """A photo's key, its upright size, and a data URL of a small copy."""

    key: str
    width: int
    height: int
    preview: str


class Embedding(Struct):
    """The answer to a `Search` whose prompts are still being embedded. Asking again goes on with them."""

    done: int
    total: int


class ClassCount(Struct):
    """A class's CSS colour, its number of detections, and its threshold if that is not the general one."""

    name: str
    colour: str
    count: int
    own_threshold: float | None


class Detection(Struct):
    """An index of the classes, a score, and an xyxy box in the photo's pixels."""

    label: int
    score: float
    box: list[float]


class Result(Struct):
    """The answer to a `Search`.

    image: a data URL of the photo with its detections drawn.
    is_cut_off: whether there are as many detections as an image may have.
    best_score: whatever the threshold, or None if nothing comes near.
    warning: a sentence about the prompts, or empty.
    """

    image: str
    classes: list[ClassCount]
    detections: list[Detection]
    is_cut_off: bool
    best_score: float | None
    warning: str


class LearnedExample(Struct):
    """A prompt and its learned part."""

    name: str
    part: list[float]


class ExportedFile(Struct):
    """An export's size, and what `openvocab export` would say of it."""

    megabytes: int
    warnings: list[str]


class JobState(Struct):
    """How far an export or the learning of an example has come. It has ended once it has a result or an error.

    is_waiting: whether another job has yet to end first.
    seconds: since it started.
    progress: from 0 to 1, or None if that is not known.
    """

    is_waiting: bool = True
    seconds: int = 0
    progress: float | None = None
    result: LearnedExample | ExportedFile | None = None
    error: str = ""
