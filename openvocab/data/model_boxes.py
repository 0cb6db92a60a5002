"""Training boxes that a model made: extra proposals, self-training's labels, and model-labelled datasets."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from pycocotools.mask import iou

from openvocab.data.classes import base_and_novel
from openvocab.data.results import Results, read_results
from openvocab.data.table import AnnotationTable, region_table, with_columns
from openvocab.files import PathLike, data_path

_MAX_IOU = 0.3


def is_model_labelled(table: AnnotationTable) -> bool:
    """Tell whether a model labelled any of the boxes."""
    return bool(table.regions["pseudo"].to_numpy().any())


def with_pseudo(table: AnnotationTable, pseudo: bool) -> AnnotationTable:
    """Mark all boxes as a model's, which add no box or mask loss, or mark none."""
    return replace(table, regions=with_columns(table.regions, pseudo=np.full(table.regions.num_rows, pseudo)))


def add_model_boxes(
    table: AnnotationTable, results: PathLike, score_thr: float, novel: bool = False, max_iou: float = _MAX_IOU
) -> AnnotationTable:
    """Add the detections above `score_thr` that overlap no box of the table, nor each other, by more than `max_iou`.

    results: a results file in COCO's format.
    novel: True puts the detections of novel classes in the place of those classes' annotations, as pseudo-labels.
        False adds all detections, as boxes without a class.
    """
    found = read_results(data_path(results), table, masks=False, with_classes=novel)
    if novel:
        replaced = base_and_novel(table)[1]
        table = table.with_regions(table.regions.filter(~np.isin(table.labels, replaced)))
        found = found.take(np.isin(found.labels, replaced))
    found = select_model_boxes(table, found, score_thr, max_iou)
    pseudo = np.full(len(found.rows), novel)
    added = {"image": found.rows, "label": found.labels, "box": found.boxes, "pseudo": pseudo}
    return table.with_regions(pa.concat_tables([table.regions, region_table(added)]))


def select_model_boxes(table: AnnotationTable, found: Results, score_thr: float, max_iou: float = _MAX_IOU) -> Results:
    """Keep the detections that `add_model_boxes` adds, by image and best first. Selecting again changes nothing."""
    found = found.take(found.scores > score_thr)
    found = found.take(np.lexsort((-found.scores, found.rows)))
    kept = np.zeros(len(found.rows), bool)
    rows, starts, counts = np.unique(found.rows, return_index=True, return_counts=True)
    for row, start, count in zip(rows, starts, counts, strict=True):
        own, annotated = found.boxes[start : start + count], table.boxes[table.region_slice(row)]
        clashes = iou(own, np.concatenate([own, annotated]), [False] * (count + len(annotated))) > max_iou
        for at in np.flatnonzero(~clashes[:, count:].any(1)):
            kept[start + at] = not clashes[at, :count] @ kept[start : start + count]
    return found.take(kept)
