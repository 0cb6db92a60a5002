"""What the two XML formats share."""

import math
from pathlib import Path
from xml.etree import ElementTree

# A ValueError or a LookupError stands for an encoding that the parser lacks.
_PARSE_ERRORS = (ElementTree.ParseError, ValueError, LookupError, OSError)


def root_tag(file: Path) -> str | None:
    """Read the name of a file's outermost element, or give None if it has none."""
    parser: ElementTree.XMLPullParser = ElementTree.XMLPullParser(["start"])
    try:
        with file.open("rb") as content:
            while chunk := content.read(128):
                parser.feed(chunk)
                for *_, element in parser.read_events():
                    assert isinstance(element, ElementTree.Element)
                    return element.tag
    except _PARSE_ERRORS:
        pass
    return None


def parse(file: Path) -> ElementTree.Element | str:
    """Give a file's root element, or a sentence on why it has none."""
    try:
        return ElementTree.parse(file).getroot()
    except _PARSE_ERRORS as error:
        return f"{file} is not valid XML: {error}."


def number(text: str | None) -> float:
    """Parse a finite number, or raise a `ValueError`."""
    value = float(text or "")
    if not math.isfinite(value):
        raise ValueError(text)
    return value


def recorded_size(width: str | None, height: str | None) -> tuple[int, int] | None:
    """Parse an image's width and height. None if either is missing or 0."""
    try:
        size = int(number(width)), int(number(height))
    except ValueError:
        return None
    return size if min(size) > 0 else None


def is_set(flag: str | None) -> bool:
    """Tell whether a flag such as `difficult` is on."""
    return (flag or "").strip().lower() in ("1", "1.0", "true", "yes")
