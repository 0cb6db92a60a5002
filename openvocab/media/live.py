"""Keeping up with a live source."""

import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Generic, TypeVar

Item = TypeVar("Item")

_SECONDS_TO_CLOSE = 1.0


class _Newest(Generic[Item]):
    """Reads items on a thread as fast as they come, and holds only the last that was not taken yet."""

    def __init__(self, items: Generator[Item, None, None]) -> None:
        self._changed = threading.Condition()
        self._item: Item | None = None
        self._error: Exception | None = None
        self._ended = self._closed = False
        # A daemon, so that a stalled source does not hold up the program's end.
        self._thread = threading.Thread(target=self._read, args=(items,), name="live source", daemon=True)
        self._thread.start()

    def _read(self, items: Generator[Item, None, None]) -> None:
        try:
            with closing(items):
                for item in items:
                    if self._closed:
                        return
                    with self._changed:
                        self._item = item
                        self._changed.notify()
        except Exception as error:
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify()

    def take(self) -> Item | None:
        """Wait for an item. After the last, give None or raise the source's error."""
        with self._changed:
            self._changed.wait_for(lambda: self._item is not None or self._ended)
            item, self._item = self._item, None
        if item is None and self._error:
            raise self._error
        return item

    def close(self) -> None:
        self._closed = True
        self._thread.join(_SECONDS_TO_CLOSE)


def keep_newest(first: Item, rest: Generator[Item, None, None]) -> Iterator[Item]:
    """Give `first`, and then always the newest of `rest`. Those that came while the caller was busy are dropped."""
    with closing(_Newest(rest)) as newest:
        yield first
        yield from iter(newest.take, None)
