"""A batch of training samples, as detectors receive it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from openvocab.loading.online_vocabulary import BLANK
from openvocab.loading.samples import Sample
from openvocab.transfer import upload

_SMALLEST_SIZE_CLASS = 8


def size_class(count: int) -> int:
    """Round up to the least of 8, 12, 16, 24, 32, 48 and so on that holds `count` items."""
    power = max(_SMALLEST_SIZE_CLASS, 1 << (count - 1).bit_length())
    return power * 3 // 4 if max(count, _SMALLEST_SIZE_CLASS) <= power * 3 // 4 else power


class PaddedBoxes(NamedTuple):
    """A batch's G boxes, followed by empty ones up to N > G. N and M are size classes, so a step meets few shapes.

    boxes, owners, labels, pseudo, masks, has_mask: as in `Batch`, with N rows. Padding has the label -1.
    valid: (N,) whether the row is a box.
    by_image: (B, M) the rows of each image's boxes, followed by a row of padding as often as needed.
    """

    boxes: Tensor
    owners: Tensor
    labels: Tensor
    pseudo: Tensor
    masks: Tensor | None
    has_mask: Tensor
    valid: Tensor
    by_image: Tensor


class Batch(NamedTuple):
    """Holds B images with P prompts each. Their G boxes are in one list, image by image; G may be 0.

    pixels: (B, H, W, 3) uint8 BGR.
    colour: (B, 3, 3) colour jitter; `images` applies it.
    boxes: (G, 4) xyxy in input pixels.
    owners: (G,) each box's image.
    counts: the number of boxes of each image, on the host.
    labels: (G,) each box's column among its image's prompts, or -1 for a box without a class.
    pseudo: (G,) whether a model labelled the box.
    masks: (G, H / 4, W / 4) uint8 coverage from 0 to 255, if the model wants masks.
    has_mask: (G,) whether the box was labelled with a mask.
    prompt_ids: (B, P) indices of the training prompts. Short vocabularies are padded with the blank.
    prompt_weights: (B, P) how many prompts of a fully padded vocabulary each column stands for: 1 for a real prompt.
    blank: (B, P) whether the column is padding.
    tile_boxes: (B, T, 4) xyxy of each mosaic tile.
    ignore_mask: (B, T, P) whether a prompt is no negative on a tile. None if every prompt is one everywhere.
    skipped: a message for each image that could not be read.
    padded: the boxes again, in fixed shapes.
    text: what the text encoder needs for `prompt_ids`, if `OpenVocabularyDetector.to_device` has looked it up.
    step_counts: `box_counts` over the whole optimizer step, divided by its number of batches on all ranks. Only a
        detector with `normalises_by_step` gets it.
    """

    pixels: Tensor
    colour: Tensor
    boxes: Tensor
    owners: Tensor
    counts: list[int]
    labels: Tensor
    pseudo: Tensor
    masks: Tensor | None
    has_mask: Tensor
    prompt_ids: Tensor
    prompt_weights: Tensor
    blank: Tensor
    tile_boxes: Tensor
    ignore_mask: Tensor | None
    skipped: list[str]
    padded: PaddedBoxes = None  # type: ignore[assignment]  # only until `pad`
    text: tuple[Tensor, ...] | None = None
    step_counts: Tensor | None = None

    def pad(self, rows: int = 0, rows_per_image: int = 0) -> "Batch":
        """Fill in `padded`, on the host.

        rows, rows_per_image: the least N and M.
        """
        count, counts = len(self.boxes), np.array(self.counts)[:, None]
        rows = max(rows, size_class(count + 1))
        slots = np.arange(max(rows_per_image, size_class(max(self.counts))))

        def extended(column: Tensor, value: int = 0) -> Tensor:
            return torch.cat([column, column.new_full((rows - count, *column.shape[1:]), value)])

        padded = PaddedBoxes(
            boxes=extended(self.boxes),
            owners=extended(self.owners, len(counts) - 1),
            labels=extended(self.labels, -1),
            pseudo=extended(self.pseudo),
            masks=None if self.masks is None else extended(self.masks),
            has_mask=extended(self.has_mask),
            valid=torch.arange(rows) < count,
            by_image=torch.from_numpy(np.where(slots < counts, counts.cumsum(0) - counts + slots, rows - 1)),
        )
        return self._replace(padded=padded)._with_boxes(count)

    def _with_boxes(self, count: int) -> "Batch":
        """The unpadded columns as views of the first `count` padded rows, so that nothing is stored or sent twice."""
        columns = {name: column for name, column in self.padded._asdict().items() if name in self._fields}
        return self._replace(**tree_map_only(Tensor, lambda column: column[:count], columns))

    def fixed_shapes(self) -> "Batch":
        """Leave out the fields whose shapes follow the number of boxes. `padded` still has them all."""
        return self._with_boxes(0)._replace(counts=[], skipped=[])

    def to(self, device: torch.device) -> "Batch":
        """Start to copy the batch to `device`."""
        moved = tree_map_only(Tensor, lambda tensor: upload(tensor, device), self._with_boxes(0))
        return moved._with_boxes(len(self.boxes))

    def box_counts(self) -> Tensor:
        """Count the boxes, and the boxes that have a class: (2,) floats."""
        return torch.stack([self.padded.valid.sum(), (self.padded.labels >= 0).sum()]).float()

    def images(self) -> Tensor:
        """Jitter the colours, and give (B, 3, H, W) RGB in [0, 1], in channels-last layout."""
        with torch.autocast(self.pixels.device.type, enabled=False):
            jittered = torch.bmm(self.pixels.flatten(1, 2).float(), self.colour).clamp_(0, 1)
        return jittered.view(self.pixels.shape).permute(0, 3, 1, 2)

    def known(self, points: Tensor) -> Tensor | None:
        """Tell where each prompt may serve as a negative: (B, N, P) booleans, or None if it may everywhere.

        points: (N, 2) x and y in input pixels.
        """
        if self.ignore_mask is None:
            return None
        tile_boxes, points = self.tile_boxes[:, None], points[:, None]
        inside = ((points >= tile_boxes[..., :2]) & (points < tile_boxes[..., 2:])).all(-1)
        return torch.bmm(inside.float(), self.ignore_mask.float()) == 0


def collate(samples: Sequence[Sample], vocabulary_size: int | None) -> Batch:
    """Join samples into a batch.

    vocabulary_size: what each vocabulary is padded to. Equal blanks act as one, so only one is computed.
    """

    def joined(name: str) -> Tensor:
        return torch.from_numpy(np.concatenate([getattr(sample, name) for sample in samples]))

    lengths = np.array([len(sample.prompt_ids) for sample in samples])
    blanks = np.zeros_like(lengths) if vocabulary_size is None else vocabulary_size - lengths
    width, tiles = (lengths + (blanks > 0)).max(), size_class(max(len(sample.tile_boxes) for sample in samples))
    prompt_ids = np.full((len(samples), width), BLANK)
    tile_boxes = np.zeros((len(samples), tiles, 4), np.float32)
    ignore_mask = np.zeros((len(samples), tiles, width), bool)
    for at, sample in enumerate(samples):
        prompt_ids[at, : lengths[at]] = sample.prompt_ids
        tile_boxes[at, : len(sample.tile_boxes)] = sample.tile_boxes
        ignore_mask[at, : len(sample.tile_boxes), : lengths[at]] = sample.ignore_mask
    past_end = np.arange(width) - lengths[:, None]
    prompt_weights = np.select([past_end < 0, past_end == 0], [1, blanks[:, None]], default=0)
    counts = [len(sample.boxes) for sample in samples]
    return Batch(
        pixels=default_collate([torch.from_numpy(sample.pixels) for sample in samples]),  # straight to shared memory
        colour=torch.from_numpy(np.stack([sample.colour for sample in samples])),
        boxes=joined("boxes"),
        owners=torch.from_numpy(np.repeat(np.arange(len(samples)), counts)),
        counts=counts,
        labels=joined("labels"),
        pseudo=joined("pseudo"),
        masks=None if samples[0].masks is None else joined("masks"),
        has_mask=joined("has_mask"),
        prompt_ids=torch.from_numpy(prompt_ids),
        prompt_weights=torch.from_numpy(prompt_weights).float(),
        blank=torch.from_numpy(past_end >= 0),
        tile_boxes=torch.from_numpy(tile_boxes),
        ignore_mask=torch.from_numpy(ignore_mask) if ignore_mask.any() else None,
        skipped=[message for sample in samples for message in sample.skipped],
    ).pad()
