"""A batch's masks, computed on the device and brought to the host as bits.

Boxes are covered with square tiles, so that masks of all sizes share their kernels and little is computed outside them.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from openvocab.inference.masks import MaskInputs, compact_masks, crop_bounds, pixels_to_cells
from openvocab.transfer import HostCopy, upload

if TYPE_CHECKING:
    from supervision import CompactMask

_TILE = 64  # pixels a side
_TILES_PER_STEP, _MASKS_PER_STEP = 2048, 256  # these bound the floats that exist at once
_TILES_PER_TRANSFER = 3 << 18  # 384 MiB, which holds 300 masks that each fill a 4K frame


class _TiledMasks:
    """One image's masks. Tiles run over the masks, then a mask's columns of tiles, and then down each column."""

    def __init__(self, inputs: MaskInputs) -> None:
        self.inputs = inputs
        self.starts, stops = crop_bounds(inputs.boxes)
        self.sizes = (stops - self.starts).clip(0)
        self.grids = -(-self.sizes // _TILE)
        self.first_tiles = np.append(0, self.grids.prod(1).cumsum())
        self.tile_count = int(self.first_tiles[-1])

    def compute(self, bits: Tensor) -> None:
        """Fill bits: (tiles, 64, 8) uint8, each tile's columns of pixels."""
        coefficients, prototypes, _, letterbox = self.inputs
        zoom, shift = pixels_to_cells(prototypes.shape, letterbox)
        owners = np.repeat(np.arange(len(self.grids)), self.grids.prod(1))
        places = np.stack(np.divmod(np.arange(self.tile_count) - self.first_tiles[owners], self.grids[owners, 1]), 1)
        corners = (self.starts[owners] + places * _TILE) * zoom + shift
        tiles = upload(torch.from_numpy(np.column_stack([owners % _MASKS_PER_STEP, corners])).float(), bits.device)
        for first in range(0, len(self.grids), _MASKS_PER_STEP):
            weights = coefficients[first : first + _MASKS_PER_STEP]
            chances = torch.tensordot(weights.float(), prototypes.float(), 1).sigmoid_()
            own = slice(*self.first_tiles[[first, first + len(weights)]])
            for some, out in zip(tiles[own].split(_TILES_PER_STEP), bits[own].split(_TILES_PER_STEP), strict=True):
                out.copy_(_pack_bits(_upsample_tiles(chances, some, zoom.tolist()) > 0.5))

    def assemble(self, bits: np.ndarray) -> "CompactMask":
        """Join the tiles that `compute` gave."""

        def crop(index: int) -> np.ndarray:
            (columns, rows), (width, height) = self.grids[index], self.sizes[index]
            tiles = bits[self.first_tiles[index] : self.first_tiles[index + 1]].reshape(columns, rows, _TILE, -1)
            packed = tiles.swapaxes(1, 2).reshape(columns * _TILE, -1)[:width]
            return np.unpackbits(packed, 1, height, bitorder="little").view(bool).T

        return compact_masks(crop, self.inputs.boxes, self.inputs.letterbox.original)


def decode_masks_on_device(images: Sequence[MaskInputs]) -> list["CompactMask"]:
    """Give what `decode_masks` gives for each image, with one wait for every 384 MiB of bits."""
    masks: list[CompactMask] = []
    for group in _transfers([_TiledMasks(each) for each in images]):
        counts, device = [each.tile_count for each in group], group[0].inputs.prototypes.device
        bits = torch.empty(sum(counts), _TILE, _TILE // 8, dtype=torch.uint8, device=device)
        for each, part in zip(group, bits.split(counts), strict=True):
            if each.tile_count:
                each.compute(part)
        parts = HostCopy(bits).read().split(counts)
        masks += [each.assemble(part.numpy()) for each, part in zip(group, parts, strict=True)]
    return masks


def _transfers(images: Sequence[_TiledMasks]) -> Iterator[list[_TiledMasks]]:
    group: list[_TiledMasks] = []
    for image in images:
        if group and sum(each.tile_count for each in (*group, image)) > _TILES_PER_TRANSFER:
            yield group
            group = []
        group.append(image)
    yield group


def _upsample_tiles(chances: Tensor, tiles: Tensor, zoom: Sequence[float]) -> Tensor:
    """Interpolate bilinearly, to (T, 64, 64) indexed by x and then y.

    chances: (N, h, w).
    tiles: (T, 3) the index of each one's mask, and the x and y of its first pixel, in cells.
    zoom: cells a pixel, along x and y.
    """
    steps, masks = torch.arange(_TILE, device=tiles.device), tiles[:, :1, None].long()
    left, right, across = _neighbours(tiles[:, 1, None, None] + steps[:, None] * zoom[0], chances.shape[2])
    top, bottom, down = _neighbours(tiles[:, 2, None, None] + steps * zoom[1], chances.shape[1])
    upper, lower = (chances[masks, row, left].lerp_(chances[masks, row, right], across) for row in (top, bottom))
    return upper.lerp_(lower, down)


def _neighbours(positions: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Give the cell before each position, the cell after it, and the weight of the latter."""
    positions = positions.clamp(0, size - 1)
    return positions.long(), positions.ceil().long(), positions.frac()


def _pack_bits(flags: Tensor) -> Tensor:
    """(..., 8 n) bool to (..., n) uint8, the first flag in the lowest bit."""
    shifts = torch.arange(8, dtype=torch.uint8, device=flags.device)
    return (flags.unflatten(-1, (-1, 8)).byte() << shifts).sum(-1, dtype=torch.uint8)
