"""Overlapping decoding and drawing with the network. OpenCV and the backends release the interpreter's lock."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def core_count() -> int:
    """Count the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def map_ahead(work: Callable[[Item], Result], items: Iterable[Item], threads: int = 1) -> Iterator[Result]:
    """`map` on other threads, in order, and only a few items ahead so that memory stays flat."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def iterate_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, each made on another thread before it is asked for. None of them may be None."""
    for item in map_ahead(lambda _: next(items, None), count()):
        if item is None:
            return
        yield item
