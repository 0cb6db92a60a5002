"""The results of `predict`, as JSON Lines or CSV."""

import codecs
import csv
import io
import os
import re
from collections.abc import Iterable, Sequence
from typing import BinaryIO, NotRequired, Protocol, TypedDict

import msgspec

from openvocab.media.detections import ImageDetections
from openvocab.media.frames import Frame
from openvocab.media.sources import Source

_COLUMNS = ["source", "frame", "width", "height", "label", "prompt", "score", "x1", "y1", "x2", "y2"]
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@－＝＋＠]")


class DetectionRecord(TypedDict):
    """One detection. `box` is xyxy in the image's pixels, and `mask` is COCO RLE."""

    label: int
    prompt: str
    score: float
    box: list[float]
    track: NotRequired[int]
    mask: NotRequired[object]


class FrameRecord(TypedDict):
    """An image's or a frame's detections, best first."""

    source: str
    frame: int
    width: int
    height: int
    detections: list[DetectionRecord]


def record(source: Source, frame: Frame, found: ImageDetections, names: Sequence[str]) -> FrameRecord:
    """Give a frame's results as plain values.

    names: what the detections' labels index.
    """
    columns = zip(found.labels.tolist(), found.scores.tolist(), found.boxes.tolist(), strict=True)
    detections: list[DetectionRecord] = [
        {"label": label, "prompt": names[label], "score": round(score, 5), "box": [round(side, 2) for side in box]}
        for label, score, box in columns
    ]
    if found.tracks is not None:
        for detection, track in zip(detections, found.tracks.tolist(), strict=True):
            detection["track"] = track
    if found.masks is not None:
        for detection, mask in zip(detections, found.masks.to_coco_rle(), strict=True):
            detection["mask"] = mask
    height, width = frame.image.shape[:2]
    name = os.fsencode(source.name).decode(errors="backslashreplace")  # a file's name may not be UTF-8
    return {"source": name, "frame": frame.number, "width": width, "height": height, "detections": detections}


class RecordWriter(Protocol):
    """Writes records in some format."""

    def write(self, record: FrameRecord) -> None:
        """Write a frame's record at once, so that a reader of the output need not wait."""


class JsonLinesWriter:
    """Writes a line for each frame."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, record: FrameRecord) -> None:
        self._file.write(msgspec.json.encode(record) + b"\n")
        self._file.flush()


class CsvWriter:
    """Writes a header with the first frame, and a row for each detection, without its mask.

    texts: the names of all classes and sources. Excel reads those beyond ASCII only after a byte order mark.
    tracks: whether there is a column for the track.
    """

    def __init__(self, file: BinaryIO, texts: Iterable[str], tracks: bool) -> None:
        self._file = file
        mark = b"" if all(text.isascii() for text in texts) else codecs.BOM_UTF8
        self._unwritten_header = mark + _as_csv([[*_COLUMNS, "track"] if tracks else _COLUMNS])

    def write(self, record: FrameRecord) -> None:
        frame = [as_text_cell(record["source"]), record["frame"], record["width"], record["height"]]
        rows = []
        for each in record["detections"]:
            track = [each["track"]] if "track" in each else []
            rows.append([*frame, each["label"], as_text_cell(each["prompt"]), each["score"], *each["box"], *track])
        self._file.write(self._unwritten_header + _as_csv(rows))
        self._file.flush()
        self._unwritten_header = b""


def _as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def as_text_cell(text: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text
