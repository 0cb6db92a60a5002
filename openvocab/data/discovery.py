"""From what a user calls a dataset to its splits."""

from collections.abc import Sequence
from pathlib import Path

from openvocab.data.readers import coco, voc, yolo
from openvocab.data.split import Split, role_of
from openvocab.errors import UserError
from openvocab.files import PathLike
from openvocab.plugins import plugins


def find_splits(data: PathLike) -> list[Split]:
    """Find a dataset's splits, with the first reader that knows its format.

    data: an annotation file, a `data.yaml`, or a dataset's folder.
    """
    path = Path(data)
    if not path.exists():
        raise UserError(f"The dataset {path} does not exist. Check the path; OPENVOCAB_DATA moves a config's data/.")
    added = [find for plugin in plugins() for find in plugin.formats]
    for find in (*added, yolo.find_splits, coco.find_splits, voc.find_splits):
        if splits := find(path):
            return splits
    raise UserError(f"No annotations were found in {path}. Give a COCO JSON file, a data.yaml, or a dataset's folder.")


def with_role(splits: Sequence[Split], role: str | None) -> list[Split]:
    """Select the splits whose names mean `role`: "train", "val" or "test"."""
    return [split for split in splits if role and role_of(split.name) == role]


def choose_split(splits: Sequence[Split], name: str | None) -> Split:
    """Choose the split of that name or role. Without a name, the only one, or else validation's, or else test's."""
    if name is None:
        matches = splits if len(splits) == 1 else with_role(splits, "val") or with_role(splits, "test")
    else:
        matches = [split for split in splits if split.name == name] or with_role(splits, role_of(name))
    if len(matches) != 1:
        wanted = f"There is no one split {name!r}" if name else "Choose a split"
        raise UserError(f"{wanted}: the dataset has {', '.join(split.name for split in splits)}.")
    return matches[0]
