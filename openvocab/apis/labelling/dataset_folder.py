"""The folder that `label` writes a dataset to, and may write again without losing anything of the user's."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

from openvocab.errors import UserError, some_of
from openvocab.files import atomic_path, read_json, write_json
from openvocab.media.images import comparable_name
from openvocab.outputs import check_outputs, free_path
from openvocab.threads import map_ahead

logger = logging.getLogger(__name__)

_JOURNALS, _REMOVED = ".journal", ".removed"


class ImageFile(NamedTuple):
    """An image that belongs in the folder.

    version: it is written again only when this changes, or always if it is None.
    write: saves it at a path.
    """

    version: str | None
    write: Callable[[Path], None]


class _Written(msgspec.Struct):
    """The files that are ours, by their paths below the folder.

    labels: the hashes that each may have. There are two while it is being replaced.
    images: each one's version.
    """

    labels: dict[str, list[str]] = {}
    images: dict[str, str | None] = {}


def is_dataset_folder(path: Path) -> bool:
    """Tell whether `label` has begun a dataset in a folder."""
    return (path / _JOURNALS).is_dir()


class DatasetFolder:
    """Replaces the files that an earlier run wrote, and no others. Making one refuses a folder that it can't write.

    An image whose original is gone or has changed may be the last copy, so it is moved to a hidden folder.

    path: a new or empty folder, or an earlier result.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.journals = path, path / _JOURNALS
        self._record = self.journals / "written.json"
        check_outputs(folder=path)
        if not is_dataset_folder(path) and any(path.glob("[!.]*")):
            raise UserError(f"{path} is not empty, and is not a result of `label`. Choose another --out.")
        self._unedited_files()

    def _unedited_files(self) -> _Written:
        """Read what was written, and refuse to go on if someone has corrected its labels."""
        written: _Written = read_json(self._record, _Written) if self._record.exists() else _Written()
        if any(Path(name).anchor or ".." in Path(name).parts for name in (*written.labels, *written.images)):
            raise UserError(f"{self._record} is damaged. Choose another --out.")
        paths = {self.path / name: hashes for name, hashes in written.labels.items()}
        if edited := [path for path, own in paths.items() if path.exists() and _hash(path.read_bytes()) not in own]:
            raise UserError(
                f"Labels have been edited since `label` wrote them: {some_of(edited)}. Delete those files to give up "
                f"the edits. Or choose another --out, and copy {self.journals} into it to spare the teacher's work."
            )
        return written

    def replace(self, labels: Mapping[str, bytes], images: Mapping[str, ImageFile]) -> None:
        """Make these the dataset's files. After an interruption, another call completes the work.

        labels, images: by their POSIX paths below the folder.
        """
        old = self._unedited_files()
        new = _Written(
            {name: [_hash(content)] for name, content in labels.items()},
            {name: image.version for name, image in images.items()},
        )
        ours = {comparable_name(name) for name in (*old.labels, *old.images)}
        for name in (*labels, *images):
            if comparable_name(name) not in ours and os.path.lexists(self.path / name):
                raise UserError(f"{self.path / name} exists, and `label` did not write it. Move it, and run again.")
        changed_labels = [name for name in labels if old.labels.get(name) != new.labels[name] or self._lacks(name)]
        changed_images = [
            name
            for name, (version, _) in images.items()
            if not version or old.images.get(name) != version or self._lacks(name)
        ]

        versions = {None, *new.images.values()}
        orphans = [name for name, version in old.images.items() if version not in versions and not self._lacks(name)]
        set_aside = [self._set_aside(name) for name in orphans]
        either = {name: [*old.labels.get(name, ()), *new.labels[name]] for name in changed_labels}
        self._note(_Written(old.labels | either, old.images | dict.fromkeys(changed_images)))
        for name in {*old.labels, *old.images} - {*labels, *images}:
            self._remove(name)
        for _ in map_ahead(lambda name: images[name].write(self.path / name), changed_images, threads=4):
            pass
        for name in changed_labels:
            with atomic_path(self.path / name) as partial:
                partial.write_bytes(labels[name])
        self._note(new)
        if set_aside:
            self._keep_last_copies(set_aside, changed_images)

    def _set_aside(self, name: str) -> str:
        """Move a file to the folder of removed images, and give its path below this folder."""
        target = free_path(self.path / _REMOVED / name)
        target.parent.mkdir(parents=True, exist_ok=True)
        return (self.path / name).rename(target).relative_to(self.path).as_posix()

    def _keep_last_copies(self, set_aside: Iterable[str], written: Iterable[str]) -> None:
        """Delete the images that were written again, as after the originals have moved, and tell of the others."""
        hashes, kept = {_hash((self.path / name).read_bytes()) for name in written}, []
        for name in set_aside:
            if _hash((self.path / name).read_bytes()) in hashes:
                self._remove(name)
            else:
                kept.append(PurePosixPath(name).name)
        if kept:
            logger.warning(
                "No longer in the dataset, since their originals are gone or have changed: %s. Their copies are in %s, "
                "which you may delete. To add to a dataset, keep all of its photos in one folder.",
                some_of(kept),
                self.path / _REMOVED,
            )

    def _lacks(self, name: str) -> bool:
        return not (self.path / name).exists()

    def _note(self, written: _Written) -> None:
        write_json(self._record, msgspec.to_builtins(written))

    def _remove(self, name: str) -> None:
        """Delete a file, and the subfolders that this leaves empty."""
        (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):
            for folder in PurePosixPath(name).parents[:-1]:
                (self.path / folder).rmdir()


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
