"""From what a user calls a dataset to its splits."""

import logging
from collections.abc import Sequence
from pathlib import Path

from openvocab.data.listing import Listing
from openvocab.data.readers import coco, cvat, voc, yolo
from openvocab.data.split import Split, role_of
from openvocab.errors import UserError
from openvocab.files import PathLike
from openvocab.plugins import plugins

logger = logging.getLogger(__name__)

# The surest signs of a format come first. Boxes with scores are labels only if there is nothing else.
_READERS = (
    yolo.find_splits,
    coco.find_splits,
    cvat.find_splits,
    voc.find_splits,
    yolo.find_other_splits,
    coco.find_scored_splits,
)


def find_all_splits(data: PathLike) -> list[Split]:
    """Find a dataset's splits, `missing` ones included, with the first reader that knows its format.

    data: an annotation file, a `data.yaml`, or a dataset's folder.
    """
    path = Path(data)
    if not path.exists():
        raise UserError(f"The dataset {path} does not exist. Check the path; OPENVOCAB_DATA moves a config's data/.")
    for find_added in (find for plugin in plugins() for find in plugin.formats):
        if splits := find_added(path):
            return splits
    listing = Listing(path)
    for find in _READERS:
        if splits := find(listing):
            return splits
    raise UserError(
        f"No annotations were found in {path}. Give COCO's JSON, CVAT's XML, a folder of VOC's XML files, "
        "or YOLO labels with a data.yaml, an obj.data or a classes.txt."
    )


def find_splits(data: PathLike) -> list[Split]:
    """Find the splits that can be read, and warn of the others. `data` is as for `find_all_splits`."""
    return readable(find_all_splits(data))


def readable(splits: Sequence[Split]) -> list[Split]:
    """Select the splits that are not missing, and warn of the others."""
    for problem in (problem for split in splits if split.missing for problem in split.problems):
        logger.warning(problem)
    return [split for split in splits if not split.missing]


def with_role(splits: Sequence[Split], role: str | None) -> list[Split]:
    """Select the splits whose names mean `role`: "train", "val" or "test"."""
    return [split for split in splits if role and role_of(split.name) == role]


def choose_split(splits: Sequence[Split], name: str | None) -> Split:
    """Choose the split of that name or role. Without a name, the only one, or else validation's, or else test's.

    A missing split is refused, so that no other is scored in its place.
    """
    present = [split for split in splits if not split.missing]
    if name is None:
        matches = with_role(splits, "val") or (present if len(present) == 1 else with_role(present, "test"))
    else:
        matches = [split for split in splits if split.name == name] or with_role(splits, role_of(name))
    matches = [split for split in matches if not split.missing] or matches[:1]
    names = ", ".join(split.name for split in present)
    if len(matches) != 1:
        wanted = f"There is no one split {name!r}" if name else "Choose a split"
        raise UserError(f"{wanted}: the dataset has {names}.")
    if matches[0].missing:
        raise UserError(f"{matches[0].problems[0]} Or choose a split: the dataset has {names}.")
    return matches[0]
