"""Reading very long JSON lists without holding an object for every record."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import msgspec
import numpy as np

Record = TypeVar("Record")
Id = TypeVar("Id", bound=int | str | None)

_RECORDS_PER_CHUNK = 50_000


def decode_chunks(
    texts: Sequence[msgspec.Raw], schema: type[Record], on_fault: Callable[[int, str], None]
) -> Iterator[tuple[np.ndarray, list[Record]]]:
    """Yield (positions, records). A record that doesn't fit `schema` goes to `on_fault(position, reason)`."""
    many = msgspec.json.Decoder(list[schema], strict=False)  # type: ignore[valid-type]
    one = msgspec.json.Decoder(schema, strict=False)
    for start in range(0, len(texts), _RECORDS_PER_CHUNK):
        chunk = texts[start : start + _RECORDS_PER_CHUNK]
        try:
            yield np.arange(start, start + len(chunk)), many.decode(b"[" + b",".join(chunk) + b"]")
        except (msgspec.ValidationError, UnicodeDecodeError):
            sound = {}
            for position, text in enumerate(chunk, start):
                try:
                    sound[position] = one.decode(text)
                except (msgspec.ValidationError, UnicodeDecodeError) as error:
                    on_fault(position, str(error))
            yield np.fromiter(sound, np.int64), list(sound.values())


class IdIndex(dict[int | str | None, int]):
    """Maps a file's ids, written as numbers or as text, to their positions. An unknown id gives -1."""

    def __init__(self, ids: Sequence[int | str]) -> None:
        super().__init__((plain_id(each), position) for position, each in enumerate(ids))

    def __missing__(self, key: int | str | None) -> int:
        return self.get(plain_id(key), -1)

    def positions(self, ids: Sequence[int | str | None]) -> np.ndarray:
        """Look up many ids, and give (len(ids),) int32."""
        return np.fromiter(map(self.__getitem__, ids), np.int32, len(ids))


def plain_id(value: Id) -> Id | int:
    """Turn an id that is a number written as text into that number."""
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 19 else value


def id_column(ids: Sequence[int | str]) -> Sequence[int | str]:
    """Give ids one type: numbers if all of them are, and otherwise text."""
    plain = [plain_id(each) for each in ids]
    return plain if all(isinstance(each, int) for each in plain) else [str(each) for each in plain]
