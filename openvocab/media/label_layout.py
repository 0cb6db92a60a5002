"""Placing the labels of boxes on an image, so that none covers another or is cut at an edge."""

from typing import NamedTuple

import cv2
import numpy as np

_CELLS_PER_LINE = 3  # of the grid on which free room is looked for
_STACKED = 3  # the most labels under each other inside one box


class Place(NamedTuple):
    """A label's top left corner in pixels, and whether that is away from its box."""

    left: int
    top: int
    is_displaced: bool


class LabelLayout:
    """Gives out the room of an image, first come, first served.

    width, height: of the image, in pixels.
    line: the height of every label. It is at most the image's.
    """

    def __init__(self, width: int, height: int, line: int) -> None:
        self.width, self.height, self.line = width, height, line
        self._cell = max(1, line // _CELLS_PER_LINE)
        self._taken_cells = np.zeros((height // self._cell, width // self._cell), np.uint8)
        self._taken = np.zeros((0, 3), int)  # each label's left, top and right

    def place(self, box: list[int], length: int) -> Place | None:
        """Take room for a label: on its box's outline, or else as near as there is some. None if there is none.

        box: xyxy in pixels.
        length: the label's width. It is at most the image's.
        """
        place = self._on_outline(box, length) or self._nearest(box, length)
        if place:
            left, top, right, bottom, cell = *place[:2], place.left + length, place.top + self.line, self._cell
            self._taken = np.vstack([self._taken, (left, top, right)])
            self._taken_cells[top // cell : -(-bottom // cell), left // cell : -(-right // cell)] = 1
        return place

    def _on_outline(self, box: list[int], length: int) -> Place | None:
        (x1, y1, x2, y2), line = box, self.line
        above = max(0, y1 - line)
        tops = [above + row * line for row in range(_STACKED + 1) if row == 0 or above + row * line < y2]
        is_low = y2 - y1 < 2 * line  # a label inside would hide the object
        tops = [above, y2, y2 + line] if is_low else [*tops, y2]
        corners = [(x, y) for y in tops for x in (x1, x2 - length)]
        corners.sort(key=lambda corner: corner[0] != x1)  # the labels of one box read as a list
        x, y = np.clip(corners, 0, (self.width - length, self.height - line)).T[..., None]
        left, top, right = self._taken.T
        is_free = ~((x < right) & (left < x + length) & (np.abs(y - top) < line)).any(1)
        first = is_free.argmax()
        return Place(int(x[first, 0]), int(y[first, 0]), False) if is_free[first] else None

    def _nearest(self, box: list[int], length: int) -> Place | None:
        cell = self._cell
        rows, columns = -(-self.line // cell), -(-length // cell)
        sums = cv2.integral(self._taken_cells)
        strips = sums[rows:] - sums[:-rows]
        is_free = strips[:, columns:] == strips[:, :-columns]
        if not is_free.any():
            return None
        tops, lefts = (np.arange(count, dtype=np.float32) * cell for count in is_free.shape)
        distances = (tops[:, None] + self.line / 2 - box[1]) ** 2 + (lefts + length / 2 - box[0]) ** 2
        row, column = divmod(int(np.where(is_free, distances, np.inf).argmin()), len(lefts))
        return Place(column * cell, row * cell, True)
