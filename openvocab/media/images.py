"""Finding and decoding image files. Arrays are upright (height, width, 3) uint8 in BGR order, as OpenCV's are."""

import io
import os
import struct
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from openvocab.errors import UserError
from openvocab.files import PathLike, atomic_path
from openvocab.media.depth import to_8_bits

_JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"}
IMAGE_SUFFIXES = _JPEG_SUFFIXES | set(".png .bmp .webp .tif .tiff .gif .avif .heic .heif .hif .ppm .pgm".split())
MAX_PIXELS = 178_956_970  # where Pillow refuses a file's header

EncodedImage = bytes | bytearray | memoryview  # the content of an image file

_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF", "JPEG2000", "PPM"]
_JPEG_FORMATS = ("JPEG", "MPO")  # a phone's JPEG may hold a second image, such as a gain map
_PILLOW_FORMATS = ("AVIF", "HEIF")  # OpenCV ignores the orientation of one, and lacks the other
_JPEG_END = b"\xff\xd9"
_JPEG_MAX_SIDE = 65_500
_REDUCED = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error, cv2.error)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImage(UserError):
    """An image or a video is missing or damaged. Jobs that can go on without it skip it."""


class UnwritableImage(UserError):
    """An image or a video could not be saved. Jobs that can go on without it name it."""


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
    except _DECODING_ERRORS as error:
        if isinstance(error, PermissionError | IsADirectoryError):
            raise UnreadableImage(f"{path} can't be opened: {error.strerror}.") from error
        suffix = Path(path).suffix.lower()
        if isinstance(error, UnidentifiedImageError) and suffix and suffix not in IMAGE_SUFFIXES:
            raise UnreadableImage(f"{path} is not in a format that we read. Convert it to PNG or JPEG.") from error
        raise UnreadableImage(f"{path} is damaged, or is not an image. Replace or remove it.") from error


@cache
def register_heif() -> None:
    """Let Pillow open HEIC files. The library is loaded only when this is first called."""
    from pillow_heif import register_heif_opener

    register_heif_opener()


def _open(file: BinaryIO) -> ImageFile.ImageFile:
    """Read a file's header."""
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=_FORMATS)
    file.seek(0)
    if file.read(4) in (b"II*\0", b"MM\0*", b"II+\0"):
        from openvocab.media.tiff import TiffHeader

        file.seek(0)
        header = TiffHeader(file)
        if header.width * header.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return header
    register_heif()
    return Image.open(file, formats=["HEIF"])


def _upright_size(header: Image.Image) -> tuple[int, int]:
    # Asking a PNG without EXIF for it would decode the whole file. The size of a TIFF or a HEIC is upright already.
    turned = "exif" in header.info and header.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
    return header.size[::-1] if turned else header.size


def image_size(path: PathLike) -> tuple[int, int]:
    """Read the upright width and height, from the header alone."""
    with _reading(path), open(path, "rb") as file:  # noqa: PTH123 (a Path takes as long to make as a header to read)
        return _upright_size(_open(file))


def count_pages(path: PathLike) -> int:
    """Count the pages of a TIFF or the frames of an animation, of which `read_image` gives the first."""
    if Path(path).suffix.lower() not in _JPEG_SUFFIXES:
        with suppress(*_DECODING_ERRORS), Path(path).open("rb") as file:
            return getattr(_open(file), "n_frames", 1)  # Pillow's documented way to ask
    return 1


def read_image(
    path: PathLike, recorded_size: tuple[int, int] | None = None, long_side: int | None = None
) -> np.ndarray:
    """Decode a file, upright and in 8 bits.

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
        header, upright = _open(io.BytesIO(content)), True
        if recorded_size and recorded_size != (size := _upright_size(header)):
            if recorded_size != header.size:
                raise UnreadableImage(
                    f"{name} is {size[0]}x{size[1]}, but its annotations say {recorded_size[0]}x{recorded_size[1]}. "
                    "It may have been resized after labelling: export the dataset again."
                )
            upright = False  # it was labelled as stored
        if (image := _decode_with_opencv(content, header, upright, long_side)) is not None:
            return _to_bgr(image)
        if header.format in _JPEG_FORMATS:
            header = _with_end_marker(content)
        if header.format == "TIFF" and not header.tile:
            raise UnreadableImage(f"{name} is a kind of TIFF that we can't read. Save 1 or 3 of its bands as PNG.")
        return _from_pillow(ImageOps.exif_transpose(header) if upright else header)


def _decode_with_opencv(content: bytes, header: Image.Image, upright: bool, long_side: int | None) -> np.ndarray | None:
    """Decode at the file's own depth, or give None. It is faster than Pillow, which also cuts colours to 8 bits."""
    if header.format in _PILLOW_FORMATS:
        return None
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    if header.format == "TIFF" and header.mode == "F":
        flags = cv2.IMREAD_UNCHANGED  # OpenCV does not convert the channels of these
    elif long_side and header.format in _JPEG_FORMATS:
        flags = next((flag for times, flag in _REDUCED.items() if max(header.size) >= long_side * times), flags)
    if not upright:
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    with suppress(cv2.error):
        return cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    return None


def _with_end_marker(content: bytes) -> ImageFile.ImageFile:
    """Open a JPEG that lacks only its end marker. If pixels are missing too, they depend on the bytes that follow."""
    content = content.removesuffix(_JPEG_END[:1])
    ended, padded = (_open(io.BytesIO(content + filler + _JPEG_END)) for filler in (b"", b"\xa5\x3c" * 64))
    if ended.tobytes() != padded.tobytes():
        raise ValueError("truncated")
    return ended


def _from_pillow(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip them
        return _to_bgr(np.array(image))
    return cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR)


def _to_bgr(pixels: np.ndarray) -> np.ndarray:
    """Drop the alpha of grey or BGR pixels, and bring them to 3 channels of 8 bits."""
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] < 3:
        return to_8_bits(pixels[..., :1]).repeat(3, 2)
    return np.ascontiguousarray(to_8_bits(pixels[..., :3]))


def as_bgr(image: PathLike | EncodedImage | Image.Image | np.ndarray) -> np.ndarray:
    """Give an image as (H, W, 3) uint8 BGR.

    image: a path, a file's bytes, a PIL image, or an array of 8 or 16 bits that is grey, BGR or BGRA.
    """
    if isinstance(image, EncodedImage):
        return decode_image(bytes(image), "The data given as an image")
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, Image.Image):
        with _reading(getattr(image, "filename", None) or "The PIL image"):
            return _from_pillow(ImageOps.exif_transpose(image))
    array = np.atleast_3d(image)
    if (
        array.dtype not in (np.uint8, np.uint16)
        or np.ndim(image) not in (2, 3)
        or array.shape[2] not in (1, 3, 4)
        or not array.size
    ):
        raise UserError(f"Expected an image as (height, width, 3) uint8 in BGR, and got {array.shape} {array.dtype}.")
    return _to_bgr(array)


def write_image(path: Path, image: np.ndarray) -> None:
    """Write a BGR image in the format of the path's suffix, whole or not at all. Raises UnwritableImage."""
    height, width = image.shape[:2]
    failure = f"{path} ({width:,}x{height:,}) could not be saved"
    if path.suffix.lower() in _JPEG_SUFFIXES and max(height, width) > _JPEG_MAX_SIDE:
        raise UnwritableImage(f"{failure}: a JPEG has at most {_JPEG_MAX_SIDE:,} pixels a side.")
    success, content = cv2.imencode(path.suffix, image)
    if not success:
        raise UnwritableImage(f"{failure}: it is too large for its format.")
    try:
        with atomic_path(path) as partial:
            partial.write_bytes(content.tobytes())
    except OSError as error:
        raise UnwritableImage(f"{failure}: {error.strerror}.") from error


def comparable_name(name: str) -> str:
    """Give a text that is equal for names that Windows or macOS take for the same file."""
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache(maxsize=8)
def _listing(folder: Path, modified: int) -> dict[str, Path]:
    return {comparable_name(path.name): path for path in folder.iterdir()}


def locate(root: Path, recorded: str) -> Path | None:
    """Find the file or folder that a record names: as written, or else as the longest tail of its path under `root`.

    A tail may differ in case, or in how accents are stored. So Cam1/a.jpg leads to cam1/a.jpg, and not to a.jpg.

    recorded: may be a path of another computer.
    """
    if found := as_written(root, recorded):
        return found
    parts = PurePosixPath(recorded.replace("\\", "/").lstrip("/")).parts
    return next(filter(None, (follow(root, parts[start:]) for start in range(len(parts)))), None)


def as_written(root: Path, recorded: str) -> Path | None:
    """Give a recorded path if it exists, either as an absolute one or relative to `root`."""
    path = PurePosixPath(recorded.replace("\\", "/"))
    return root / path if path.name and _exists(root / path) else None


def _exists(path: Path) -> bool:
    """Unlike `Path.exists`, this does not raise on another user's folder or on a name that is too long."""
    return os.access(path, os.F_OK)


def follow(root: Path, parts: Sequence[str]) -> Path | None:
    """Go down from a folder by these names, in any case. None if one of them is not there."""
    path = root
    for part in parts:
        if _exists(path / part):
            path /= part
        elif path.is_dir() and (alike := _listing(path, path.stat().st_mtime_ns).get(comparable_name(part))):
            path = alike
        else:
            return None
    return path
