"""Rendering text in any script. OpenCV's own font has few of them."""

import io
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path

import matplotlib
import noto_cjk_sans_jp_regular
import numpy as np
import pymupdf_fonts
from anyascii import anyascii
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont, features

_FIRA_GO = "figo"  # Latin, Cyrillic, Greek, Arabic, Hebrew, Devanagari, Thai and Georgian
_PADDING = 2


def render_text(text: str, size: int) -> np.ndarray:
    """Render one line, as (H, W) uint8 coverage. A word that no font has is spelled in Latin letters.

    size: the font's, in pixels.
    """
    words = [word if _font_for(word) else anyascii(word) for word in text.split()]
    runs = [(_load(name or _FIRA_GO, size), " ".join(run)) for name, run in groupby(words, _font_for)]
    starts = np.cumsum([_PADDING, *(font.getlength(run) + size / 4 for font, run in runs)]).tolist()
    canvas = Image.new("L", (round(starts[-1]), round(1.55 * size)))
    for start, (font, run) in zip(starts, runs, strict=False):
        ImageDraw.Draw(canvas).text((start, round(1.2 * size)), run, 255, font, anchor="ls")
    return np.asarray(canvas)


@lru_cache(maxsize=4096)
def _font_for(word: str) -> str | None:
    """Name the first font that has all of a word's letters."""
    if not features.check_feature("raqm") and any(unicodedata.bidirectional(each) in ("R", "AL") for each in word):
        return None  # without Raqm, Pillow would write it backwards
    letters = {ord(each) for each in word if unicodedata.category(each) != "Cf"}
    return next((name for name in _font_names() if np.isin(list(letters), _code_points(name)).all()), None)


def _font_names() -> Iterator[str]:
    """Yield the fonts that are installed with us, and then the system's."""
    yield _FIRA_GO
    yield str(noto_cjk_sans_jp_regular.FONT_PATH)  # Chinese and Korean too
    yield str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
    yield from _system_fonts()


@cache
def _system_fonts() -> list[str]:
    from matplotlib.font_manager import findSystemFonts  # the first import lists all fonts

    paths = [path for path in findSystemFonts() if "LastResort" not in path]  # that one has only placeholders
    return sorted(paths, key=lambda path: ("Regular" not in path, path))


def _file(name: str) -> str | io.BytesIO:
    return io.BytesIO(pymupdf_fonts.myfont(name)) if name == _FIRA_GO else name


@cache
def _code_points(name: str) -> np.ndarray:
    with suppress(OSError, RuntimeError):  # a damaged font has none
        if (font := FT2Font(_file(name))).scalable:
            return np.fromiter(font.get_charmap(), np.int32)
    return np.zeros(0, np.int32)


@lru_cache(maxsize=16)
def _load(name: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_file(name), size)
