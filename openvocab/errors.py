"""The error that stands for a user's mistake."""

from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the cause and the fix; commands print it and exit with status 2."""


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, for a message."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def check_format_version(what: object, found: object, supported: int) -> None:
    """Refuse stored data that a later release wrote."""
    if not isinstance(found, int) or found > supported:
        raise UserError(
            f"{what} has format version {found}, and this release reads up to {supported}. Upgrade openvocab."
        )
