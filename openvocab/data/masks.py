"""Instance masks as COCO's polygons and RLE."""

from typing import Any

import msgspec
from pycocotools import mask as rle


def parse_mask(text: str | None) -> Any:
    """A table's mask as polygons of at least three points, or as RLE. None if there is nothing usable."""
    mask = msgspec.json.decode(text or "null")
    if isinstance(mask, list):
        return [[float(value) for value in polygon] for polygon in mask if len(polygon) >= 6] or None
    return mask


def encode_mask(mask: Any, width: int, height: int) -> dict[str, Any]:
    """Parsed polygons or either kind of RLE, as compressed RLE."""
    if isinstance(mask, list):
        return rle.merge(rle.frPyObjects(mask, height, width))
    return rle.frPyObjects(mask, *mask["size"]) if isinstance(mask["counts"], list) else mask
