"""A head's branch at only a few anchors, which is exact and saves nearly all of its work."""

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn
from torch.nn import functional


def branch_at(branch: nn.Module, x: Tensor, chosen: Tensor) -> Tensor:
    """Give a branch's (N, channels) output at the chosen cells, in row order. N may be 0.

    branch: two 3×3 blocks with their norms fused, and a 1×1 convolution.
    x: (B, C, H, W).
    chosen: (B, H, W) bool.
    """
    first, second, last = branch.children()
    assert isinstance(first, ConvModule)
    assert isinstance(last, nn.Conv2d)
    # In a grid with a border, a cell's neighbours are at fixed distances in the flat list of cells.
    steps = torch.arange(-1, 2, device=x.device)
    around = (steps[:, None] * (x.shape[3] + 2) + steps).flatten()
    marks = chosen[:, None].float()
    needed, wanted = (
        functional.pad(each, (1, 1, 1, 1)).flatten() > 0 for each in (functional.max_pool2d(marks, 3, 1, 1), marks)
    )
    cells = functional.pad(x, (1, 1, 1, 1)).permute(0, 2, 3, 1).reshape(-1, first.in_channels)
    hidden = _convolve(first, cells[needed.nonzero() + around])
    rows = needed.long().cumsum(0) * needed.long()  # 0 is the border's row of zeros
    hidden = _convolve(second, functional.pad(hidden, (0, 0, 1, 0))[rows[wanted.nonzero() + around]])
    return functional.linear(hidden, _matrix(last), last.bias)


def _matrix(conv: nn.Conv2d) -> Tensor:
    return conv.weight.permute(0, 2, 3, 1).reshape(conv.out_channels, -1)  # an export makes this a constant


def _convolve(block: ConvModule, patches: Tensor) -> Tensor:
    """Apply a 3×3 block to (N, 9, C) neighbourhoods."""
    return block.activate(functional.linear(patches.flatten(1), _matrix(block.conv), block.conv.bias))
