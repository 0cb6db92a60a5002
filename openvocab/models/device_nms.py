"""Per-class NMS for a whole batch in fixed shapes, which never waits for the device and so fits in a CUDA graph.

torchvision's NMS waits in every call, needs memory for all pairs of a call's boxes, and keeps classes apart by
shifting their boxes, which float32 rounds.
"""

import torch
from torch import Tensor

BLOCK_SIZE = 1024  # candidates that join the kept ones in a step
_ROUNDS = 12
_LOW_SCORE = 0.05  # above it, one block nearly always holds all of an image's candidates
_CANDIDATES_PER_DETECTION = 12


def block_count(score_thr: float, limit: int) -> int:
    """Give the number of blocks that are likely to hold an image's `limit` best detections."""
    return 1 if score_thr >= _LOW_SCORE else -(-_CANDIDATES_PER_DETECTION * min(limit, BLOCK_SIZE) // BLOCK_SIZE)


def batch_nms(
    boxes: Tensor, labels: Tensor, passes: Tensor, iou: float, limit: int, blocks: int
) -> tuple[Tensor, Tensor]:
    """Run NMS on each image's best candidates, a block at a time. Its work is fixed, so it tells if that sufficed.

    boxes: (B, K, 4) xyxy, in falling order of score.
    labels: (B, K) classes. A box of class -1 is dropped.
    passes: (B, K) bool, whether the score is above the threshold.
    iou: a box that overlaps a better, kept one of its class by more is dropped.
    limit: the most boxes to keep for an image.
    blocks: how many blocks of `BLOCK_SIZE` candidates to look at.

    Gives the (B, n) rising indices of the kept boxes, padded with -1, and (B,) whether NMS on all K keeps just these.
    """
    seen, capacity = min(blocks * BLOCK_SIZE, labels.shape[1]), min(limit, BLOCK_SIZE)
    eligible = passes & (labels >= 0)
    indices = torch.arange(seen, device=labels.device).expand(len(labels), -1)
    rows, kept, settled = indices[:, :0], eligible[:, :0], []
    for block, new in zip(indices.split(BLOCK_SIZE, 1), eligible[:, :seen].split(BLOCK_SIZE, 1), strict=True):
        rows = torch.cat([rows, block], 1)
        overlaps = _overlaps(boxes.take_along_dim(rows[..., None], 1), labels.gather(1, rows), iou)
        kept, is_settled = _survivors(overlaps, torch.cat([kept, new], 1))
        settled.append(is_settled)
        first = kept.byte().argsort(dim=1, descending=True, stable=True)[:, :capacity]
        rows, kept = rows.gather(1, first), kept.gather(1, first)
    # No box is suppressed by a worse one, so the rest can't matter once enough are kept.
    count = kept.sum(1)
    complete = (count == limit) | ((count < capacity) & ~eligible[:, seen:].any(1))
    return rows.where(kept, -1), torch.stack([complete, *settled]).all(0)


def _overlaps(boxes: Tensor, labels: Tensor, iou: float) -> Tensor:
    """(B, N, N): 1 where box i comes before box j, has its class, and overlaps it by more than `iou`. Else 0."""
    starts, stops = boxes[..., :2], boxes[..., 2:]
    sides = torch.minimum(stops[:, :, None], stops[:, None])
    sides.sub_(torch.maximum(starts[:, :, None], starts[:, None])).clamp_(min=0)
    # I / (A + B - I) > t is I (1 + t) > t A + t B. Two empty boxes overlap, as they do for OpenCV on the host.
    shares = (stops - starts).prod(2) * iou - 1e-12
    overlaps = (sides[..., 0] * sides[..., 1]).mul_(1 + iou).gt_(shares[:, :, None] + shares[:, None])
    return overlaps.mul_(labels[:, :, None] == labels[:, None]).triu_(1)


def _survivors(overlaps: Tensor, eligible: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat "keep the boxes that no kept box overlaps". Its only fixed point is greedy NMS's result (Cluster-NMS).

    Gives the (B, N) boxes that are kept, and (B,) whether the fixed point was reached.
    """
    kept = allowed = eligible[:, None].float()
    for _ in range(_ROUNDS):
        previous, kept = kept, kept.bmm(overlaps).lt_(allowed)
    return kept[:, 0].bool(), (kept == previous)[:, 0].all(1)
