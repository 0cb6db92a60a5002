"""What a writer takes and gives."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

DESCRIPTION = "Model-labelled: no person has checked these boxes."

Polygon = list[float]  # x, y, x, y and so on, in pixels


class LabelledObject(NamedTuple):
    """An object that a model found.

    label: the index of its class.
    box: xywh in the upright image's pixels.
    polygons: the outlines of its mask's parts, or [] if the model has no masks.
    """

    label: int
    score: float
    box: Sequence[float]
    polygons: list[Polygon]


class LabelledImage(NamedTuple):
    """An image and its objects, of which there may be none.

    file: its path below the images' folder, with the suffix that its copy will have.
    width, height: when it is upright.
    """

    file: str
    width: int
    height: int
    objects: list[LabelledObject]


class LabelledDataset(NamedTuple):
    """All that is written.

    names: the classes', which differ from each other.
    method: how the labels were made, as JSON-like values.
    """

    names: list[str]
    images: list[LabelledImage]
    method: Mapping[str, object]


class DatasetFiles(NamedTuple):
    """A dataset's files, by their POSIX paths below its folder.

    labels: the content of every file but the images.
    images: where each of the dataset's images belongs.
    """

    labels: dict[str, bytes]
    images: list[str]
