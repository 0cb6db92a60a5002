"""Average precision and recall. hotcoco matches detections to annotations, and the means are taken here."""

from typing import Any, NamedTuple

import hotcoco
import numpy as np
from pycocotools import mask as rle
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from openvocab.data.classes import base_and_novel
from openvocab.data.masks import encode_mask, parse_mask
from openvocab.data.results import Results
from openvocab.data.table import AnnotationTable
from openvocab.errors import UserError
from openvocab.evaluation.mistakes import is_object
from openvocab.evaluation.protocols import Protocol

UNDEFINED = -1.0  # for a group without annotations, as in pycocotools
_AREAS = {"s": 1, "m": 2, "l": 3}
_BEYOND_ALL_AREAS = 1e11


class Scores(NamedTuple):
    """The outcome of an evaluation.

    metrics: fractions by name, with the main one first.
    classes: for each class that has annotations, its name, AP and AP50, and how many `boxes` were there to find in
        how many `images`.
    """

    metrics: dict[str, float]
    classes: list[dict[str, Any]]

    def table(self) -> str:
        """Lay the classes out as a table, for a terminal or a log."""
        columns = list(self.classes[0]) if self.classes else []
        table = Table(*(Column(name, justify="left" if name == "name" else "right") for name in columns), box=None)
        for row in self.classes:
            table.add_row(Text(repr(row["name"])[1:-1]), *(_cell(row[name]) for name in columns[1:]))
        console = Console(color_system=None, width=120)
        with console.capture() as capture:
            console.print(table)
        return capture.get()


def _cell(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def score(table: AnnotationTable, results: Results, protocol: Protocol, iou_types: tuple[str, ...]) -> Scores:
    """Score detections against a table's annotations.

    iou_types: "bbox", "segm" or both. The metrics of masks are prefixed `mask_`.
    """
    labels = protocol.labels(table)
    results = protocol.limit(results)
    if protocol.federated:  # LVIS's evaluator leaves out annotations and detections without area
        table = table.with_regions(table.regions.filter(table.regions["area"].to_numpy() > 0))
        results = results.take(_is_known(table, results))
    metrics: dict[str, float] = {}
    classes: dict[int, dict[str, Any]] = {}
    for iou_type in iou_types:
        prefix = "mask_" if iou_type == "segm" else ""
        counted = results.take(_has_area(results, iou_type)) if protocol.federated else results
        curves = _match(table, counted, protocol, labels, iou_type)
        if protocol.agnostic:
            recall = curves["recall"][..., -1]
            found = {"AR300": _mean(recall[..., 0])}
            found |= {f"AR{name}": _mean(recall[..., at]) for name, at in _AREAS.items()}
        else:
            precision = curves["precision"][..., -1]
            found = _precisions(precision, _groups(table, protocol, labels))
            for label, own in zip(labels.tolist(), precision[..., 0].transpose(2, 0, 1), strict=True):
                if own.max() > UNDEFINED:
                    row = classes.setdefault(label, {"name": table.names[label]})
                    row |= {f"{prefix}AP": _mean(own), f"{prefix}AP50": _mean(own[0])}
        metrics |= {prefix + name: value for name, value in found.items()}
    images, boxes = _class_counts(table)
    return Scores(metrics, [row | {"images": images[at], "boxes": boxes[at]} for at, row in classes.items()])


def _class_counts(table: AnnotationTable) -> tuple[list[int], list[int]]:
    """Count each class's images and boxes, without the crowds and the difficult objects that AP ignores."""
    counted = is_object(table)
    labels, class_count = table.labels[counted], len(table.names)
    pairs = np.unique(table.regions["image"].to_numpy()[counted].astype(np.int64) * class_count + labels)
    images, boxes = (np.bincount(each, minlength=class_count).tolist() for each in (pairs % class_count, labels))
    return images, boxes


def _mean(values: np.ndarray) -> float:
    defined = values[values > UNDEFINED]
    return float(defined.mean()) if defined.size else UNDEFINED


def _precisions(precision: np.ndarray, groups: dict[str, np.ndarray]) -> dict[str, float]:
    """Average (IoU thresholds, recall levels, classes, areas) precisions into the AP metrics."""
    overall = precision[..., 0]
    metrics = {"AP": _mean(overall), "AP50": _mean(overall[0]), "AP75": _mean(overall[5])}
    metrics |= {f"AP{name}": _mean(precision[..., at]) for name, at in _AREAS.items()}
    for name, members in groups.items():
        at_thresholds = overall[0] if name.startswith("AP50") else overall
        metrics[name] = _mean(at_thresholds[..., members])
    return metrics


def _groups(table: AnnotationTable, protocol: Protocol, labels: np.ndarray) -> dict[str, np.ndarray]:
    """For each metric over some of the classes, which of `labels` those are."""
    groups: dict[str, np.ndarray] = {}
    if protocol.federated:
        frequencies = np.array(table.classes["frequency"].to_pylist(), object)[labels]
        groups |= {f"AP{frequency}": frequencies == frequency for frequency in "rcf"}
    if protocol.open_classes or table.classes["novel"].null_count < len(table.names):
        base, novel = base_and_novel(table)
        groups |= {"AP50_base": np.isin(labels, base), "AP50_novel": np.isin(labels, novel)}
    return groups


def _is_known(table: AnnotationTable, results: Results) -> np.ndarray:
    """Whether each detection's class is known to be on its image or absent from it.

    The evaluator would ignore the other detections too, after five times the work.
    """
    known = np.zeros((len(table), len(table.names)), bool)
    known[table.regions["image"].to_numpy(), table.labels] = True
    absent = table.images["absent"].combine_chunks()
    known[absent.value_parent_indices().to_numpy(), absent.flatten().to_numpy()] = True
    return known[results.rows, results.labels]


def _has_area(results: Results, iou_type: str) -> np.ndarray:
    if iou_type == "segm" and results.masks is not None:
        return np.array([rle.area(mask) > 0 for mask in results.masks], bool)
    return results.boxes[:, 2] * results.boxes[:, 3] > 0


def _match(
    table: AnnotationTable, results: Results, protocol: Protocol, labels: np.ndarray, iou_type: str
) -> dict[str, Any]:
    # The official evaluators break ties between equal scores in the order of the images' ids.
    image_ids = table.images["id"].to_numpy().argsort().argsort() + 1
    truth = _ground_truth(table, image_ids, protocol, iou_type)
    detections: Any = np.column_stack([image_ids[results.rows], results.boxes, results.scores, results.labels + 1])
    if iou_type == "segm":  # without the box, so that a detection's area is its mask's
        masks = [] if results.masks is None else results.masks.tolist()
        detections = [
            {"image_id": int(row[0]), "score": row[5], "category_id": int(row[6]), "segmentation": mask}
            for row, mask in zip(detections.tolist(), masks, strict=True)
        ]
    found = hotcoco.LVISResults(truth, detections, max_dets=-1) if protocol.federated else truth.load_res(detections)
    evaluation = hotcoco.COCOeval(truth, found, iou_type, lvis_style=protocol.federated)  # type: ignore[arg-type]
    evaluation.params.max_dets = [protocol.scored]
    evaluation.params.cat_ids = (labels + 1).tolist()
    evaluation.params.use_cats = not protocol.agnostic
    evaluation.evaluate()
    evaluation.accumulate()
    assert evaluation.eval is not None
    return evaluation.eval


def _ground_truth(table: AnnotationTable, image_ids: np.ndarray, protocol: Protocol, iou_type: str) -> hotcoco.COCO:
    images = table.images.select(["width", "height", "absent", "partial"]).to_pylist()
    for image, image_id in zip(images, image_ids.tolist(), strict=True):
        image["id"] = image_id
        for ours, theirs in (("absent", "neg_category_ids"), ("partial", "not_exhaustive_category_ids")):
            image[theirs] = [label + 1 for label in image.pop(ours) or ()]
    categories = [{"id": label + 1, "name": str(label)} for label in range(len(table.names))]
    owners, area = table.regions["image"].to_numpy(), table.regions["area"].to_numpy()
    masks: Any = None
    if iou_type == "segm":
        parsed = [parse_mask(text) for text in table.regions["mask"].to_pylist()]
        if not any(parsed):
            raise UserError(f"{table.source} has no masks to score against.")
        sizes = ((images[row]["width"], images[row]["height"]) for row in owners)
        # An object that has only a box is scored as that box.
        outlines = ([[x, y, x + w, y, x + w, y + h, x, y + h]] for x, y, w, h in table.boxes.tolist())
        masks = [encode_mask(mask or box, *size) for mask, box, size in zip(parsed, outlines, sizes, strict=True)]
    # An object outside every range of areas is ignored but, unlike a crowd, is matched by plain IoU, as VOC does.
    crowd, difficult = (table.regions[name].to_numpy() for name in ("crowd", "difficult"))
    return hotcoco.COCO.from_arrays(
        images,
        categories,
        image_ids[owners],
        table.labels + 1,
        table.boxes,
        area=np.where(difficult, _BEYOND_ALL_AREAS, area),
        iscrowd=crowd & ~difficult,
        segmentation=masks,
    )
