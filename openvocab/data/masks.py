"""Instance masks as COCO's polygons and RLE."""

from typing import Any

import msgspec
from pycocotools import mask as rle

Mask = list[list[float]] | dict[str, Any]  # polygons as x, y, x, y and so on, or RLE


def parse_mask(text: str | None) -> Mask | None:
    """Parse a table's mask to polygons of at least three points, or to RLE. None if there is nothing usable."""
    mask = msgspec.json.decode(text or "null")
    if isinstance(mask, list):
        return [[float(value) for value in polygon] for polygon in mask if len(polygon) >= 6] or None
    return mask


def encode_mask(mask: Mask, width: int, height: int) -> dict[str, Any]:
    """Convert polygons or either kind of RLE to compressed RLE, for an image of this width and height."""
    if isinstance(mask, list):
        return rle.merge(rle.frPyObjects(mask, height, width))
    return rle.frPyObjects(mask, *mask["size"]) if isinstance(mask["counts"], list) else mask
