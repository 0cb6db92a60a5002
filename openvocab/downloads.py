"""Fetching pretrained weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from openvocab.errors import UserError


@contextmanager
def fetching(what: str) -> Iterator[None]:
    """Turn a failure to get pretrained weights into one message."""
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"Could not load {what}: {reason}\nCheck the name and the network, or use a local copy."
        ) from error
