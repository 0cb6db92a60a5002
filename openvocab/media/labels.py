"""Writing the labels of boxes on an image, so that each can be read."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from openvocab.media.label_layout import LabelLayout, Place
from openvocab.media.lettering import render_text

_USUAL_LEAST_SIZE, _LEAST_SIZE = 12, 8  # of the font, in pixels
_LINES_ACROSS = 40  # how many times the font's size a square image's side is
_MOST_COVERED = 0.4  # the share of an image that labels may hide
_LUMA_OF_BGR = (0.114, 0.587, 0.299)
_NOTE_COLOUR = (40, 40, 40)
_ANY_SCORE = "0.00"  # every score gets its room, so that labels keep their length in a video


class Label(NamedTuple):
    """What is written at a box.

    box: xyxy in the image's pixels.
    score: as it is shown, or empty.
    colour: of the background, in BGR.
    turn: labels choose their places in its order. In a video it should not change from frame to frame, as scores do.
    """

    box: list[int]
    name: str
    score: str
    colour: tuple[int, int, int]
    turn: tuple[int, ...]


def font_size_for(image: np.ndarray) -> int:
    """Give the size in pixels at which labels can be read when the whole image is in view."""
    height, width = image.shape[:2]
    usual = max(_USUAL_LEAST_SIZE, round((height * width) ** 0.5 / _LINES_ACROSS))
    return max(_LEAST_SIZE, min(usual, height // 3, width // 6))


def write_labels(image: np.ndarray, labels: Sequence[Label], size: int | None = None) -> None:
    """Write labels on a BGR image, in place. If there is no room for all, a note in a corner counts the rest.

    labels: the most important first.
    size: the font's, in pixels. By default it follows the image's size, and is smaller in a crowd.
    """
    height, width = image.shape[:2]
    size = size or _size_in_crowd(image, labels)
    inks = [_fitted(label.name, label.score, size, width)[:height] for label in labels]
    covered = np.cumsum([ink.size for ink in inks])
    shown = range(min(len(labels), max(2, int((covered <= _MOST_COVERED * height * width).sum()))))
    order = sorted(shown, key=lambda at: labels[at].turn)

    def lay_out(note_length: int) -> dict[int, Place]:
        layout = LabelLayout(width, height, len(inks[0]))
        if note_length:
            layout.place([width, height, width, height], note_length)
        places = {at: layout.place(labels[at].box, inks[at].shape[1]) for at in order}
        return {at: place for at, place in places.items() if place}

    places = lay_out(0) if labels and len(shown) == len(labels) else {}
    note = None
    if len(places) < len(labels):
        longest = _ink(f"+{'0' * len(str(len(labels)))} without labels", size)
        has_room = longest.shape[1] <= width and 3 * len(longest) <= height
        places = lay_out(longest.shape[1] if has_room else 0)
        note = _ink(f"+{len(labels) - len(places)} without labels", size) if has_room else None
    for at, place in places.items():
        if place.is_displaced:
            _draw_leader(image, labels[at], place, inks[at])
    if note is not None:
        _paste(image, note, width - note.shape[1], height - len(note), _NOTE_COLOUR)
    for at, place in places.items():
        _paste(image, inks[at], place.left, place.top, labels[at].colour)


def _size_in_crowd(image: np.ndarray, labels: Sequence[Label]) -> int:
    """Shrink the font until all labels have room. The steps are large, so that a video's frames mostly share a size."""
    (height, width), size = image.shape[:2], font_size_for(image)
    while size > _USUAL_LEAST_SIZE:
        covered = sum(
            _ink(text, size).size for label in labels for text in (label.name, label.score and _ANY_SCORE) if text
        )
        if covered <= _MOST_COVERED * height * width:
            break
        size = max(_USUAL_LEAST_SIZE, size * 2 // 3)
    return size


@lru_cache(maxsize=1024)
def _ink(text: str, size: int) -> np.ndarray:
    return render_text(text, size)[size // 6 :]  # only stacked accents reach that high


def _fitted(name: str, score: str, size: int, width: int) -> np.ndarray:
    """Render a label that is at most `width` long. The name's end gives way first, and on a tiny image the score."""
    ink, room = _ink(name, size), _ink(_ANY_SCORE, size).shape[1] if score else 0
    if ink.shape[1] + room > width and 3 * room > width:
        room = 0
    kept = min(len(name), len(name) * width // ink.shape[1] + 1)
    while ink.shape[1] + room > width and kept > 1:
        kept -= 1
        ink = _ink(name[:kept] + "…", size)
    if room:
        digits = _ink(score, size)[:, :room]
        ink = cv2.copyMakeBorder(ink, 0, 0, 0, room, cv2.BORDER_CONSTANT)
        ink[:, -room:][:, : digits.shape[1]] = digits
    return ink[:, :width]


def _draw_leader(image: np.ndarray, label: Label, place: Place, ink: np.ndarray) -> None:
    """Join a label to the corner of its box."""
    middle, corner = (place.left + ink.shape[1] // 2, place.top + len(ink) // 2), label.box[:2]
    thickness = max(1, len(ink) // 16)
    cv2.line(image, middle, corner, label.colour, thickness, cv2.LINE_AA)
    cv2.circle(image, corner, 2 * thickness + 1, label.colour, cv2.FILLED, cv2.LINE_AA)


@lru_cache(maxsize=64)
def _shades(background: tuple[int, int, int]) -> np.ndarray:
    """Give (256, 3) the colour for each coverage, from the background to black or white, whichever stands out more."""
    text = 0 if np.dot(background, _LUMA_OF_BGR) > 140 else 255
    return np.linspace(background, (text, text, text), 256).round().astype(np.uint8)


def _paste(image: np.ndarray, ink: np.ndarray, left: int, top: int, background: tuple[int, int, int]) -> None:
    image[top : top + ink.shape[0], left : left + ink.shape[1]] = _shades(background).take(ink, axis=0)
