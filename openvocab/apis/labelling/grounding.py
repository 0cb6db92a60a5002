"""The journal's entries for captioned images, and the grounding file that is made of them at the end."""

import heapq
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from openvocab.apis.labelling.journal import Journal
from openvocab.files import atomic_path


class Entry(msgspec.Struct):
    """The outcome for one image.

    index: the image's position in the input.
    counts: of what happened to it at each stage.
    records: its kept captions with their regions, from `Labeller`.
    """

    index: int
    counts: dict[str, int]
    file: str = ""
    width: int = 0
    height: int = 0
    records: list[dict[str, Any]] = msgspec.field(default_factory=list)


def in_order(journal: Journal[Entry]) -> Iterator[Entry]:
    """Give the entries in the input's order, each once."""
    last = -1
    for entry in heapq.merge(*journal.runs(), key=lambda each: each.index):
        if entry.index > last:
            last = entry.index
            yield entry


def write_grounding(journal: Journal[Entry], path: Path, info: dict[str, Any]) -> None:
    """Write all records in MDETR's format, in which each caption of an image is an image record of its own."""

    def records() -> Iterator[tuple[int, tuple[Entry, dict[str, Any]]]]:
        return enumerate(((entry, record) for entry in in_order(journal) for record in entry.records), 1)

    images = (
        {"id": id_, "file_name": entry.file, "width": entry.width, "height": entry.height}
        | {"caption": record["caption"], "score": record["score"]}
        for id_, (entry, record) in records()
    )
    regions = ((image_id, region) for image_id, (_, record) in records() for region in record["regions"])
    annotations = (
        {"id": id_, "image_id": image_id, "category_id": 1, "iscrowd": 0, "area": each["bbox"][2] * each["bbox"][3]}
        | each
        for id_, (image_id, each) in enumerate(regions, 1)
    )
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(msgspec.json.encode({"info": info, "categories": [{"id": 1, "name": "object"}]})[:-1])
        _write_list(file, b"images", images)
        _write_list(file, b"annotations", annotations)
        file.write(b"}\n")


def _write_list(file: BinaryIO, name: bytes, values: Iterable[object]) -> None:
    file.write(b',\n"' + name + b'":[')
    for index, value in enumerate(values):
        file.write(b",\n" if index else b"\n")
        file.write(msgspec.json.encode(value))
    file.write(b"]")
