"""A head's branch at only a few anchors, which is exact and saves nearly all of its work."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def branch_at(branch: Any, x: Tensor, chosen: Tensor) -> Tensor:
    """branch: two 3×3 blocks with their norms fused, and a 1×1 convolution.

    x: (B, C, H, W). chosen: (B, H, W) bool. Gives (N, channels) for the chosen cells in row order.
    """
    # In a grid with a border, a cell's neighbours are at fixed distances in the flat list of cells.
    steps = torch.arange(-1, 2, device=x.device)
    around = (steps[:, None] * (x.shape[3] + 2) + steps).flatten()
    marks = chosen[:, None].float()
    needed, wanted = (
        functional.pad(each, (1, 1, 1, 1)).flatten() > 0 for each in (functional.max_pool2d(marks, 3, 1, 1), marks)
    )
    cells = functional.pad(x, (1, 1, 1, 1)).permute(0, 2, 3, 1).reshape(-1, branch[0].in_channels)
    hidden = _convolve(branch[0], cells[needed.nonzero() + around])
    rows = needed.long().cumsum(0) * needed.long()  # 0 is the border's row of zeros
    hidden = _convolve(branch[1], functional.pad(hidden, (0, 0, 1, 0))[rows[wanted.nonzero() + around]])
    return functional.linear(hidden, _matrix(branch[2]), branch[2].bias)


def _matrix(conv: Any) -> Tensor:
    return conv.weight.permute(0, 2, 3, 1).reshape(conv.out_channels, -1)  # an export makes this a constant


def _convolve(block: Any, patches: Tensor) -> Tensor:
    """patches: (N, 9, C)."""
    return block.activate(functional.linear(patches.flatten(1), _matrix(block.conv), block.conv.bias))
