"""Finding and decoding image files. Arrays are upright (height, width, 3) uint8 in BGR order, as OpenCV's are."""

import io
import os
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from openvocab.errors import UserError
from openvocab.files import PathLike, atomic_path

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif"}
MAX_PIXELS = 178_956_970  # where Pillow refuses a file's header

_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF"]
_REDUCED = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(UserError):
    """An image or a video is missing or damaged. Jobs that can go on without it skip it."""


def is_image_name(path: Path) -> bool:
    """Tell whether a file has an image's suffix and is not hidden."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"{path} has more than {MAX_PIXELS:,} pixels. Shrink it or cut it up.") from error
    except FileNotFoundError as error:
        raise UnreadableImage(f"The image {path} does not exist.") from error
    except (OSError, ValueError, SyntaxError, cv2.error) as error:
        raise UnreadableImage(f"{path} is damaged, or is not an image. Replace or remove it.") from error


def _upright_size(header: Image.Image) -> tuple[int, int]:
    # Asking a PNG without EXIF for it would decode the whole file. A TIFF's size is upright already.
    turned = "exif" in header.info and header.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
    return header.size[::-1] if turned else header.size


def image_size(path: PathLike) -> tuple[int, int]:
    """The upright width and height, from the header alone."""
    with _reading(path), Image.open(path, formats=_FORMATS) as header:
        return _upright_size(header)


def read_image(
    path: PathLike, recorded_size: tuple[int, int] | None = None, long_side: int | None = None
) -> np.ndarray:
    """Decode a file, applying its EXIF orientation.

    recorded_size: the width and height that annotations refer to. Any other size is an error.
    long_side: allows a cheaper, smaller decoding that is at least this long.
    """
    with _reading(path):
        content = Path(path).read_bytes()
    return decode_image(content, path, recorded_size, long_side)


def decode_image(
    content: bytes, name: PathLike, recorded_size: tuple[int, int] | None = None, long_side: int | None = None
) -> np.ndarray:
    """Decode a file's bytes, as `read_image` does. `name` is for messages."""
    with _reading(name):
        header = Image.open(io.BytesIO(content), formats=_FORMATS)
        flags = cv2.IMREAD_COLOR
        if long_side and header.format == "JPEG":
            flags = next((flag for times, flag in _REDUCED.items() if max(header.size) >= long_side * times), flags)
        if recorded_size and recorded_size != (size := _upright_size(header)):
            if recorded_size != header.size:
                raise UnreadableImage(
                    f"{name} is {size[0]}x{size[1]}, but its annotations say {recorded_size[0]}x{recorded_size[1]}. "
                    "It may have been resized after labelling: export the dataset again."
                )
            flags |= cv2.IMREAD_IGNORE_ORIENTATION  # it was labelled as stored
        image = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
        if image is None:
            raise ValueError("undecodable")
    return image


def as_bgr(image: PathLike | Image.Image | np.ndarray) -> np.ndarray:
    """Give (H, W, 3) uint8 BGR from a path, a PIL image, or an array of 8 or 16 bits that is grey, BGR or BGRA."""
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, Image.Image):
        with _reading(getattr(image, "filename", None) or "The PIL image"):
            upright = ImageOps.exif_transpose(image)
        if not upright.mode.startswith("I"):
            return cv2.cvtColor(np.asarray(upright.convert("RGB")), cv2.COLOR_RGB2BGR)
        image = np.asarray(upright).astype(np.uint16)  # Pillow's own conversion would clip 16 bits
    array = np.atleast_3d(image)
    if (
        array.dtype not in (np.uint8, np.uint16)
        or np.ndim(image) not in (2, 3)
        or array.shape[2] not in (1, 3, 4)
        or not array.size
    ):
        raise UserError(f"Expected an image as (height, width, 3) uint8 in BGR, and got {array.shape} {array.dtype}.")
    if array.dtype == np.uint16:
        array = (array >> 8).astype(np.uint8)
    return np.ascontiguousarray(array[..., :3] if array.shape[2] > 1 else array.repeat(3, 2))


def write_image(path: Path, image: np.ndarray) -> None:
    """Write a BGR image in the format of the path's suffix, whole or not at all."""
    with atomic_path(path) as partial:
        partial.write_bytes(cv2.imencode(path.suffix, image)[1].tobytes())


def comparable_name(name: str) -> str:
    """Equal for names that Windows or macOS take for the same file."""
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=8)
def _listing(folder: Path, modified: int) -> dict[str, Path]:
    return {comparable_name(path.name): path for path in folder.iterdir()}


def locate(root: Path, recorded: str) -> Path | None:
    """The file or folder that a record names, which may be a path of another computer: the longest tail that exists."""
    path = PurePosixPath(recorded.replace("\\", "/"))
    parts = path.parts[1:] if path.is_absolute() else path.parts
    tails = [root.joinpath(*parts[start:]) for start in range(len(parts))]
    for tail in [*tails, Path(path)] if path.is_absolute() else tails:
        if tail.exists():
            return tail
    for tail in tails:
        if tail.parent.is_dir():
            listing = _listing(tail.parent, tail.parent.stat().st_mtime_ns)
            if found := listing.get(comparable_name(tail.name)):
                return found
    return None
