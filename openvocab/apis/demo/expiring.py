"""Keeping what visitors send and make for a limited time."""

import secrets
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from openvocab.errors import UserError

Item = TypeVar("Item")


class Expired(UserError):
    """The server no longer has what the page asks for."""


class Expiring(Generic[Item]):
    """Keeps items under keys that can't be guessed, until they have gone unused for a while. Threads may share it.

    seconds: that while.
    most: how many it keeps. Beyond that, the one that was used longest ago goes.
    on_drop: is called with each item that goes.
    """

    def __init__(self, seconds: float, most: int, on_drop: Callable[[Item], None] = lambda item: None) -> None:
        self.seconds, self.most, self._on_drop = seconds, most, on_drop
        self._items: dict[str, tuple[Item, threading.Timer]] = {}
        self._lock = threading.RLock()

    def add(self, item: Item) -> str:
        """Keep an item, and give its key."""
        key = secrets.token_urlsafe(16)
        with self._lock:
            self._keep(key, item)
            if len(self._items) > self.most:
                self._drop(next(iter(self._items)))
        return key

    def get(self, key: str) -> Item:
        """Give an item and start its time anew, or raise `Expired`."""
        with self._lock:
            if key not in self._items:
                raise Expired("The server has not kept this. Please do it again.")
            item, timer = self._items.pop(key)
            timer.cancel()
            self._keep(key, item)
            return item

    def _keep(self, key: str, item: Item) -> None:
        timer = threading.Timer(self.seconds, self._drop, [key])
        timer.daemon = True
        self._items[key] = item, timer
        timer.start()

    def _drop(self, key: str) -> None:
        with self._lock:
            if key in self._items:
                item, timer = self._items.pop(key)
                timer.cancel()
                self._on_drop(item)
