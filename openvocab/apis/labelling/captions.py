"""Images with their captions, one at a time, from the forms that such data comes in."""

import hashlib
import sqlite3
import tarfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, groupby
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

from openvocab.data.records import plain_id
from openvocab.errors import UserError
from openvocab.files import read_json, read_lines, read_rows
from openvocab.media.images import IMAGE_SUFFIXES, locate

_FILE_COLUMNS = ("file", "file_name", "filename", "filepath", "path", "image")
_CAPTION_COLUMNS = ("caption", "text", "title")


class Captioned(NamedTuple):
    """An image that has not been read yet, and its captions.

    file: relative to the images' folder, or its position among the shards.
    read: gives the image's bytes, or None if it is missing.
    packed: whether it is in a shard, and so not yet in that folder.
    """

    file: str
    captions: list[str]
    read: Callable[[], bytes | None]
    packed: bool = False

    def stored_name(self, content: bytes) -> str:
        """Name the image in the images' folder. An unpacked one gets a hash of its bytes, and so replaces no other."""
        if not self.packed:
            return self.file
        path = PurePosixPath(self.file)
        return str(path.with_stem(f"{path.stem}-{hashlib.sha256(content).hexdigest()[:16]}"))


def input_files(path: Path) -> list[Path]:
    """List the files that CAPTIONS stands for: itself, or a folder's shards."""
    files = sorted(path.glob("*.tar")) if path.is_dir() else [path]
    if not files or not files[0].exists():
        raise UserError(f"{path} is neither a file of captions nor a folder of .tar shards.")
    return files


def read_captioned(path: Path, images: Path) -> Iterator[Captioned]:
    """Each image once, with all its captions. The order is the same every time."""
    files, suffix = input_files(path), path.suffix.lower()
    if files[0].suffix.lower() == ".tar":
        for number, shard in enumerate(files):
            yield from _read_shard(shard, number)
        return
    if not images.is_dir():
        raise UserError(f"The images' folder {images} does not exist.")
    pairs = {".json": _coco_pairs, ".jsonl": _json_line_pairs}.get(suffix, _table_pairs)(path)
    # Grouped on disk, since an image's captions may be anywhere in a file of millions.
    with closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute("CREATE TABLE pairs (file, caption)")
        database.executemany("INSERT INTO pairs VALUES (?, ?)", pairs)
        for file, rows in groupby(database.execute("SELECT * FROM pairs ORDER BY file, rowid"), lambda row: row[0]):
            yield Captioned(file, [caption for _, caption in rows], partial(_read_file, images, file))


def _read_file(images: Path, file: str) -> bytes | None:
    path = locate(images, file)
    return path.read_bytes() if path and path.is_file() else None


class _CocoImage(msgspec.Struct, gc=False):
    id: int | str
    file_name: str


class _CocoCaption(msgspec.Struct, gc=False):
    image_id: int | str
    caption: str | None


class _CocoFile(msgspec.Struct):
    images: list[_CocoImage]
    annotations: list[_CocoCaption]


def _coco_pairs(path: Path) -> Iterator[tuple[str, str]]:
    content = read_json(path, _CocoFile)
    files = {plain_id(image.id): image.file_name for image in content.images}
    for position, record in enumerate(content.annotations):
        if plain_id(record.image_id) not in files:
            raise UserError(f"{path}: annotations[{position}]: the image id {record.image_id} is not in `images`.")
        yield files[plain_id(record.image_id)], record.caption or ""


def _json_line_pairs(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in read_lines(path):
        try:
            record = msgspec.json.decode(line, type=dict)
            file, caption = (
                next(record[key] for key in keys if key in record) for keys in (_FILE_COLUMNS, _CAPTION_COLUMNS)
            )
        except (msgspec.DecodeError, StopIteration, RuntimeError) as error:
            raise UserError(f'{path}, line {number}: expected JSON such as {{"file": ..., "caption": ...}}.') from error
        for each in caption if isinstance(caption, list) else [caption]:
            yield str(file), str(each or "")


def _find_column(header: list[str], names: tuple[str, ...]) -> int | None:
    return next((header.index(name) for name in names if name in header), None)


def _table_pairs(path: Path) -> Iterator[tuple[str, str]]:
    """Without a header, the columns are the file and the caption."""
    rows = read_rows(path)
    if (first := next(rows, None)) is None:
        return
    header = [cell.strip().lower() for cell in first[1]]
    file, caption = _find_column(header, _FILE_COLUMNS), _find_column(header, _CAPTION_COLUMNS)
    width = len(header)
    if file is None or caption is None:
        file, caption, width, rows = 0, 1, 2, chain([first], rows)
    for number, cells in rows:
        if any(cells[width:]):
            raise UserError(f"{path}, line {number}: too many columns. Quote the caption, or name them in a header.")
        if len(cells) <= file or Path(cells[file].strip()).suffix.lower() not in IMAGE_SUFFIXES:
            raise UserError(f"{path}, line {number}: expected an image's file name, a tab or a comma, and a caption.")
        yield cells[file].strip(), "".join(cells[caption : caption + 1])


def _read_shard(path: Path, shard: int) -> Iterator[Captioned]:
    """Files are named by their position, and never by anything in the shard."""
    try:
        with tarfile.open(path, "r:") as archive:
            files = (each for each in archive if each.isreg() and not Path(each.name).name.startswith("."))
            pairs = (pair for _, members in groupby(files, _sample_key) for pair in _images_and_captions(list(members)))
            for number, (image, text) in enumerate(pairs):
                suffix = _suffix(image) if image else ""
                caption = (_read_member(path, text) or b"").decode("utf-8-sig", "replace").strip()
                read = partial(_read_member, path, image)
                yield Captioned(f"{shard:05}/{number:06}{suffix}", [caption], read, packed=True)
    except tarfile.TarError as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Download it again.") from error


def _sample_key(member: tarfile.TarInfo) -> Path:
    """WebDataset's key: the path up to the first dot of the file's name."""
    path = Path(member.name)
    return path.with_name(path.name.partition(".")[0])


def _suffix(member: tarfile.TarInfo) -> str:
    return Path(member.name).suffix.lower()


def _images_and_captions(members: list[tarfile.TarInfo]) -> list[tuple[tarfile.TarInfo | None, tarfile.TarInfo | None]]:
    """Choose a sample's image and caption. `0.jpg` is preferred to `0.seg.png`, and `0.txt` to `0.alt.txt`.

    If several images have a caption under their own name, as `a.1.jpg` and `a.2.jpg` may, each is a pair.
    """
    images: dict[Path, tarfile.TarInfo] = {}
    texts: dict[Path, tarfile.TarInfo] = {}
    for member in sorted(members, key=lambda each: (each.name.count("."), _suffix(each))):
        stem = Path(member.name).with_suffix("")
        if _suffix(member) in IMAGE_SUFFIXES:
            images.setdefault(stem, member)
        elif _suffix(member) == ".txt":
            texts[stem] = member
    if stems := [stem for stem in images if stem in texts]:
        return [(images[stem], texts[stem]) for stem in stems]
    return [(next(iter(images.values()), None), next(iter(texts.values()), None))]


def _read_member(path: Path, member: tarfile.TarInfo | None) -> bytes | None:
    if member is None:
        return None
    with path.open("rb") as file:
        file.seek(member.offset_data)
        return file.read(min(member.size, path.stat().st_size))
