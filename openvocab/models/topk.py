"""Choosing each image's best candidates in fixed shapes, for dense paths."""

import torch
from torch import Tensor

Pairs = tuple[Tensor, Tensor, Tensor]  # values, places and prompts, each (B, K)


def best_pairs(values: Tensor, count: int) -> Pairs:
    """Find each image's `count` greatest values, in no particular order.

    values: (B, A, P) for A places and P prompts.

    Gives the values, their places and their prompts, each (B, min(count, A · P)).
    """
    _, place_count, prompt_count = map(int, values.shape)
    if count < place_count:  # the best pairs lie within as many best places
        places = values.amax(2).topk(count).indices
        best, rows, prompts = best_pairs(take_rows(values, places), count)
        return best, places.gather(1, rows), prompts
    best, pairs = values.flatten(1).topk(min(count, place_count * prompt_count), sorted=torch.jit.is_tracing())
    return best, pairs // prompt_count, pairs % prompt_count


def merge_pairs(first: Pairs, second: Pairs, count: int) -> Pairs:
    """Keep each image's `count` best of two results of `best_pairs`."""
    values, places, prompts = (torch.cat(both, 1) for both in zip(first, second, strict=True))
    best, chosen = values.topk(min(count, int(values.shape[1])))
    return best, places.gather(1, chosen), prompts.gather(1, chosen)


def best_first(scores: Tensor, ranks: Tensor) -> Tensor:
    """Give the (B, K) order of falling score. Ties decide what NMS keeps, and are common in fp16.

    scores: (B, K).
    ranks: (B, K) each one's position among the sparse path's candidates, by which ties are ordered there too.
    """
    if torch.jit.is_tracing():  # the exporter has no stable sort
        return scores.topk(int(scores.shape[1])).indices
    by_rank = ranks.argsort(1)
    return by_rank.gather(1, scores.gather(1, by_rank).argsort(dim=1, descending=True, stable=True))


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """(B, A, C) at (B, K) indices, to (B, K, C)."""
    return table.gather(1, rows[..., None].expand(-1, -1, table.shape[2]))
