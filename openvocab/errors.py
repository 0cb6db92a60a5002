"""The error that stands for a user's mistake."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Bad input. The message names the cause and the fix; commands print it and exit with status 2."""


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, for a message."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def suggestion(word: str, choices: Iterable[str], cutoff: float = 0.7) -> str:
    """A sentence, after a space, that names the nearest of `choices`. It is empty if none is near."""
    return "".join(f" Did you mean {each}?" for each in get_close_matches(word, list(choices), 1, cutoff))


def check_keys(section: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a key that a section of a config does not have."""
    for key in given:
        if key not in known:
            advice = suggestion(key, known) or f" It has {some_of(known, 12)}."
            raise UserError(f"{section} has no key `{key}`.{advice}")


def check_format_version(what: object, found: object, supported: int) -> None:
    """Refuse stored data that a later release wrote."""
    if not isinstance(found, int) or found > supported:
        raise UserError(
            f"{what} has format version {found}, and this release reads up to {supported}. Upgrade openvocab."
        )
