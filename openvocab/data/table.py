"""The one form that annotations take: columns of images, classes and region-text pairs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from openvocab.data.class_prompts import prompts_of_name

Columns = Mapping[str, Any]

# detection: every class is labelled on every image.
# federated: each image lists the classes known to be absent, as in LVIS.
# grounding: the classes are phrases, each labelled only on the images whose captions have it.
Kind = Literal["detection", "federated", "grounding"]

_LABELS = pa.list_(pa.int32())
_MAX_LISTED_FAULTS = 100


@dataclass
class Faults:
    """Records whose meaning is in doubt. Only `inspect` goes on when there are any.

    warnings: for each kind of record that stops nothing, how many there are and where the first is.
    """

    messages: list[str] = field(default_factory=list)
    count: int = 0
    lost_boxes: int = 0
    lost_images: int = 0
    warnings: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, message: str, lost_boxes: int = 0, lost_images: int = 0) -> None:
        """Note a faulty record, and how many boxes and images are lost with it."""
        self.count += 1
        self.lost_boxes += lost_boxes
        self.lost_images += lost_images
        if len(self.messages) < _MAX_LISTED_FAULTS:
            self.messages.append(message)

    def warn(self, kind: str, place: object) -> None:
        """Count a record that the user should hear of, but that stops no run.

        kind: what such records are and what became of them, in the plural.
        """
        count, first = self.warnings.get(kind) or (0, str(place))
        self.warnings[kind] = count + 1, first


@dataclass(frozen=True)
class AnnotationTable:
    """A split's annotations. Rows refer to each other by position, never by a file's ids.

    classes: id, name, prompts, frequency (LVIS's "r", "c" or "f", else null), novel (null if the file doesn't say).
    images: id, file, width, height, absent and partial (labels, if federated), first and count (its regions).
    regions, sorted by image: image, label, box (xywh in pixels), area, crowd, pseudo (labelled by a model),
        mask (COCO's polygons or RLE as JSON text, or null), difficult (VOC's; such a region is also a crowd).
    An image's width and height are 0 if the file doesn't give them.
    """

    source: str
    kind: Kind
    classes: pa.Table
    images: pa.Table
    regions: pa.Table
    faults: Faults

    @classmethod
    def build(
        cls, source: object, kind: Kind, classes: Columns, images: Columns, regions: Columns, faults: Faults
    ) -> "AnnotationTable":
        """Make a table from a reader's columns. The class's docstring lists the optional ones.

        source: what messages call the annotations, usually their path.
        classes: needs name.
        images: needs file, width and height.
        regions: needs image, label and box.
        """
        names = classes["name"]
        prompts = classes.get("prompts") or [prompts_of_name(name) for name in names]
        class_columns = {
            "id": pa.array(classes.get("id", range(len(names)))),
            "name": pa.array(names, pa.string()),
            "prompts": pa.array(prompts, pa.list_(pa.string())),
            "frequency": _column(classes, "frequency", pa.string(), len(names)),
            "novel": _column(classes, "novel", pa.bool_(), len(names)),
        }
        image_count = len(images["file"])
        image_columns = {
            "id": pa.array(images.get("id", range(image_count))),
            "file": pa.array(images["file"], pa.string()),
            "width": pa.array(images["width"], pa.int32()),
            "height": pa.array(images["height"], pa.int32()),
            "absent": _column(images, "absent", _LABELS, image_count),
            "partial": _column(images, "partial", _LABELS, image_count),
        }
        tables = pa.table(class_columns), pa.table(image_columns), region_table(regions)
        return cls(str(source), kind, *tables, faults).with_regions(tables[2])

    def with_regions(self, regions: pa.Table) -> "AnnotationTable":
        """Give the same images and classes with other regions, which may be in any order."""
        owners = regions["image"].to_numpy()
        if (owners[1:] < owners[:-1]).any():
            regions = regions.take(np.argsort(owners, kind="stable"))
        counts = np.bincount(owners, minlength=len(self))
        images = with_columns(self.images, first=np.cumsum(counts) - counts, count=counts)
        return replace(self, images=images, regions=regions.combine_chunks())

    def __len__(self) -> int:
        return self.images.num_rows

    @cached_property
    def names(self) -> list[str]:
        """The class names, by label."""
        return self.classes["name"].to_pylist()

    @cached_property
    def boxes(self) -> np.ndarray:
        """The regions' (regions, 4) xywh boxes, as a view of the table."""
        return _single_chunk(self.regions["box"]).flatten().to_numpy().reshape(-1, 4)

    @cached_property
    def labels(self) -> np.ndarray:
        """Each region's class, or -1 if it has none."""
        return self.regions["label"].to_numpy()

    @cached_property
    def _image_numbers(self) -> dict[str, np.ndarray]:
        """Views of the table. NumPy reads one value many times faster than Arrow."""
        return {name: self.images[name].to_numpy() for name in ("width", "height", "first", "count")}

    def describe_warnings(self) -> list[str]:
        """Give a sentence for each kind of warning in `faults`."""
        warnings = self.faults.warnings.items()
        return [f"{self.source}: {kind}: {count:,}. The first is at {first}." for kind, (count, first) in warnings]

    def image_size(self, row: int) -> tuple[int, int]:
        """Give an image's recorded width and height."""
        return self._image_numbers["width"].item(row), self._image_numbers["height"].item(row)

    def region_slice(self, row: int) -> slice:
        """Give the rows of an image's regions."""
        first = self._image_numbers["first"].item(row)
        return slice(first, first + self._image_numbers["count"].item(row))

    def take_images(self, rows: Sequence[int] | np.ndarray) -> "AnnotationTable":
        """Keep only these images, in this order. A row may be given several times."""
        rows = np.asarray(rows, np.int64)
        firsts, counts = self._image_numbers["first"][rows], self._image_numbers["count"][rows]
        owners = np.arange(len(rows), dtype=np.int32).repeat(counts)
        shifts = firsts - (counts.cumsum() - counts)  # from each image's new first region to its old one
        regions = with_columns(self.regions.take(np.arange(len(owners)) + shifts[owners]), image=owners)
        return replace(self, images=self.images.take(rows)).with_regions(regions)

    def take_classes(self, labels: Sequence[int] | np.ndarray) -> "AnnotationTable":
        """Keep only these classes, in this order. Nothing remains of the others, or of regions without a class."""
        positions = _positions(labels, self.classes.num_rows)
        images = self.images
        if self.kind == "federated":
            lists = {
                name: [[int(positions[at]) for at in row if positions[at] >= 0] for row in images[name].to_pylist()]
                for name in ("absent", "partial")
            }
            images = with_columns(images, **{name: pa.array(rows, _LABELS) for name, rows in lists.items()})
        table = replace(self, classes=self.classes.take(np.asarray(labels, np.int64)), images=images)
        regions = with_columns(self.regions, label=np.where(self.labels < 0, self.labels, positions[self.labels]))
        return table.with_regions(regions.filter(pc.field("label") >= 0))

    def save(self, path: Path, stamp: str) -> None:
        """Write one Arrow file of one row, in which each of the three tables is a list.

        stamp: identifies the files that the table was read from.
        """
        parts = {
            name: _single_chunk(getattr(self, name).to_struct_array()) for name in ("classes", "images", "regions")
        }
        row = pa.table({name: pa.LargeListArray.from_arrays([0, len(part)], part) for name, part in parts.items()})
        notes = {"stamp": stamp, "source": self.source, "kind": self.kind, "faults": vars(self.faults)}
        with pa.ipc.new_file(str(path), row.schema.with_metadata({"notes": json.dumps(notes)})) as writer:
            writer.write_table(row)

    @classmethod
    def open(cls, path: Path, stamp: str) -> "AnnotationTable | None":
        """Memory-map a saved table, so that processes share it. None if it is missing, damaged or has another stamp."""
        try:
            row = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
            notes = json.loads(row.schema.metadata[b"notes"])
        except (OSError, ValueError):
            return None
        if notes["stamp"] != stamp:
            return None
        classes, images, regions = (pa.Table.from_struct_array(part.chunk(0).values) for part in row.columns)
        return cls(notes["source"], notes["kind"], classes, images, regions, Faults(**notes["faults"]))


def join_tables(tables: Sequence[AnnotationTable]) -> AnnotationTable:
    """Put the images of tables that have the same classes one after another."""
    images = [table.images for table in tables]
    if len({each["id"].type for each in images}) > 1:
        images = [with_columns(each, id=each["id"].cast(pa.string())) for each in images]
    regions, first_row = [], 0
    for table in tables:
        regions.append(with_columns(table.regions, image=table.regions["image"].to_numpy() + np.int32(first_row)))
        first_row += len(table)
    source = " + ".join(dict.fromkeys(table.source for table in tables))
    joined = replace(tables[0], source=source, images=pa.concat_tables(images).combine_chunks())
    return joined.with_regions(pa.concat_tables(regions))


def region_table(regions: Columns) -> pa.Table:
    """Make the `regions` of an `AnnotationTable` from columns, with defaults for all but image, label and box."""
    boxes = np.ascontiguousarray(regions["box"], np.float64).reshape(-1, 4)
    no = np.zeros(len(boxes), bool)
    return pa.table(
        {
            "image": np.asarray(regions["image"], np.int32),
            "label": np.asarray(regions["label"], np.int32),
            "box": pa.FixedSizeListArray.from_arrays(boxes.ravel(), 4),
            "area": np.asarray(regions["area"], np.float64) if "area" in regions else boxes[:, 2] * boxes[:, 3],
            "crowd": np.asarray(regions.get("crowd", no), bool),
            "difficult": np.asarray(regions.get("difficult", no), bool),
            "pseudo": np.asarray(regions.get("pseudo", no), bool),
            "mask": _column(regions, "mask", pa.large_string(), len(boxes)),
        }
    )


def _column(columns: Columns, name: str, kind: pa.DataType, length: int) -> pa.Array:
    return pa.array(columns[name], kind) if name in columns else pa.nulls(length, kind)


def _single_chunk(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()  # combining always copies


def with_columns(table: pa.Table, **columns: pa.Array | pa.ChunkedArray | np.ndarray) -> pa.Table:
    """Give a table with these columns added or replaced."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def _positions(kept: Sequence[int] | np.ndarray, total: int) -> np.ndarray:
    """Where each of `total` rows goes, or -1."""
    positions = np.full(total, -1, np.int32)
    positions[np.asarray(kept, np.int64)] = np.arange(len(kept))
    return positions
