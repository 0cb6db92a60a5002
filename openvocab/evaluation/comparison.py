"""An image's detections, drawn beside its annotations."""

import cv2
import numpy as np

from openvocab.data.dataset import RegionTextDataset
from openvocab.data.results import Results
from openvocab.data.table import AnnotationTable
from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import draw

_CONTEXT = 1.6  # a close-up's side, over that of its boxes
_LEAST_EXTENT = 48
_OUTSIDE = (240, 240, 240)


def draw_beside_truth(
    dataset: RegionTextDataset,
    row: int,
    results: Results,
    score_thr: float | np.ndarray,
    long_side: int | None = None,
    agnostic: bool = False,
) -> np.ndarray:
    """Give a BGR image with the annotated boxes on the left and the detected ones on the right. Crowds are left out.

    row: the image's position in the dataset.
    results: detections on the dataset. Those of other images are ignored.
    score_thr: the drawn detections score above it. One number, or (classes,) one for each of the dataset's classes.
    long_side: what each half is scaled to; by default the image keeps its size.
    agnostic: whether every box is named "object", as for proposals.
    """
    table, image = dataset.table, dataset.read_image(row)
    zoom = long_side / max(image.shape[:2]) if long_side else 1
    image = _scaled(image, zoom)
    span = table.region_slice(row)
    regions = np.arange(span.start, span.stop)[~table.regions["crowd"][span].to_numpy()]
    own = results.take(results.rows == row)
    own = own.take(own.scores > np.broadcast_to(score_thr, len(table.names))[own.labels])
    halves = []
    for title, found in (("Truth", _truth(table, regions)), ("Detections", _detections(own))):
        found = found._replace(boxes=found.boxes * zoom, labels=found.labels * 0 if agnostic else found.labels)
        drawn = draw(image, found, ["object"] if agnostic else table.names)
        halves.append(_titled(drawn, f"{title}: {len(found.boxes)}"))
    return np.hstack(halves)


def draw_close_ups(
    dataset: RegionTextDataset, row: int, regions: np.ndarray, results: Results, side: int
) -> tuple[np.ndarray, np.ndarray]:
    """Give the part of an image around some boxes twice, as BGR squares: with the annotations, and with the detections.

    row: the image's position in the dataset.
    regions, results: the annotations and the detections to draw, of that image. One of the two may be empty.
    side: of each square, in pixels.
    """
    truth, detections = _truth(dataset.table, regions), _detections(results)
    corners = np.concatenate([truth.boxes, detections.boxes]).reshape(-1, 2)
    low, high = corners.min(0), corners.max(0)
    extent = max(_CONTEXT * (high - low).max(), _LEAST_EXTENT)
    origin = (low + high - extent) / 2
    shift = np.column_stack([np.eye(2), -origin])
    square = cv2.warpAffine(dataset.read_image(row), shift, (round(extent),) * 2, borderValue=_OUTSIDE)
    square = _scaled(square, side / len(square))
    left, right = (
        draw(square, found._replace(boxes=(found.boxes - np.tile(origin, 2)) * side / extent), dataset.table.names)
        for found in (truth, detections)
    )
    return left, right


def _scaled(image: np.ndarray, zoom: float) -> np.ndarray:
    size = [max(1, round(side * zoom)) for side in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR)


def _truth(table: AnnotationTable, regions: np.ndarray) -> ImageDetections:
    return ImageDetections(_as_xyxy(table.boxes[regions]), np.ones(len(regions)), table.labels[regions])


def _detections(results: Results) -> ImageDetections:
    return ImageDetections(_as_xyxy(results.boxes), results.scores, results.labels)


def _as_xyxy(xywh: np.ndarray) -> np.ndarray:
    return xywh.reshape(-1, 2, 2).cumsum(1).reshape(-1, 4)


def _titled(image: np.ndarray, title: str) -> np.ndarray:
    """Put an image in a white frame, with an ASCII title above it."""
    unit = max(4, image.shape[1] // 100)
    framed = cv2.copyMakeBorder(image, 5 * unit, unit, unit, unit, cv2.BORDER_CONSTANT, value=(255, 255, 255))
    origin, scale = (unit, round(3.7 * unit)), unit / 9
    return cv2.putText(framed, title, origin, cv2.FONT_HERSHEY_SIMPLEX, scale, (0, 0, 0), 1 + unit // 8, cv2.LINE_AA)
