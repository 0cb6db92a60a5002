"""A dataset's detections as columns, and COCO's results files."""

from collections.abc import Sequence
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from openvocab.data.masks import Mask, encode_mask
from openvocab.data.records import IdIndex, decode_chunks
from openvocab.data.table import AnnotationTable
from openvocab.errors import UserError
from openvocab.files import PathLike, atomic_path, read_json
from openvocab.media.detections import ImageDetections

_RECORDS_PER_WRITE = 50_000


class Results(NamedTuple):
    """The N detections on a dataset; N may be 0.

    rows, labels: (N,) positions in a table's images and classes.
    scores: (N,) from 0 to 1.
    boxes: (N, 4) xywh in the image's pixels.
    masks: (N,) objects, each a compressed RLE; None without masks.
    """

    rows: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray
    masks: np.ndarray | None = None

    @classmethod
    def join(cls, parts: Sequence["Results"]) -> "Results":
        """Put several results one after another. There may be none."""
        filled = [part for part in parts if len(part.rows)] or list(parts[:1])
        if not filled:
            return cls(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0), np.zeros((0, 4)))
        return cls._make(None if each[0] is None else np.concatenate(each) for each in zip(*filled, strict=True))

    @classmethod
    def of_image(cls, row: int, found: ImageDetections, labels: np.ndarray) -> "Results":
        """Convert one image's detections.

        row: the image's position in the table.
        labels: for each class of the vocabulary, its position in the table.
        """
        boxes = np.concatenate([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]], 1)
        masks = None if found.masks is None else np.array(found.masks.to_coco_rle(), object)
        return cls(np.full(len(boxes), row, np.int32), labels[found.labels], found.scores, boxes, masks)

    def take(self, index: np.ndarray) -> "Results":
        """Select detections by their positions, or by (N,) booleans."""
        masks = None if self.masks is None else self.masks[index]
        return Results(self.rows[index], self.labels[index], self.scores[index], self.boxes[index], masks)

    def best_of_each(self, groups: np.ndarray, limit: int) -> "Results":
        """Keep the `limit` best of each group. Of equal scores the first stays, and the order is kept.

        groups: (N,) each detection's group, such as `rows` or `labels`.
        """
        crowded = np.flatnonzero((np.bincount(groups) > limit)[groups])
        if not len(crowded):
            return self
        order = crowded[np.lexsort((-self.scores[crowded], groups[crowded]))]
        keep = np.ones(len(groups), bool)
        keep[order[limit:][groups[order[limit:]] == groups[order[:-limit]]]] = False
        return self.take(keep)


class _Record(msgspec.Struct, gc=False, omit_defaults=True):
    image_id: int | str
    category_id: int | str
    score: float
    bbox: tuple[float, float, float, float] | None = None
    segmentation: Mask | None = None


def read_results(path: PathLike, table: AnnotationTable, masks: bool, with_classes: bool = True) -> Results:
    """Read a results file in COCO's format.

    table: the annotations that its ids refer to.
    masks: whether to read masks, which every record must then have.
    with_classes: False gives every detection the label -1.
    """

    def refuse(position: int, reason: str) -> None:
        raise UserError(f"{path}: record {position}: {reason}.")

    images, classes = (IdIndex(each["id"].to_pylist()) for each in (table.images, table.classes))
    needed, parts = "segmentation" if masks else "bbox", []
    advice = "check --iou-type"
    if masks and masks_path(Path(path)).exists():
        advice = f"the masks are in {masks_path(Path(path))}"
    for positions, records in decode_chunks(read_json(path, list[msgspec.Raw]), _Record, refuse):
        rows = images.positions([record.image_id for record in records])
        labels = classes.positions([record.category_id if with_classes else None for record in records])
        scores = np.array([record.score for record in records])
        boxes = np.array([record.bbox or (0, 0, 0, 0) for record in records], np.float64)
        faults = {
            f"its image_id is not in {table.source}": rows < 0,
            f"its category_id is not in {table.source}": (labels < 0) & with_classes,
            f"it has no {needed}; {advice}": np.array([not getattr(each, needed) for each in records]),
            "a number is not finite": ~np.isfinite(scores + boxes.sum(1)),
        }
        for reason, faulty in faults.items():
            if faulty.any():
                refuse(positions[faulty.argmax()], reason)
        encoded = None
        if masks:
            sizes = zip(*(table.images[side].to_numpy()[rows].tolist() for side in ("width", "height")), strict=True)
            try:
                encoded = np.array([encode_mask(each.segmentation or [], *next(sizes)) for each in records], object)
            except (KeyError, TypeError, ValueError) as error:
                raise UserError(f"{path} has a segmentation that is neither polygons nor RLE.") from error
        parts.append(Results(rows, labels, scores, boxes, encoded))
    return Results.join(parts)


def masks_path(path: Path) -> Path:
    """Name the file of masks that goes with a results file: results.segm.json for results.json."""
    return path.with_name(f"{path.stem}.segm{path.suffix}")


def write_results(path: Path, results: Results, table: AnnotationTable) -> Path | None:
    """Write detections with the table's ids, in the form that the COCO and LVIS servers take.

    path: gets the boxes. Masks go to `masks_path(path)`, without boxes: given both, pycocotools takes a mask's area
        from its box. That file is returned, if it is written.
    """
    _write(path, results, table, masks=False)
    if results.masks is None or not path.is_file():  # nothing can lie beside /dev/null
        return None
    _write(masks_path(path), results, table, masks=True)
    return masks_path(path)


def _write(path: Path, results: Results, table: AnnotationTable, masks: bool) -> None:
    image_ids, class_ids = (each["id"].to_numpy() for each in (table.images, table.classes))
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(b"[")
        for start in range(0, len(results.rows), _RECORDS_PER_WRITE):
            part = results.take(np.arange(start, min(start + _RECORDS_PER_WRITE, len(results.rows))))
            columns = [column.tolist() for column in (image_ids[part.rows], class_ids[part.labels], part.scores)]
            if masks and part.masks is not None:
                records = list(map(_Record, *columns, repeat(None), part.masks.tolist()))
            else:
                records = list(map(_Record, *columns, part.boxes.tolist()))
            if start:
                file.write(b",")
            file.write(msgspec.json.encode(records)[1:-1])  # without the list's brackets
        file.write(b"]\n")
