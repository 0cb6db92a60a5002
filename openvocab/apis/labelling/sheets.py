"""Images that show at a glance what was labelled."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from openvocab.inference.letterbox import Letterbox
from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import draw
from openvocab.media.images import read_image
from openvocab.media.lettering import render_text

_COLUMNS, _ROWS, _TILE = 4, 3, 416
CONTACT_SHEET_IMAGES = _COLUMNS * _ROWS

_CROPS_PER_CLASS, _MOST_CLASSES, _CROP, _LINE = 16, 24, 96, 22
_KEPT, _DROPPED = (140, 230, 140), (215, 215, 215)  # BGR


class Sample(NamedTuple):
    """An image for the contact sheet.

    boxes: (N, 4) xywh in its pixels.
    scores, labels: (N,) of each box. The labels index `names`.
    """

    path: Path
    boxes: Sequence[Sequence[float]]
    scores: Sequence[float]
    labels: Sequence[int]
    names: Sequence[str]


def contact_sheet(samples: Iterable[Sample]) -> np.ndarray:
    """Draw the first samples with their boxes, side by side, as one BGR image."""
    sheet = np.full((_ROWS, _COLUMNS, _TILE, _TILE, 3), 255, np.uint8)
    for tile, sample in zip(sheet.reshape(-1, *sheet.shape[2:]), samples, strict=False):
        image = read_image(sample.path)
        letterbox = Letterbox.fit(image, _TILE, square=True)
        boxes = letterbox.to_canvas(np.reshape(sample.boxes, (-1, 2, 2)).cumsum(1))
        found = ImageDetections(boxes, np.array(sample.scores), np.array(sample.labels, int))
        tile[:] = draw(letterbox.apply(image), found, sample.names)
    return np.vstack([np.hstack(list(row)) for row in sheet])


class Crop(NamedTuple):
    """A detection for the score sheet.

    box: xywh in the pixels of the image at `path`.
    is_kept: whether it became a label.
    """

    score: float
    path: Path
    box: Sequence[float]
    is_kept: bool


class ScoreSheet:
    """Shows what each class's detections look like as their scores fall, so that a user can choose its threshold.

    titles: a line for each class. Only the first classes are shown.
    """

    def __init__(self, titles: Sequence[str]) -> None:
        self.titles = titles[:_MOST_CLASSES]
        self._crops: dict[int, dict[float, Crop]] = defaultdict(dict)  # by class, the best in each hundredth of score

    def add(self, label: int, crop: Crop) -> None:
        """Offer a detection. Memory does not grow with their number."""
        step = round(crop.score, 2)
        self._crops[label][step] = max(crop, self._crops[label].get(step, crop), key=lambda each: each.score)

    def draw(self) -> np.ndarray:
        """Give a BGR image with a row for each class. A crop's score is on green if it became a label."""
        rows = np.full((len(self.titles), 2 * _LINE + _CROP, _CROPS_PER_CLASS * _CROP, 3), 255, np.uint8)
        cells = defaultdict(list)  # by image, so that each is decoded once
        for label, (title, row) in enumerate(zip(self.titles, rows, strict=True)):
            _write(row[:_LINE], title)
            crops = sorted(self._crops[label].values(), reverse=True)
            chosen = np.linspace(0, len(crops) - 1, min(len(crops), _CROPS_PER_CLASS)).round().astype(int)
            for at, cell in zip(chosen, np.hsplit(row[_LINE:], _CROPS_PER_CLASS), strict=False):
                cells[crops[at].path].append((crops[at], cell))
        for path, own in cells.items():
            image = read_image(path)
            for crop, cell in own:
                x, y, width, height = map(int, crop.box)
                pixels = image[y : y + height + 1, x : x + width + 1]
                cell[:_CROP] = Letterbox.fit(pixels, _CROP, square=True).apply(pixels)
                cell[_CROP:, 1:-1] = _KEPT if crop.is_kept else _DROPPED
                _write(cell[_CROP:], f"{crop.score:.2f}")
        return np.vstack(list(rows))


def _write(strip: np.ndarray, text: str) -> None:
    """Write a line in black, as far as it fits."""
    ink = render_text(text, 16)[: strip.shape[0], : strip.shape[1], None]
    area = strip[: ink.shape[0], : ink.shape[1]]
    area[:] = area * (1 - ink / 255)
