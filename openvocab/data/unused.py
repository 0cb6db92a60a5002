"""What lies in a dataset and went unused. This looks at files alone, so it holds for every reader, plugins' too."""

import mimetypes
import mmap
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum
from pathlib import Path

from openvocab.data.listing import Listing
from openvocab.data.readers import coco
from openvocab.data.split import Split
from openvocab.errors import some_of
from openvocab.media.images import comparable_name, is_image_name

_BYTES_TO_SNIFF = 1 << 16
_BOX_WORDS = re.compile(r"bbox|bndbox|bounding_?box|x_?min|<annotations?\b|\"(images|annotations|shapes|objects)\"")
_BOX_KEY = re.compile(rb'([bB]ox|x_?min|shapes|objects|segmentation)\w*"\s*:')
_BOX_METRICS = re.compile(r'bbox"\s*:\s*\[(?:[-\s\d.e]+,){11}|bbox[_/]m?a[pr]|loss_bbox')  # COCOeval has 12 numbers
_FOUR_NUMBERS = re.compile(r"(?:(?<![\w.])-?\.?\d[\d.e-]*(?:[ \t,;]+|$)){4}", re.MULTILINE)
_DOCUMENTS = ("readme", "license.", "licence.", "changelog")


class _Unused(Enum):
    """The kinds of unused files, each with what is said about it."""

    LABELS = "Label files that no split uses ({}): {}. Add their images or their split, or give their own path as DATA."
    IMAGES = "Images that are in no split ({}): {}. List them in the annotations, or move them out of the dataset."
    OTHER_TASKS = "Not used, as they hold captions, keypoints, pixel maps or a model's results ({}): {}."


def find_unused(
    data: Path, splits: Sequence[Split], images: Iterable[Path], outputs: Sequence[Path] = ()
) -> tuple[list[str], list[str]]:
    """Describe the label files and images that no split uses. Gives the problems, and notes on harmless files.

    data: as for `find_splits`. An annotation file stands for itself, and not for the files beside it.
    splits: all that were found there.
    images: the image files that their tables name.
    outputs: the files and folders that the caller writes, which may lie in the dataset.
    """
    used = {file for split in splits for file in (split.inputs if split.used is None else split.used)}
    seen = {file.resolve() for file in used.union(images) if file.exists()}
    folders = [data] if data.is_dir() else []
    folders += [folder for split in splits for folder in split.folders]
    outputs = [path.resolve() for path in outputs if not data.resolve().is_relative_to(path.resolve())]
    unused = defaultdict(list)
    for listing in map(Listing, dict.fromkeys(folders)):
        for file in listing.files():
            if (real := file.resolve()) not in seen and not any(map(real.is_relative_to, outputs)):
                seen.add(real)
                unused[_kind(file, listing)].append(file)

    def describe(*kinds: _Unused) -> list[str]:
        return [kind.value.format(f"{len(unused[kind]):,}", some_of(unused[kind])) for kind in kinds if unused[kind]]

    return describe(_Unused.LABELS, _Unused.IMAGES), describe(_Unused.OTHER_TASKS)


def _kind(file: Path, listing: Listing) -> _Unused | None:
    """None for a file that is neither an image nor labels, such as a README or a list of class names."""
    if file.name.endswith(".sheet.jpg"):  # `label` draws these
        return None
    if listing.is_mask_image(file) or coco.is_other_task(file):
        return _Unused.OTHER_TASKS
    if is_image_name(file) or (mimetypes.guess_type(file.name)[0] or "").startswith("image/"):
        return _Unused.IMAGES
    suffix = file.suffix.lower()
    if suffix not in (".txt", ".xml", ".json", ".jsonl", ".ndjson", ".csv", ".tsv"):
        return None
    if file.name.lower().startswith(_DOCUMENTS):
        return None
    start = _start(file)
    if start is None or (start and comparable_name(file.stem) in listing.images_by_stem):
        return _Unused.LABELS
    if suffix == ".json" and start.startswith("[") and '"image_id"' in start and '"score"' in start:
        return _Unused.OTHER_TASKS
    if suffix == ".json" and start and _holds_only_captions(file):
        return _Unused.OTHER_TASKS
    sign_of_labels = _FOUR_NUMBERS if suffix in (".txt", ".csv", ".tsv") else _BOX_WORDS
    return _Unused.LABELS if sign_of_labels.search(_BOX_METRICS.sub("", start)) else None


def _holds_only_captions(file: Path) -> bool:
    """Search the whole file, since COCO's annotations follow megabytes of images."""
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b'"caption"') >= 0 and not _BOX_KEY.search(content)


def _start(file: Path) -> str | None:
    """The ASCII characters at a file's start, in lower case, whatever its encoding. None if it can't be read."""
    try:
        with file.open("rb") as content:
            text = content.read(_BYTES_TO_SNIFF).decode("ascii", "ignore")
    except OSError:
        return None
    return text.replace("\0", "").replace("\r", "\n").strip().lower()
