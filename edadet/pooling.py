"""Eq. 5: a proposal's score for a class is the mean of the top k bins of that class's map, aligned to its box."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import roi_align

_SAMPLES_A_BIN = 2  # on each axis
_VALUES_A_CHUNK = 1 << 22
_ROUNDING = 1e-4


@dataclass(frozen=True)
class TopKPooling:
    """Boxes are xyxy, as fractions of the map from 0 to 1. bins: on each axis. top: k."""

    bins: int = 14
    top: int = 144

    def _top_mean(self, aligned: Tensor) -> Tensor:
        return aligned.flatten(-2).topk(self.top, sorted=False).values.mean(-1)

    def all_scores(self, maps: Tensor, boxes: Tensor) -> Tensor:
        """From one picture's (P, h, w) maps and (N, 4) boxes to (N, P)."""
        cells = boxes.to(maps.dtype) * maps.new_tensor([maps.shape[2], maps.shape[1]] * 2)
        return self._top_mean(roi_align(maps[None], [cells], self.bins, 1, _SAMPLES_A_BIN, aligned=True))

    def best_scores(self, maps: Tensor, boxes: Tensor, floors: Tensor, labels: int) -> Tensor:
        """(B, Q, P): exact for each box's best `labels` classes that are above its floor, and exact or 0 elsewhere.

        RoIAlign is linear, so one matrix product gives every mean over all bins. The mean of the top k is no less
        than that, and at most bins² / k times it. Only the pairs that these bounds leave open are pooled.
        maps: (B, P, h, w), not negative. boxes: (B, Q, 4). floors: (B, Q, 1).
        """
        rows = self._bin_weights(boxes[..., 1], boxes[..., 3], maps.shape[2])
        columns = self._bin_weights(boxes[..., 0], boxes[..., 2], maps.shape[3])
        shares = (rows.mean(2)[..., None] * columns.mean(2)[:, :, None]).flatten(2)
        means = shares @ maps.flatten(2).transpose(1, 2)
        is_open = means * (self.bins**2 / self.top + _ROUNDING) >= kth_best(means, labels).maximum(floors)
        pairs = is_open.nonzero()
        chunks = [pairs] if torch.jit.is_tracing() else pairs.split(max(1, _VALUES_A_CHUNK // maps[0, 0].numel()))
        exact = [
            self._top_mean(rows[image, box] @ maps[image, label] @ columns[image, box].transpose(1, 2))
            for image, box, label in (chunk.unbind(1) for chunk in chunks)
        ]
        return torch.zeros_like(means).index_put(pairs.unbind(1), torch.cat(exact))

    def _bin_weights(self, start: Tensor, stop: Tensor, cells: int) -> Tensor:
        """RoIAlign along one axis, as (B, Q, bins, cells)."""
        count = self.bins * _SAMPLES_A_BIN
        steps = (torch.arange(count, device=start.device).view(self.bins, _SAMPLES_A_BIN, 1) + 0.5) / count
        start, stop = start[..., None, None, None], stop[..., None, None, None]
        indices = torch.arange(cells, device=start.device).float()
        places = ((start + (stop - start) * steps) * cells - 0.5).clamp(min=0).minimum(indices[-1])
        return (1 - (places - indices).abs()).clamp(min=0).mean(3)


def kth_best(scores: Tensor, k: int) -> Tensor:
    """Along the last axis, which is kept. It is 0 where there are fewer than k."""
    return torch.nn.functional.pad(scores, (0, k)).topk(k).values[..., -1:]
