"""The layouts of YOLO datasets: with a `data.yaml`, with Darknet's `obj.data`, or with only a list of class names."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from openvocab.data.listing import Listing
from openvocab.data.model_boxes import with_pseudo
from openvocab.data.readers import yolo_labels
from openvocab.data.split import Split, group_by_role, role_of
from openvocab.data.table import AnnotationTable
from openvocab.errors import UserError
from openvocab.files import read_lines, read_text
from openvocab.media.images import as_written, is_image_name, locate
from openvocab.text.vocabulary import clean

MODEL_LABELLED = "# model_labelled: true"  # a line of a data.yaml

_SETTINGS_SUFFIXES = (".yaml", ".yml", ".data")
_NAMES_FILES = ("classes.txt", "labels.txt", "_darknet.labels")
_NOT_SPLITS = {"names", "nc", "path", "download", "kpt_shape", "flip_idx", "backup", "results"}
_NO_PATH = re.compile(r"|~|null|none|true|false|\d*\.\d+|.*\n.*|https?://.*|.*[^/\\]{250}.*", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class _Settings:
    """What holds for all splits.

    files: where it was read, the main file first.
    names, keypoint_numbers: as for `yolo_labels.read`.
    is_model_labelled: whether the main file says so.
    """

    files: list[Path]
    names: dict[int, str]
    keypoint_numbers: int = 0
    is_model_labelled: bool = False

    def split(self, name: str, images: list[Path], folders: Sequence[Path], problems: Sequence[str] = ()) -> Split:
        """Make the split of these images. The other arguments are `Split`'s."""
        pairs = yolo_labels.pair_with_labels(images)
        inputs = [*self.files, *(each for pair in pairs for each in pair if each and each.exists())]
        read = partial(self._read, pairs)
        root = self.files[0].resolve().parent
        return Split(name, read, inputs, [root], folders=folders, problems=problems, missing=not images)

    def _read(self, pairs: Sequence[yolo_labels.Pair]) -> AnnotationTable:
        table = yolo_labels.read(self.files[0], self.names, self.keypoint_numbers, pairs)
        return with_pseudo(table, self.is_model_labelled)


def find_splits(listing: Listing) -> list[Split]:
    """Find the splits that a `data.yaml` or an `obj.data` describes, given the file or its folder.

    A folder without YOLO's label files may have labels in another format, so it is left to `find_other_splits`.
    """
    path = listing.path
    if path.is_file():
        return _first_described([path], path)
    splits = _first_described(path.iterdir(), path)
    return splits if _have_labels(splits) else []


def find_other_splits(listing: Listing) -> list[Split]:
    """Find a dataset whose `data.yaml` is in a subfolder or has no labels, or which has only a file of names."""
    if splits := _first_described(listing.files(_SETTINGS_SUFFIXES), listing.path):
        return splits
    files = [
        file
        for file in listing.files([".txt", ".names", ".labels"])
        if file.name.lower() in _NAMES_FILES or file.suffix.lower() == ".names"
    ]
    if not files:
        return []
    lists = {file: _listed_names(file) for file in files}
    longest = max(files, key=lambda file: len(lists[file]))
    for file, names in lists.items():
        if names != lists[longest][: len(names)]:
            raise UserError(f"{file} and {longest} name different classes. Give each one's folder by itself.")
    splits = _splits_by_folder(_Settings([longest], _class_names(longest, lists[longest])), listing.folder)
    return splits if _have_labels(splits) else []


def _have_labels(splits: list[Split]) -> bool:
    files = (file for split in splits for file in split.inputs[1:])
    return any(file.suffix.lower() == ".txt" and file.name.lower() not in _NAMES_FILES for file in files)


def _first_described(files: Iterable[Path], given: Path) -> list[Split]:
    candidates = [file for file in files if file.suffix.lower() in _SETTINGS_SUFFIXES and not file.name.startswith(".")]
    for file in sorted(filter(Path.is_file, candidates), key=lambda file: (len(file.parts), file.stem != "data", file)):
        content = _read_darknet(file) if file.suffix.lower() == ".data" else _read_yaml(file)
        if "names" in content or file == given:
            return _described_splits(file, content)
    return []


def _read_yaml(file: Path) -> dict[str, Any]:
    try:
        # BaseLoader keeps names such as `no` and `007` as text.
        content = yaml.load(read_text(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file} is not valid YAML: {error}") from error
    return content if isinstance(content, dict) else {}


def _read_darknet(file: Path) -> dict[str, Any]:
    if file.stat().st_size > 1 << 16:  # the suffix is also that of weights
        return {}
    return dict(re.findall(r"^[ \t]*([^#=\n]+?)[ \t]*=[ \t]*(.*?)[ \t]*$", read_text(file), re.MULTILINE))


def _listed_names(file: Path) -> list[str]:
    return [clean(line) for _, line in read_lines(file)]


def _class_names(file: Path, names: object) -> dict[int, str]:
    if isinstance(names, list):
        names = dict(enumerate(names))
    pairs = list(names.items()) if isinstance(names, dict) else []
    if not pairs or not all(str(id_).isdecimal() and isinstance(name, str) and name.strip() for id_, name in pairs):
        raise UserError(f"{file}: `names` must be a list of class names, or a mapping from class ids to names.")
    return dict(sorted((int(id_), clean(name)) for id_, name in pairs))


def _settings(file: Path, content: dict[str, Any]) -> _Settings:
    files, names = [file], content.get("names")
    if isinstance(names, str) and not _NO_PATH.fullmatch(names):
        names_file = locate(file.parent, names)
        if not names_file or not names_file.is_file():
            raise UserError(f"{file}: `names` is {names!r}, which is neither a list of class names nor a file of them.")
        files, names = [file, names_file], _listed_names(names_file)
    shape = content.get("kpt_shape") or ["0"]
    if not isinstance(shape, list) or not all(str(each).isdecimal() for each in shape):
        raise UserError(f"{file}: `kpt_shape` must be two whole numbers, such as [17, 3].")
    is_model_labelled = MODEL_LABELLED in read_text(file).splitlines()
    return _Settings(files, _class_names(file, names), math.prod(map(int, shape)), is_model_labelled)


def _described_splits(file: Path, content: dict[str, Any]) -> list[Split]:
    settings, roots = _settings(file, content), [file.resolve().parent]
    if content.get("path") and (named_root := locate(roots[0], str(content["path"]))):
        roots.append(named_root)
    splits, images = [], {}
    for key, value in content.items():
        if key in _NOT_SPLITS:
            continue
        entries = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
        entries = [entry for entry in entries if not _NO_PATH.fullmatch(entry)]
        found = {entry: _image_files(roots, entry, "roboflow" in content) for entry in entries}
        images[key] = [image for own in found.values() for image in own]
        if images[key] or (found and role_of(key)) or any(re.search(r"images/|\.txt$", entry) for entry in found):
            problems = [
                f"{file}: `{key}` names {entry}, where no images were found. Correct or remove that path."
                for entry, own in found.items()
                if not own
            ]
            folders = [_dataset_folder(own[0], roots) for own in found.values() if own]
            splits.append(settings.split(key, images[key], folders, problems))
    # A key such as `root` may name the folder that holds the splits.
    usual = [set(own) for key, own in images.items() if own and role_of(key)]
    splits = [each for each in splits if role_of(each.name) or not any(own < {*images[each.name]} for own in usual)]
    splits = splits or _splits_by_folder(settings, roots[-1])
    if all(split.missing for split in splits):
        raise UserError(splits[0].problems[0] if splits else f"{file} names no split, and no images are beside it.")
    return sorted(splits, key=lambda split: ("train", "val", "test", None).index(role_of(split.name)))


def _splits_by_folder(settings: _Settings, folder: Path) -> list[Split]:
    listing = Listing(folder.resolve())
    return [settings.split(name, own, [listing.path]) for name, own in group_by_role(listing.images, listing).items()]


def _dataset_folder(image_file: Path, roots: list[Path]) -> Path:
    """The folder that holds an image's split and the others. It need not be the one that the settings are in."""
    folders = image_file.parents
    images = next((each for each in folders if each.name.lower() in yolo_labels.IMAGE_FOLDERS), None)
    root = next((each for each in folders if each in roots), None)
    if images and (root is None or root in images.parents):
        return images.parents[1] if role_of(images.parent.name) and images.parents[1] == root else images.parent
    return root or image_file.parent


def _entry(roots: list[Path], recorded: str, is_roboflows: bool) -> Path | None:
    """Find what an entry names. A path that exists as written comes first, and `path` before the file's folder."""
    # Roboflow writes ../train/images for a folder that is beside the file.
    inner = recorded.replace("\\", "/").removeprefix("../")
    texts = (inner, recorded) if is_roboflows else (recorded, inner)
    found = (find(root, text) for find in (as_written, locate) for text in texts for root in reversed(roots))
    # A bare `images` that is left of a longer path holds every split, and not this one.
    return next((path for path in found if path and (path.parent not in roots or _ends_alike(path, inner))), None)


def _ends_alike(path: Path, recorded: str) -> bool:
    parts = [part for part in recorded.split("/") if part not in ("", ".")]
    return path.name != "images" or len(parts) == 1 or not any(each.is_dir() for each in path.iterdir())


def _image_files(roots: list[Path], recorded: str, is_roboflows: bool) -> list[Path]:
    """The images of an entry in the settings: a folder, or a text file that lists them."""
    entry = roots[-1] if recorded in (".", "./") else _entry(roots, recorded, is_roboflows)
    if entry and (entry.is_dir() or is_image_name(entry)):
        return Listing(entry).images
    if not entry or entry.suffix.lower() not in (".txt", ".list", ".part", ""):
        return []
    lines = [line.strip() for _, line in read_lines(entry) if not line.startswith("#")]
    if not any(is_image_name(Path(line)) for line in lines):
        return []
    tops = list(dict.fromkeys([entry.parent, *reversed(roots)]))
    return [_listed_image(tops, line) or roots[0] / line for line in lines]


def _listed_image(tops: list[Path], line: str) -> Path | None:
    return next(filter(None, (find(top, line) for find in (as_written, locate) for top in tops)), None)
