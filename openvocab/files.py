"""Reading users' text files, writing files whole, and where our own files are."""

import codecs
import csv
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from typing import Any, TextIO

import msgspec
import platformdirs

from openvocab.errors import UserError

PathLike = str | os.PathLike[str]

_LINES_WITH_TITLES = 5  # a table's first separator is within so many lines

_STANDARD_OUTPUT = ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


@contextmanager
def _open_text(path: PathLike) -> Iterator[TextIO]:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def read_text(path: PathLike) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    with _open_text(path) as file:
        return file.read()


def read_lines(path: PathLike) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers, one at a time."""
    with _open_text(path) as file:
        yield from ((number, line.rstrip("\n")) for number, line in enumerate(file, 1) if line.strip())


def _first_separator(lines: Iterable[str]) -> str:
    """Find the first separator outside quotes. `csv.Sniffer` would split a TSV's captions at their commas."""
    found = re.search("[,;\t]", re.sub('"[^"]*"', "", "".join(lines)))
    return found[0] if found else ","


def read_rows(path: PathLike, comment: re.Pattern[str] | None = None) -> Iterator[tuple[int, list[str]]]:
    """A table's rows that are not blank, with their line numbers. The first lines show the separator.

    A row of a TSV file is one line, whatever quotes it has: scraped captions are full of stray ones.

    comment: matches the start of the lines to skip.
    """
    with _open_text(path) as file:

        def lines() -> Iterator[str]:
            file.seek(0)
            return ("\n" if comment and comment.match(line) else line for line in file)

        separator = _first_separator(islice(filter(str.strip, lines()), _LINES_WITH_TITLES))
        options: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True}
        table = csv.reader(lines(), **options)
        rows = ((table.line_num, cells) for cells in table)
        if separator == "\t":
            numbered_lines = enumerate(lines(), 1)
            rows = ((number, next(csv.reader([line.rstrip("\n")], **options))) for number, line in numbered_lines)
        try:
            yield from (row for row in rows if "".join(row[1]).strip() not in ("", "sep="))
        except csv.Error as error:
            raise UserError(f"{path} is not a table ({error}). Look for a quote that is never closed.") from error


def read_json(path: PathLike, schema: object = Any) -> Any:
    """A JSON file as `schema`, a type that msgspec knows. Numbers may be written as strings."""
    try:
        return msgspec.json.decode(Path(path).read_bytes().removeprefix(codecs.BOM_UTF8), type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} does not have the expected content: {error}.") from error
    except RecursionError as error:
        raise UserError(
            f"{path} is nested too deeply: the limit is about {sys.getrecursionlimit():,} levels."
        ) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not whole, valid JSON in UTF-8: {error}. Export or download it again.") from error


def is_stream(path: Path) -> bool:
    """Tell whether a path is a device, a pipe or a name of standard output, which are written to and never replaced."""
    return str(path) in _STANDARD_OUTPUT or (path.exists() and not path.is_file() and not path.is_dir())


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """A name to write to, with the same suffix. The file takes `path`'s place only if the block succeeds."""
    target = Path(path)
    if target.is_dir():
        raise UserError(f"{target} is a folder. Name a file to write.")
    if is_stream(target) and target.is_file():  # standard output goes to a log, which opening it would empty
        with tempfile.NamedTemporaryFile() as scratch:
            yield Path(scratch.name)
            sys.stdout.flush()
            shutil.copyfileobj(scratch, sys.stdout.buffer)
        return
    if is_stream(target):
        yield target
        return
    target = target.resolve()  # a link stays, and what it points to is written
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".partial-{uuid.uuid4().hex[:12]}{Path(path).suffix}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(path: PathLike, value: object) -> None:
    """Write indented JSON, whole or not at all."""
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")


def numbered(name: str) -> Iterator[str]:
    """Give `name`, `name-2`, `name-3` and so on, for finding one that is free."""
    yield name
    yield from (f"{name}-{number}" for number in count(2))


def cache_path(*parts: str) -> Path:
    """A place for what can be computed again. `OPENVOCAB_CACHE` moves it."""
    return Path(os.environ.get("OPENVOCAB_CACHE") or platformdirs.user_cache_dir("openvocab"), *parts)


def digest(*values: object) -> str:
    """A short name for JSON-like values."""
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:24]


def file_stamp(path: Path) -> tuple[str, int, int, int]:
    """What changes when a file does."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def data_path(path: PathLike) -> Path:
    """A config's path, with a leading `data/` moved to `OPENVOCAB_DATA` if that is set."""
    path = Path(path)
    if path.parts[:1] == ("data",):
        return Path(os.environ.get("OPENVOCAB_DATA") or "data", *path.parts[1:])
    return path


def _shipped_folder(installed: str, in_checkout: str) -> Path:
    package = Path(__file__).parent
    return package / installed if (package / installed).is_dir() else package.parent / in_checkout


CONFIGS = _shipped_folder("configs", "configs")
CLASS_LISTS = _shipped_folder("class_lists", "data")


def class_list(name: str) -> list[str]:
    """The entries of a list that ships with the project, such as "lvis_v1"."""
    return [line for line in read_text(CLASS_LISTS / f"{name}.txt").splitlines() if not line.startswith("#")]
