"""An image's detections, drawn beside its annotations."""

import cv2
import numpy as np

from openvocab.data.dataset import RegionTextDataset
from openvocab.data.results import Results
from openvocab.media.detections import ImageDetections
from openvocab.media.drawing import draw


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
    if zoom != 1:
        size = [max(1, round(side * zoom)) for side in image.shape[1::-1]]
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR)

    def half(title: str, xywh: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        boxes = xywh.reshape(-1, 2, 2).cumsum(1).reshape(-1, 4) * zoom
        found = ImageDetections(boxes, scores, np.zeros_like(labels) if agnostic else labels)
        return _titled(draw(image, found, ["object"] if agnostic else table.names), f"{title}: {len(boxes)}")

    span = table.region_slice(row)
    is_single = ~table.regions["crowd"][span].to_numpy()
    own = results.take(results.rows == row)
    own = own.take(own.scores > np.broadcast_to(score_thr, len(table.names))[own.labels])
    truth = half("Truth", table.boxes[span][is_single], np.ones(is_single.sum()), table.labels[span][is_single])
    return np.hstack([truth, half("Detections", own.boxes, own.scores, own.labels)])


def _titled(image: np.ndarray, title: str) -> np.ndarray:
    """Put an image in a white frame, with an ASCII title above it."""
    unit = max(4, image.shape[1] // 100)
    framed = cv2.copyMakeBorder(image, 5 * unit, unit, unit, unit, cv2.BORDER_CONSTANT, value=(255, 255, 255))
    origin, scale = (unit, round(3.7 * unit)), unit / 9
    return cv2.putText(framed, title, origin, cv2.FONT_HERSHEY_SIMPLEX, scale, (0, 0, 0), 1 + unit // 8, cv2.LINE_AA)
