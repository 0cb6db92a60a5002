"""The one dataset class: an annotation table, and the images that it describes."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from openvocab.data.classes import rows_with_classes, select_classes
from openvocab.data.discovery import choose_split, find_all_splits
from openvocab.data.model_boxes import add_model_boxes, with_pseudo
from openvocab.data.split import Split, rows_of_part
from openvocab.data.table import AnnotationTable, with_columns
from openvocab.errors import UserError
from openvocab.files import PathLike, data_path
from openvocab.media.images import image_size, locate, read_image

logger = logging.getLogger(__name__)

Tile = tuple[int, int]  # an image of several datasets: its dataset's index, and its row there

_FILES_TO_PROBE = 20


class Record(NamedTuple):
    """An image's row in its dataset, and its (height, width, 3) uint8 BGR pixels."""

    row: int
    image: np.ndarray


@dataclass
class RegionTextDataset:
    """Finds and reads the images of an annotation table.

    table: the annotations.
    image_roots: the folders that the images' names may be relative to, likeliest first.
    extra_metainfo: what a dataset of MMDetection tells metrics and visualizers, such as its `palette`.
    """

    table: AnnotationTable
    image_roots: list[Path]
    extra_metainfo: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, split: Split, images: PathLike | None = None) -> "RegionTextDataset":
        """Open a split as it is, faults and all.

        images: the images' folder, if it is not in a usual place.
        """
        dataset = cls(split.table(), [data_path(images)] if images else list(split.image_roots))
        dataset._measure_images()
        return dataset

    def _measure_images(self) -> None:
        """Take the sizes that the annotations lack from the images."""
        widths, heights = (self.table.images[side].to_numpy().copy() for side in ("width", "height"))
        unknown = np.flatnonzero((widths <= 0) | (heights <= 0)).tolist()
        for row in unknown:
            with suppress(UserError):  # it is reported when the image is read, which scoring never does
                widths[row], heights[row] = image_size(self.path(row))
        if unknown:
            self.table = replace(self.table, images=with_columns(self.table.images, width=widths, height=heights))

    @cached_property
    def image_root(self) -> Path:
        """The first of `image_roots` that holds the images, or the most of them. Raises a `UserError` if none does."""
        files = self.table.images["file"][:_FILES_TO_PROBE].to_pylist()
        found = {}
        for root in filter(Path.is_dir, self.image_roots):
            found[root] = sum(_find_image(root, file) is not None for file in files)
            if found[root] == len(files):
                return root
        if any(found.values()):
            return max(found, key=found.__getitem__)
        raise UserError(
            f"The images of {self.table.source}, such as {''.join(files[:1])}, are not in {self.image_roots[0]}. "
            "Name their folder with --images, or with `images` in a config."
        )

    @property
    def metainfo(self) -> dict[str, Any]:
        """The class names, as MMEngine's hooks and metrics expect them."""
        return self.extra_metainfo | {"classes": self.table.names}

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, row: int) -> Record:
        return Record(row, self.read_image(row))

    def path(self, row: int) -> Path:
        """Find an image's file. If it is missing, give the place where it should be."""
        file = self.table.images["file"][row].as_py()
        # One file may mix names such as images/a.jpg and b.jpg, which start from different folders.
        found = (_find_image(root, file) for root in (self.image_root, *self.image_roots))
        return next(filter(None, found), None) or self.image_root / file

    def size(self, row: int) -> tuple[int, int]:
        """Give an image's recorded width and height."""
        return self.table.image_size(row)

    def read_image(self, row: int, long_side: int | None = None) -> np.ndarray:
        """Decode an image to (height, width, 3) uint8 BGR. Raises `UnreadableImage`.

        long_side: allows a cheaper, smaller decoding that is at least this long.
        """
        return read_image(self.path(row), self.size(row), long_side)


def _find_image(root: Path, file: str) -> Path | None:
    # Label Studio records URLs, such as /data/local-files/?d=my%20images/a.jpg.
    return locate(root, file) or locate(root, unquote(file.rpartition("?d=")[2].partition("?")[0]))


def open_dataset(
    annotations: PathLike,
    images: PathLike | None = None,
    split: str | None = None,
    classes: str | list[str] | None = None,
    part: tuple[float, float] | None = None,
    max_images: int | None = None,
    model_boxes: Sequence[dict[str, Any]] = (),
    images_with: str | list[str] | None = None,
    federated: bool = True,
    trust_model_labels: bool = False,
) -> RegionTextDataset:
    """Open a dataset, and refuse one that has faulty records. Configs call this as `RegionTextDataset`.

    annotations: an annotation file, a `data.yaml` or a dataset's folder.
    images: the images' folder, if it is not in a usual place.
    split: the split's name or role, if the dataset has several; see `choose_split`.
    classes: keeps only "base", "novel" or "base+novel" classes, or those named in a list.
    part: keeps this range of a fixed shuffle of the images. (0, 0.8) and (0.8, 1) make two splits of one.
    max_images: keeps only the first images.
    model_boxes: for each results file whose detections are added, the arguments of `add_model_boxes`.
    images_with: keeps only the images on which the file has a box of these classes, which are given as `classes` is.
    federated: False ignores LVIS's lists, so that every class without a box on an image is a negative there.
    trust_model_labels: True learns the boxes and masks of a model-labelled file too, and not only its classes.
    """
    chosen = choose_split(find_all_splits(data_path(annotations)), split)
    dataset = RegionTextDataset.of(chosen, images)
    table = dataset.table
    if table.faults.count:
        others = f"\n{table.faults.count - 1} more records are faulty: run `openvocab inspect`."
        raise UserError(table.faults.messages[0] + (others if table.faults.count > 1 else ""))
    for problem in (*chosen.problems, *table.describe_warnings()):
        logger.warning(problem)
    if trust_model_labels:
        table = with_pseudo(table, False)
    kept_rows = None if images_with is None else rows_with_classes(table, images_with)
    if classes is not None:
        table = select_classes(table, classes)
    for arguments in model_boxes:
        table = add_model_boxes(table, **arguments)
    if kept_rows is not None:  # only now, since a results file may have boxes on the other images
        table = table.take_images(kept_rows)
    if not federated and table.kind == "federated":
        table = replace(table, kind="detection")
    if part is not None:
        table = table.take_images(rows_of_part(len(table), part))
    if max_images is not None:
        table = table.take_images(np.arange(min(max_images, len(table))))
    dataset.table = table
    return dataset
