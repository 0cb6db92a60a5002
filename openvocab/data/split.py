"""A dataset's split as a reader finds it, and its table cached on disk."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from openvocab.data.table import AnnotationTable
from openvocab.files import atomic_path, cache_path, digest, file_stamp

logger = logging.getLogger(__name__)

_CACHE_VERSION = 1


@dataclass(frozen=True)
class Split:
    """A part of a dataset, such as its training images, that is not read until it is needed.

    name: as the dataset calls it.
    read: parses its annotations.
    inputs: the files that `read` depends on. The first is the one that identifies the split.
    image_roots: the folders that the images' names may be relative to, likeliest first.
    """

    name: str
    read: Callable[[], AnnotationTable]
    inputs: Sequence[Path]
    image_roots: Sequence[Path]

    def table(self) -> AnnotationTable:
        """Read the annotations once, and memory-map them after that. One process reads while the others wait.

        A change to any of `inputs` reads them again.
        """
        path = cache_path("tables", digest(str(self.inputs[0].resolve()), self.name) + ".arrow")
        stamp = digest(_CACHE_VERSION, [file_stamp(each) for each in self.inputs])
        table = AnnotationTable.open(path, stamp)
        if table is not None:
            return table
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if AnnotationTable.open(path, stamp) is None:
                    table = self.read()
                    with atomic_path(path) as partial:
                        table.save(partial, stamp)
        except OSError as error:
            logger.warning("Going on without the annotation cache %s: %s", path, error)
            return self.read() if table is None else table
        mapped = AnnotationTable.open(path, stamp)
        return self.read() if mapped is None else mapped


def role_of(name: str) -> str | None:
    """Tell whether a split is "train", "val" or "test", from names such as "valid" and "instances_train2017"."""
    words = re.findall("[a-z]+", name.lower())
    roles = {"train": "train", "training": "train", "trainval": "train", "test": "test", "testing": "test"}
    roles |= dict.fromkeys(["val", "valid", "validation", "minival"], "val")
    return next((roles[word] for word in words if word in roles), None)
