"""What has been labelled so far, a line for each image."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

Entry = TypeVar("Entry", bound=msgspec.Struct)


class Journal(Generic[Entry]):
    """Keeps entries on disk, so that a job can resume.

    Each run of each rank appends to a file of its own, so a kill can cut only a file's last line. A line that is
    cut or damaged is left out, so its image is labelled again.

    folder: where its files are. All ranks must see it.
    entry_type: what a line holds.
    """

    def __init__(self, folder: Path, entry_type: type[Entry]) -> None:
        self.folder, self._decoder = folder, msgspec.json.Decoder(entry_type)
        folder.mkdir(parents=True, exist_ok=True)
        self._own = folder / f"{uuid.uuid4().hex}.jsonl"

    def append(self, entries: Iterable[Entry]) -> None:
        """Add entries to this run's file."""
        with self._own.open("ab") as file:
            file.write(b"".join(msgspec.json.encode(entry) + b"\n" for entry in entries))

    def runs(self) -> list[Iterator[Entry]]:
        """Give the entries of each run of each rank, in the order in which they were added."""
        return [self._read(path) for path in sorted(self.folder.glob("*.jsonl"))]

    def _read(self, path: Path) -> Iterator[Entry]:
        with path.open("rb") as file:
            for line in file:
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    yield self._decoder.decode(line)
