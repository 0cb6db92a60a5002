"""Eq. 5: a proposal's score for a class is the mean of the top k bins of that class's map, aligned to its box."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

_SAMPLES_PER_BIN = 2  # on each axis
_VALUES_PER_CHUNK = 1 << 22
_BINS_PER_CHUNK = 1 << 24
_ROUNDING = 1e-4
_NEGLIGIBLE_LOG = -30.0  # beside 1. The product of two such values is still not denormal, which would be slow.


@dataclass(frozen=True)
class TopKPooling:
    """Pools class maps within boxes, which are xyxy as fractions of the map from 0 to 1.

    bins: of RoIAlign, on each axis.
    top: k, the number of best bins that are averaged.
    """

    bins: int = 14
    top: int = 144

    def _top_mean(self, aligned: Tensor) -> Tensor:
        return aligned.topk(self.top, sorted=False).values.mean(-1)

    def all_scores(self, maps: Tensor, boxes: Tensor) -> Tensor:
        """Pool (B, Q, P) every score, in fixed shapes and a chunk of boxes at a time.

        maps: (B, P, h, w), not negative. boxes: (B, Q, 4).
        """
        if torch.jit.is_tracing():  # `embedding_bag` would become a Loop over all bins
            return self._all_scores_by_products(maps, boxes)
        images = torch.arange(len(maps), device=maps.device)[:, None].expand(boxes.shape[:2])
        cells, weights = self._taps(maps, boxes.flatten(0, 1), images.flatten())
        table, step = _by_cell(maps), max(1, _BINS_PER_CHUNK // (self.bins**2 * maps.shape[1]))
        chunks = zip(cells.split(step), weights.split(step), strict=True)
        return torch.cat([self._pool(table, *chunk) for chunk in chunks]).view(*boxes.shape[:2], -1)

    def _all_scores_by_products(self, maps: Tensor, boxes: Tensor) -> Tensor:
        """Do `all_scores` with RoIAlign as a matrix product along each axis, for a chunk of classes at a time."""
        (batch, prompts, height, width), count = map(int, maps.shape), int(boxes.shape[1])
        rows = self._bin_weights(boxes[..., 1], boxes[..., 3], height).flatten(1, 2)
        columns = self._bin_weights(boxes[..., 0], boxes[..., 2], width).transpose(2, 3)

        def pool(some: Tensor) -> Tensor:
            strips = (rows @ some.transpose(1, 2).flatten(2)).view(batch, count, -1, width)
            aligned = (strips @ columns).view(batch, count, self.bins, -1, self.bins)
            return self._top_mean(aligned.transpose(2, 3).flatten(3))

        step = max(1, _BINS_PER_CHUNK // (batch * count * self.bins * width))
        return torch.cat([pool(maps[:, start : start + step]) for start in range(0, prompts, step)], 2)

    def log_total(self, log_maps: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
        """Give (N,) the logarithm of each box's scores summed over the classes, however far below float32's range.

        log_maps: (B, P, h, w).
        boxes: (N, 4).
        images: (N,) each box's index in B.
        """
        scores, log_scales = self._scaled_scores(log_maps, boxes, images)
        return scores.sum(1).log() + log_scales

    def log_scores(self, log_maps: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
        """Give (N, P) the logarithms of the scores that `log_total` sums. Negligible ones are rounded up."""
        scores, log_scales = self._scaled_scores(log_maps, boxes, images)
        return scores.log() + log_scales[:, None]

    def _scaled_scores(self, log_maps: Tensor, boxes: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Give (N, P) scores within float32's range, and (N,) the logarithm of what each box's were divided by.

        Each cell is divided by its best class's value, which moves into the weights of the taps. Each box's weights
        are then divided by the largest. That tap's bin is among the top k, so whatever underflows is negligible.
        """
        cells, weights = self._taps(log_maps, boxes, images)
        log_table = _by_cell(log_maps)
        cell_peaks = log_table.detach().amax(1)
        log_weights = weights.log() + cell_peaks[cells]
        box_peaks = log_weights.amax((1, 2))
        table = (log_table - cell_peaks[:, None]).clamp(min=_NEGLIGIBLE_LOG).exp()
        weights = (log_weights - box_peaks[:, None, None]).clamp(min=_NEGLIGIBLE_LOG).exp()
        return self._pool(table, cells, weights), box_peaks

    def _pool(self, table: Tensor, cells: Tensor, weights: Tensor) -> Tensor:
        """(N, P) scores. table: from `_by_cell`. cells, weights: from `_taps`."""
        aligned = functional.embedding_bag(
            cells.flatten(0, 1), table, per_sample_weights=weights.flatten(0, 1), mode="sum"
        )
        aligned, rest = aligned.view(len(cells), self.bins**2, -1).transpose(1, 2), self.bins**2 - self.top
        if rest >= self.top:
            return self._top_mean(aligned)
        # The fewer bins are picked, the fewer indices the backward pass keeps.
        return (aligned.sum(2) - aligned.topk(rest, largest=False, sorted=False).values.sum(2)) / self.top

    def _taps(self, maps: Tensor, boxes: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """RoIAlign as weighted sums: (N, bins², 16) rows of `_by_cell(maps)`, and their weights."""
        height, width = maps.shape[2:]
        rows, row_weights = self._axis_taps(boxes[:, 1], boxes[:, 3], height)
        columns, column_weights = self._axis_taps(boxes[:, 0], boxes[:, 2], width)
        rows = rows + images[:, None, None] * height
        cells = rows[:, :, None, :, None] * width + columns[:, None, :, None]
        weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None]
        return cells.flatten(3).flatten(1, 2), weights.flatten(3).flatten(1, 2)

    def _axis_taps(self, start: Tensor, stop: Tensor, cells: int) -> tuple[Tensor, Tensor]:
        """(N, bins, 4) the cells on either side of a bin's samples along one axis, and their weights."""
        places = self._sample_places(start, stop, cells).nan_to_num(0)  # an overflow must not become an index
        before, beyond = places.long(), places.frac()
        indices = torch.cat([before, (before + 1).clamp(max=cells - 1)], 2)
        return indices, torch.cat([1 - beyond, beyond], 2) / _SAMPLES_PER_BIN

    def best_scores(self, maps: Tensor, boxes: Tensor, floors: Tensor, labels: int) -> Tensor:
        """Pool (B, Q, P) scores, exact for each box's best `labels` classes above its floor, and exact or 0 elsewhere.

        RoIAlign is linear, so one matrix product gives every mean over all bins. The mean of the top k is no less
        than that, and at most bins² / k times it. Only the pairs that these bounds leave open are pooled.
        maps: (B, P, h, w), not negative. boxes: (B, Q, 4). floors: (B, Q, 1).
        """
        rows = self._bin_weights(boxes[..., 1], boxes[..., 3], maps.shape[2])
        columns = self._bin_weights(boxes[..., 0], boxes[..., 2], maps.shape[3])
        cell_weights = (rows.mean(2)[..., None] * columns.mean(2)[:, :, None]).flatten(2)
        means = cell_weights @ maps.flatten(2).transpose(1, 2)
        is_open = means * (self.bins**2 / self.top + _ROUNDING) >= kth_best(means, labels).maximum(floors)
        pairs = is_open.nonzero()
        chunks = [pairs] if torch.jit.is_tracing() else pairs.split(max(1, _VALUES_PER_CHUNK // maps[0, 0].numel()))
        exact = [
            self._top_mean((rows[image, box] @ maps[image, label] @ columns[image, box].transpose(1, 2)).flatten(1))
            for image, box, label in (chunk.unbind(1) for chunk in chunks)
        ]
        return torch.zeros_like(means).index_put(pairs.unbind(1), torch.cat(exact))

    def own_map_scores(self, maps: Tensor, boxes: Tensor) -> Tensor:
        """Pool (N,) scores, each of one of the (N, 4) boxes in its own one of the (N, h, w) maps."""
        rows = self._bin_weights(boxes[:, 1], boxes[:, 3], maps.shape[1])
        columns = self._bin_weights(boxes[:, 0], boxes[:, 2], maps.shape[2])
        return self._top_mean((rows @ maps @ columns.transpose(1, 2)).flatten(1))

    def _bin_weights(self, start: Tensor, stop: Tensor, cells: int) -> Tensor:
        """RoIAlign along one axis, as (..., bins, cells)."""
        indices = torch.arange(cells, device=start.device).float()
        return (1 - (self._sample_places(start, stop, cells)[..., None] - indices).abs()).clamp(min=0).mean(-2)

    def _sample_places(self, start: Tensor, stop: Tensor, cells: int) -> Tensor:
        """(..., bins, 2) where RoIAlign samples along one axis, in cells."""
        count = self.bins * _SAMPLES_PER_BIN
        steps = (torch.arange(count, device=start.device).view(self.bins, _SAMPLES_PER_BIN) + 0.5) / count
        start, stop = start[..., None, None], stop[..., None, None]
        return ((start + (stop - start) * steps) * cells - 0.5).clamp(min=0).clamp(max=cells - 1)


def _by_cell(maps: Tensor) -> Tensor:
    """From (B, P, h, w) to (B · h · w, P)."""
    return maps.permute(0, 2, 3, 1).flatten(0, 2).contiguous()


def kth_best(scores: Tensor, k: int) -> Tensor:
    """Give the k-th largest score along the last axis, which is kept. It is 0 where there are fewer than k."""
    return functional.pad(scores, (0, k)).topk(k).values[..., -1:]
