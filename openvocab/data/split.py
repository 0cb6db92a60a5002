"""A dataset's split as a reader finds it, and its table cached on disk."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from openvocab.data.listing import Listing, is_mask_folder
from openvocab.data.table import AnnotationTable
from openvocab.files import atomic_path, cache_path, digest, file_stamp

logger = logging.getLogger(__name__)

# A dataset without a validation split trains on this share of its images, if it has enough of them.
TRAINING_SHARE, FEWEST_TO_SPLIT = 0.8, 10

_CACHE_VERSION = 3
_ROLES = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "minival"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_IMAGE_FOLDERS = ("images", "data", "jpegimages", "img", "imgs")


@dataclass(frozen=True)
class Split:
    """A part of a dataset, such as its training images, that is not read until it is needed.

    name: as the dataset calls it.
    read: parses its annotations.
    inputs: the files that `read` depends on. The first is the one that identifies the split.
    image_roots: the folders that the images' names may be relative to, likeliest first.
    used: the label files whose content is in its table, if that is not true of all `inputs`.
    folders: those that belong to the dataset, even when it is given as a file. `inspect` looks for unused files there.
    problems: what was found wrong before reading, in a sentence each.
    missing: the dataset names it, but its images are not there. The first of `problems` says so.
    """

    name: str
    read: Callable[[], AnnotationTable]
    inputs: Sequence[Path]
    image_roots: Sequence[Path]
    used: Sequence[Path] | None = None
    folders: Sequence[Path] = ()
    problems: Sequence[str] = ()
    missing: bool = False

    def table(self) -> AnnotationTable:
        """Read the annotations once, and memory-map them after that. One process reads while the others wait.

        A change to any of `inputs` reads them again.
        """
        path = cache_path("tables", digest(str(self.inputs[0].resolve()), self.name) + ".arrow")
        stamp = digest(_CACHE_VERSION, file_stamp(self.inputs[0]), [_quick_stamp(each) for each in self.inputs[1:]])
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


def _quick_stamp(path: Path) -> tuple[str, int, int, int]:
    """Like `file_stamp`, without resolving links, which takes most of the time when every image has a file."""
    status = path.stat()
    return str(path.absolute()), status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def rows_of_part(count: int, part: tuple[float, float]) -> np.ndarray:
    """Give the rising rows in a range of a fixed shuffle of `count` images, such as (0, 0.8) for 80% of them."""
    start, stop = (round(share * count) for share in part)
    return np.sort(np.random.RandomState(0).permutation(count)[start:stop])


def role_of(name: str) -> str | None:
    """Tell whether a split is "train", "val" or "test", from names such as "valid" and "instances_train2017"."""
    words = re.findall("[a-z]+", name.lower())
    return next((_ROLES[word] for word in words if word in _ROLES), None)


def group_by_role(files: Sequence[Path], listing: Listing) -> dict[str, list[Path]]:
    """Group listed files by their first folder that is named like a split. Those in none are "all"."""
    groups = defaultdict(list)
    for file in files:
        groups[next(filter(role_of, listing.parts(file)[:-1]), "all")].append(file)
    return groups


def file_split_name(file: Path, listing: Listing) -> str:
    """Name the split of one annotation file: after the file, or after its folder if only that tells the role."""
    folders = [file.parent.name, *reversed(listing.parts(file)[:-1])]
    stem = re.sub("^(instances|person_keypoints)_", "", file.stem)
    return stem if role_of(stem) else next(filter(role_of, folders), stem)


def with_distinct_names(splits: list[Split], listing: Listing) -> list[Split]:
    """Rename the splits that share a name: after their files' stems, or else after their paths."""

    def stem(split: Split) -> str:
        return split.inputs[0].stem

    def path(split: Split) -> str:
        return "/".join(listing.parts(split.inputs[0]))

    renamed = []
    names, stems = Counter(split.name for split in splits), Counter(map(stem, splits))
    for split in splits:
        is_stem_enough = stems[stem(split)] == 1 and role_of(stem(split)) == role_of(split.name)
        is_one_of_several = sum(other.inputs[0] == split.inputs[0] for other in splits) > 1
        if names[split.name] == 1:
            renamed.append(split)
        elif is_one_of_several:
            renamed.append(replace(split, name=f"{split.name}:{path(split)}"))
        else:
            renamed.append(replace(split, name=stem(split) if is_stem_enough else path(split)))
    return renamed


def usual_image_roots(file: Path, name: str) -> list[Path]:
    """List the folders in which tools put the images of an annotation file, likeliest first.

    name: that of the file's split.
    """
    roots: list[Path] = []
    for top in (file.resolve().parent, file.resolve().parent.parent):
        inner = [each for each in sorted(top.glob("*/")) if not is_mask_folder(each.name)]
        shared = [each for folder in _IMAGE_FOLDERS for each in inner if each.name.lower() == folder]
        own = [folder / name for folder in (top, *shared)]
        alike = [each for each in inner if role_of(name) and role_of(each.name) == role_of(name)]
        roots += [top, *own, *shared] if not roots else [*own, *shared, top]
        roots += [*alike, *(each / "images" for each in alike)]
    return list(dict.fromkeys(roots))
