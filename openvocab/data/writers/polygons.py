"""Masks as polygons, the form of them that every labelling tool reads."""

from collections.abc import Sequence

import cv2
import numpy as np

from openvocab.data.writers.dataset import Polygon

_TOLERANCE = 0.75  # pixels: enough to straighten a staircase


def mask_polygons(mask: np.ndarray, box: Sequence[float]) -> list[Polygon]:
    """Trace the outline of each part of a mask. Holes are filled.

    mask: (H, W) uint8.
    box: xywh. It is the outline of an empty mask, since readers refuse a mix of boxes and polygons.
    """
    left, top, width, height = cv2.boundingRect(mask)
    if not width:
        x1, y1, x2, y2 = box[0], box[1], round(box[0] + box[2], 2), round(box[1] + box[3], 2)
        return [[x1, y1, x2, y1, x2, y2, x1, y2]]
    # OpenCV traces the centres of the outermost pixels. At twice the size, those round to the pixels' edges.
    doubled = mask[top : top + height, left : left + width].repeat(2, 0).repeat(2, 1)
    polygons = []
    for contour in cv2.findContours(doubled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        outline = (contour + 1) // 2
        simpler = cv2.approxPolyDP(outline, _TOLERANCE, closed=True)
        polygons.append(((simpler if len(simpler) > 3 else outline) + (left, top)).ravel().tolist())
    return polygons


def join_polygons(polygons: Sequence[Polygon]) -> np.ndarray:
    """Give the (N, 2) points of one outline for all parts, which are linked at their nearest points by lines."""
    joined, *others = (np.reshape(polygon, (-1, 2)) for polygon in polygons)
    for part in others:
        distances = np.linalg.norm(joined[:, None] - part, axis=2)
        own, other = divmod(int(distances.argmin()), len(part))
        joined = np.concatenate([joined[: own + 1], part[other:], part[: other + 1], joined[own:]])
    return joined
