"""The files in a dataset's folder, listed once for all readers."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from openvocab.media.images import IMAGE_SUFFIXES, comparable_name

_MASK_FOLDERS = {"segmentationclass", "segmentationobject"}
_MASK_FOLDER_PREFIXES = ("panoptic_", "stuff_")


class Listing:
    """The files under a path, at any depth and through links, but for hidden ones. They are listed at first use.

    path: a folder, or one file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = path if path.is_dir() else path.parent

    @cached_property
    def _by_suffix(self) -> dict[str, list[str]]:
        """Paths stay text until they are asked for: COCO's reader wants 6 of 160,000."""
        files = defaultdict(list)
        for file in _walk(str(self.path), ()) if self.path.is_dir() else [str(self.path)]:
            files[file[file.rfind(".") :].lower()].append(file)
        return files

    def files(self, suffixes: Collection[str] | None = None) -> list[Path]:
        """Give all files in order, or those with one of these lower-case suffixes in any case."""
        chosen = [file for suffix in suffixes or self._by_suffix for file in self._by_suffix.get(suffix, ())]
        return [Path(file) for file in sorted(chosen, key=lambda file: file.replace(os.sep, "\0"))]

    def parts(self, file: Path) -> tuple[str, ...]:
        """Give the parts of a listed file's path below the folder."""
        return file.parts[len(self.folder.parts) :]

    def is_mask_image(self, file: Path) -> bool:
        """Tell whether a file is one of the PNG masks that VOC and COCO keep in folders of their own."""
        return file.name.lower().endswith(".png") and any(map(is_mask_folder, self.parts(file)[:-1]))

    @cached_property
    def images(self) -> list[Path]:
        """The image files, without masks."""
        return [file for file in self.files(IMAGE_SUFFIXES) if not self.is_mask_image(file)]

    @cached_property
    def images_by_stem(self) -> dict[str, list[Path]]:
        """The image files, by the `comparable_name` of their stems."""
        images = defaultdict(list)
        for file in self.images:
            images[comparable_name(file.stem)].append(file)
        return dict(images)


def is_mask_folder(name: str) -> bool:
    """Tell whether VOC or COCO keeps masks in a folder of this name. They are named like their images."""
    return name.lower() in _MASK_FOLDERS or name.lower().startswith(_MASK_FOLDER_PREFIXES)


def _walk(folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if any(Path(ancestor).is_relative_to(real) for ancestor in ancestors):  # a link that leads back up
        return
    if ancestors and not os.access(folder, os.R_OK):  # such as a disk's lost+found
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            if entry.is_dir():
                yield from _walk(entry.path, (*ancestors, real))
            else:
                yield entry.path
