"""The regions of a training sample: which of a dataset's can be trained on, and where they go in a mosaic."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from openvocab.data.dataset import Tile
from openvocab.data.masks import parse_mask
from openvocab.data.table import AnnotationTable
from openvocab.loading.masks import MASK_STRIDE, TileMask, place_mask
from openvocab.loading.mosaic import Placement, move_boxes


class Regions(NamedTuple):
    """The G regions of one sample; G may be 0.

    boxes: (G, 4) float32 xyxy in input pixels.
    datasets: (G,) the index of each one's dataset.
    labels: (G,) its class in that dataset, or -1 if it has none.
    pseudo: (G,) whether a model labelled it.
    masks: the coverage of those that have a mask, by their index; see `place_mask`.
    """

    boxes: np.ndarray
    datasets: np.ndarray
    labels: np.ndarray
    pseudo: np.ndarray
    masks: dict[int, np.ndarray]


def join_regions(first: Regions, second: Regions) -> Regions:
    """Put the regions of `second` after those of `first`."""
    boxes, datasets, labels, pseudo = (np.concatenate(pair) for pair in zip(first[:4], second[:4], strict=True))
    later_masks = {len(first.boxes) + at: mask for at, mask in second.masks.items()}
    return Regions(boxes, datasets, labels, pseudo, first.masks | later_masks)


class Mosaic(NamedTuple):
    """A sample before it has a vocabulary, a colour jitter and a flip.

    pixels: (size, size, 3) uint8 BGR.
    tiles: the T images in view.
    tile_boxes: (T, 4) float32 xyxy of each.
    skipped: a message for each image that could not be read.
    """

    pixels: np.ndarray
    regions: Regions
    tiles: list[Tile]
    tile_boxes: np.ndarray
    skipped: list[str]


class RegionPlacer:
    """Finds the regions that a mosaic shows.

    tables: the annotations of each dataset.
    size: the side of a sample, in pixels.
    masks: whether to draw masks.
    refit_boxes: a box with a mask becomes the box of what is visible of the mask.
    mask_stride: the input pixels along the side of a mask's cell.
    """

    def __init__(
        self,
        tables: Sequence[AnnotationTable],
        size: int,
        masks: bool,
        refit_boxes: bool,
        mask_stride: int = MASK_STRIDE,
    ) -> None:
        self.mask_stride = mask_stride
        self.tables, self.size, self.masks, self.refit_boxes = tables, size, masks, refit_boxes
        self.usable = [usable_regions(table) for table in tables]
        self._pseudo = [table.regions["pseudo"].to_numpy() for table in tables]

    def place(
        self, tiles: Sequence[Tile], placements: Sequence[Placement], needs_outlines: bool = False
    ) -> tuple[Regions, dict[int, TileMask]]:
        """Move the tiles' regions into the sample, and keep those of which enough is in view.

        tiles, placements: the images in view, which may be none, and where each went.
        needs_outlines: whether to read the masks even if none is drawn.
        Gives the regions, and the undrawn masks that were read, by their region's index.
        """
        if not tiles:
            no_indices = np.empty(0, int)
            return Regions(np.empty((0, 4), np.float32), no_indices, no_indices, np.empty(0, bool), {}), {}
        annotated = [self._annotations(tile) for tile in tiles]
        rows, xywh, labels, pseudo, usable = map(np.concatenate, zip(*annotated, strict=True))
        owners = np.arange(len(tiles)).repeat([len(columns[0]) for columns in annotated])
        sizes = [self.tables[dataset].image_size(row) for dataset, row in tiles]
        corners = xywh.reshape(-1, 2, 2).cumsum(1) / np.array(sizes)[owners, None]
        boxes, keep = move_boxes(corners, owners, placements)
        keep &= usable
        boxes, owners = boxes[keep], owners[keep]
        datasets = np.array([dataset for dataset, _ in tiles])[owners]

        outlines, masks = {}, {}
        draws_masks = self.masks or self.refit_boxes
        if draws_masks or needs_outlines:
            for at, (dataset, row, owner) in enumerate(zip(datasets, rows[keep], owners, strict=True)):
                if mask := parse_mask(self.tables[dataset].regions["mask"][row].as_py()):
                    outlines[at] = TileMask(mask, sizes[owner], placements[owner], boxes[at].copy())
        if draws_masks:
            for at, outline in outlines.items():
                masks[at], fitted = place_mask(*outline, self.size, self.mask_stride)
                if self.refit_boxes and fitted is not None:
                    boxes[at] = fitted
        return Regions(boxes.astype(np.float32), datasets, labels[keep], pseudo[keep], masks), outlines

    def _annotations(self, tile: Tile) -> tuple[np.ndarray, ...]:
        """An image's regions: their rows in its table, xywh, labels, whether pseudo, and whether usable."""
        dataset, row = tile
        table = self.tables[dataset]
        span = table.region_slice(row)
        rows = np.arange(span.start, span.stop)
        return rows, table.boxes[span], table.labels[span], self._pseudo[dataset][span], self.usable[dataset][span]


def usable_regions(table: AnnotationTable) -> np.ndarray:
    """Tell whether each region can be trained on: it is no crowd, and some of it is inside its image."""
    usable = ~table.regions["crowd"].to_numpy()
    owners = table.regions["image"].to_numpy()
    for axis, side in enumerate(("width", "height")):
        start, length = table.boxes[:, axis], table.boxes[:, axis + 2]
        usable &= (length > 0) & (start > -length) & (start < table.images[side].to_numpy()[owners])
    return usable
