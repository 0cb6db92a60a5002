"""Text embeddings on disk, so that a frozen encoder sees each prompt once."""

import logging
import sqlite3
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO
from zlib import crc32

import numpy as np
from filelock import FileLock
from numpy.typing import ArrayLike
from tqdm import tqdm

from openvocab.files import atomic_path, cache_path, digest

logger = logging.getLogger(__name__)

_PROMPTS_IN_MEMORY = 16384
_PROMPTS_PER_QUERY = 4096
_PROMPTS_PER_WRITE = 128
_TEXTS_PER_BATCH = 256
_SECONDS_BEFORE_PROGRESS = 1


def in_batches(encode: Callable[[list[str]], np.ndarray], prompts: list[str], templates: int) -> np.ndarray:
    """Encode prompts in batches of similar length, so that little padding is encoded.

    encode: maps some prompts to (prompts, D).
    templates: how many texts each prompt becomes.
    """
    order = np.argsort([len(prompt) for prompt in prompts], kind="stable")
    batches = np.array_split(order, -(-len(order) // max(1, _TEXTS_PER_BATCH // templates)))
    return np.concatenate([encode([prompts[row] for row in rows]) for rows in batches])[order.argsort()]


def join_embeddings(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Lay several encoders' (prompts, D) unit embeddings end to end, as embeddings of unit length."""
    return np.concatenate(parts, 1) / np.float32(len(parts) ** 0.5)


def embed_unless_stored(
    prompts: Sequence[str], stored: Mapping[str, ArrayLike], embed: Callable[[Sequence[str]], np.ndarray]
) -> np.ndarray:
    """Give (prompts, D) float32 embeddings. `embed` is called only for prompts that have none in `stored`."""
    others = [prompt for prompt in prompts if prompt not in stored]
    if len(others) == len(prompts):
        return embed(prompts)
    rows = {**stored, **dict(zip(others, embed(others) if others else (), strict=True))}
    return np.array([rows[prompt] for prompt in prompts], np.float32)


def _is_intact(row: object, crc: int) -> bool:
    return isinstance(row, bytes) and crc32(row) == crc


class EmbeddingCache:
    """Keeps embeddings in a SQLite file. A cache that can't be used costs time, and nothing else.

    identity: the encoder's. Each has its own file.
    """

    def __init__(self, identity: str) -> None:
        self.path: Path = cache_path("embeddings", f"{digest(identity)}.sqlite")  # an export may give any text

    def width(self) -> int | None:
        """Give the width D of the stored embeddings, or None if there are none."""
        for _, row, crc in self._execute("SELECT * FROM embeddings LIMIT 1", [()]):
            if _is_intact(row, crc):
                return len(row) // np.float32().itemsize
        return None

    def embed(self, prompts: Sequence[str], encode: Callable[[list[str]], np.ndarray]) -> np.ndarray:
        """Give (prompts, D) float32 embeddings. `encode` is called only for prompts that are not stored."""
        distinct = list(dict.fromkeys(prompts))
        found: dict[str, bytes] = {}
        for start in range(0, len(distinct), _PROMPTS_PER_QUERY):
            part = distinct[start : start + _PROMPTS_PER_QUERY]
            marks = ",".join("?" * len(part))
            stored = self._execute(f"SELECT * FROM embeddings WHERE prompt IN ({marks})", [part])
            found.update((prompt, row) for prompt, row, crc in stored if _is_intact(row, crc))
        missing = sorted((prompt for prompt in distinct if prompt not in found), key=len)
        options = {"unit": " prompts", "delay": _SECONDS_BEFORE_PROGRESS, "leave": False, "disable": None}
        with tqdm(desc="Embedding new prompts", total=len(missing), **options) as progress:
            for start in range(0, len(missing), _PROMPTS_PER_WRITE):
                part = missing[start : start + _PROMPTS_PER_WRITE]
                found.update(zip(part, map(np.ndarray.tobytes, encode(part)), strict=True))
                rows = [(prompt, found[prompt], crc32(found[prompt])) for prompt in part]
                self._execute("INSERT OR REPLACE INTO embeddings VALUES (?, ?, ?)", rows)
                progress.update(len(part))
        joined = bytearray().join(found[prompt] for prompt in prompts)
        return np.frombuffer(joined, np.float32).reshape(len(prompts), -1)

    def table(self, prompts: Sequence[str], dim: int, encode: Callable[[list[str]], np.ndarray]) -> np.ndarray:
        """Embed as `embed` does, into a read-only table that is paged from disk: grounding data has a million phrases.

        Of the processes that share the cache, one writes the file while the others wait. Then all map the same pages.
        """
        path, shape = self.path.with_name(f"{self.path.stem}-{digest(list(prompts))}.table"), (len(prompts), dim)

        def write(file: BinaryIO) -> None:
            starts = range(0, len(prompts), _PROMPTS_IN_MEMORY)
            for start in tqdm(starts, "Embedding prompts", disable=len(starts) == 1):
                part = prompts[start : start + _PROMPTS_IN_MEMORY]
                file.write(self.embed(part, encode).reshape(len(part), dim).tobytes())
            file.flush()

        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists() or path.stat().st_size != len(prompts) * dim * np.float32().itemsize:
                    with atomic_path(path) as partial, partial.open("wb") as file:
                        write(file)
            return np.memmap(path, np.float32, "r", shape=shape)
        except OSError as error:
            logger.warning("Going on without the shared embedding table %s: %s", path, error)
        with tempfile.TemporaryFile() as private:
            write(private)
            return np.memmap(private, np.float32, "r", shape=shape)

    def _execute(self, statement: str, arguments: Sequence[Sequence[object]]) -> list[tuple[str, bytes, int]]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS embeddings (prompt TEXT PRIMARY KEY, embedding, crc)")
                return [row for values in arguments for row in database.execute(statement, values)]
        except (OSError, sqlite3.OperationalError) as error:
            logger.warning("Going on without the embedding cache %s: %s", self.path, error)
        except sqlite3.DatabaseError:  # corrupt
            with suppress(OSError):
                self.path.unlink()
        return []
