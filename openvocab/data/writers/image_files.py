"""A dataset's own copies of images, under names and in formats that every tool reads alike."""

import io
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from PIL import ExifTags, Image

from openvocab.files import atomic_path, numbered
from openvocab.media.images import comparable_name, read_image, write_image
from openvocab.outputs import portable_name

_PORTABLE_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_PORTABLE_MODES = ("RGB", "RGBA", "L", "P")
_PHOTO_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".avif", ".heic", ".heif", ".hif"}
_PNG_DEPTH_AT = 24  # in the file's bytes. Pillow's mode does not show 16 bits of colour


def converted_suffix(content: bytes, suffix: str) -> str | None:
    """Give the suffix of the format that an image must be converted to, or None if its file can be copied.

    Tools differ in the formats that they open, in whether they follow EXIF's rotation, and in how they reduce 16 bits.

    content, suffix: those of a file that decodes.
    """
    if (expected := _PORTABLE_FORMATS.get(suffix.lower())) and _is_plain(content, expected):
        return None
    return ".jpg" if suffix.lower() in _PHOTO_SUFFIXES else ".png"


def _is_plain(content: bytes, expected_format: str) -> bool:
    try:
        image = Image.open(io.BytesIO(content), formats=[expected_format])
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    except (OSError, SyntaxError, ValueError):  # another format under this suffix, or damaged metadata
        return False
    is_deep = expected_format == "PNG" and content[_PNG_DEPTH_AT] > 8
    return is_upright and not is_deep and image.mode in _PORTABLE_MODES


def copy_image(source: Path, target: Path, convert: bool) -> None:
    """Copy an image. It is never linked, since Ultralytics rewrites the JPEG files that it finds faulty.

    convert: saves its upright 8-bit pixels in the format of the target's suffix.
    """
    if convert:
        write_image(target, read_image(source))
        return
    with atomic_path(target) as partial:
        shutil.copyfile(source, partial)


def distinct_names(files: Sequence[str], flat: bool) -> list[str]:
    """Give relative paths that are valid on every system, and that differ in more than their suffixes or their case.

    files: relative POSIX paths. The first with a stem keeps it, and later ones are numbered.
    flat: makes the subfolders part of the name, so cam1/a.jpg becomes cam1_a.jpg.
    """
    paths = [_portable_path(file.replace("/", "_") if flat else file) for file in files]
    stems = [str(path.with_suffix("")) for path in paths]
    taken, seen, names = set(map(comparable_name, stems)), set(), []
    for path, stem in zip(paths, stems, strict=True):
        if comparable_name(stem) in seen:
            stem = next(each for each in numbered(stem) if comparable_name(each) not in taken)
            taken.add(comparable_name(stem))
        seen.add(comparable_name(stem))
        names.append(stem + path.suffix)
    return names


def _portable_path(file: str) -> PurePosixPath:
    path = PurePosixPath(file)
    return PurePosixPath(*map(portable_name, path.parent.parts), portable_name(path.stem) + path.suffix)
