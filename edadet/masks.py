"""A class-agnostic mask for each proposal: a sum of the image's prototypes, weighted by the proposal's query."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

_PROTOTYPES = 32


def _block(channels: int, width: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(channels, width, kernel, padding=kernel // 2, bias=False), nn.GroupNorm(8, width))


class MaskHead(nn.Module):
    """Predicts each image's mask prototypes, and each proposal's coefficients for them.

    channels: of the backbone's four stages.
    width: of the queries.
    """

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        hidden = width // 2
        self.laterals = nn.ModuleList(_block(each, hidden, 1) for each in channels)
        self.smooth = nn.Sequential(_block(hidden, hidden, 3), nn.ReLU(), nn.Conv2d(hidden, _PROTOTYPES, 1))
        self.coefficients = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, _PROTOTYPES))

    def forward(self, queries: Tensor, stages: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Give the (B, Q, C) coefficients, and the (B, C, H / 4, W / 4) prototypes."""
        *finer, x = (lateral(stage) for lateral, stage in zip(self.laterals, stages, strict=True))
        for stage in reversed(finer):
            x = stage + functional.interpolate(x, scale_factor=2.0, mode="bilinear")
        return self.coefficients(queries).float(), self.smooth(x).float()
