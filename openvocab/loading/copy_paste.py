"""YOLOv5's Copy-Paste: some objects are copied to their mirror position in the same image."""

from collections.abc import Mapping

import cv2
import numpy as np

from openvocab.loading.masks import TileMask, place_mask
from openvocab.loading.mosaic import mirror_boxes
from openvocab.loading.regions import Regions, join_regions

_MAX_COVERED_SHARE = 0.3


def copy_paste(
    pixels: np.ndarray, regions: Regions, outlines: Mapping[int, TileMask], share: float, random: np.random.Generator
) -> Regions:
    """Paste mirrored copies of some objects into `pixels`, and give the regions followed by those of the copies.

    pixels: (size, size, 3), changed in place.
    outlines: the masks of the regions that have one, by their index. Only these can be copied.
    share: how many are copied, of the objects whose mirrored box covers less than 30% of every box.
    """
    size = len(pixels)
    mirrored = mirror_boxes(regions.boxes, size)
    has_room = _covered_shares(mirrored, regions.boxes).max(1, initial=0) < _MAX_COVERED_SHARE
    candidates = np.array([at for at in outlines if has_room[at]], int)
    chosen = random.choice(candidates, round(share * len(candidates)), replace=False)
    if not len(chosen):
        return regions

    copied = np.zeros((size, size), np.uint8)
    for at in chosen.tolist():
        copied |= place_mask(*outlines[at], size, stride=1)[0]
    cv2.copyTo(cv2.flip(pixels, 1), cv2.flip(copied, 1), pixels)

    masks = {copy: cv2.flip(regions.masks[at], 1) for copy, at in enumerate(chosen.tolist()) if at in regions.masks}
    copies = Regions(mirrored[chosen], regions.datasets[chosen], regions.labels[chosen], regions.pseudo[chosen], masks)
    return join_regions(regions, copies)


def _covered_shares(covers: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Give (M, N) how much of each of N xyxy `boxes` lies under each of M `covers`."""
    sides = np.minimum(covers[:, None, 2:], boxes[:, 2:]) - np.maximum(covers[:, None, :2], boxes[:, :2])
    return sides.clip(0).prod(2) / (boxes[:, 2:] - boxes[:, :2]).prod(1)
