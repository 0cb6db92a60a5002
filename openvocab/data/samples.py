"""Training samples: mosaics of one or more datasets, each with its own vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cv2
import numpy as np

from openvocab.data.colour import colour_matrix
from openvocab.data.dataset import RegionTextDataset
from openvocab.data.images import UnreadableImage
from openvocab.data.masks import MASK_STRIDE, parse_mask, place_mask
from openvocab.data.mosaic import Placement, compose
from openvocab.data.online_vocabulary import OnlineVocabulary, Tile
from openvocab.data.order import Draw, TileOrder
from openvocab.data.table import AnnotationTable
from openvocab.errors import UserError


@dataclass(frozen=True)
class Augmentation:
    """mosaic_off_epochs: the last epochs, in which samples are single images.
    window: tiles come from a window of this many images; None draws them independently, and decodes four a sample.
    scale, translate: see `compose`. hsv: see `colour_matrix`. flip, mixup: probabilities.
    refit_boxes: a box with a mask becomes the box of what is visible of the mask.
    """

    mosaic: bool = True
    mosaic_off_epochs: int = 0
    window: int | None = 128
    scale: float = 0.5
    translate: float = 0.1
    flip: float = 0.5
    mixup: float = 0.0
    hsv: tuple[float, float, float] = (0.015, 0.7, 0.4)
    refit_boxes: bool = False

    @property
    def tiles(self) -> float:
        """The mean number of images in a sample."""
        return 4 * (1 + self.mixup) if self.mosaic else 1


class Sample(NamedTuple):
    """The fields are those of `Batch`, for one picture."""

    pixels: np.ndarray
    colour: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    pseudo: np.ndarray
    masks: np.ndarray | None
    has_mask: np.ndarray
    prompt_ids: np.ndarray
    areas: np.ndarray
    unknown: np.ndarray
    skipped: list[str]


@dataclass
class _Regions:
    """What the tiles of one sample add up to."""

    tiles: list[Tile] = field(default_factory=list)
    areas: list[np.ndarray] = field(default_factory=list)
    boxes: list[np.ndarray] = field(default_factory=list)
    classes: list[tuple[int, int]] = field(default_factory=list)
    pseudo: list[bool] = field(default_factory=list)
    masks: list[np.ndarray | None] = field(default_factory=list)


class TrainingSamples:
    """Indexed by a `Draw`.

    size: the side of a sample, in pixels.
    masks: whether samples carry masks.
    vocabulary_size, synonyms, min_negative_count: see `OnlineVocabulary`.
    balance: images of classes that are on less than this share of images are repeated (Gupta et al., 2019).
    """

    def __init__(
        self,
        datasets: Sequence[RegionTextDataset],
        size: int,
        augmentation: Augmentation,
        masks: bool = False,
        vocabulary_size: int | None = 80,
        synonyms: bool = True,
        min_negative_count: int = 1,
        balance: float = 0.0,
    ) -> None:
        self.datasets, self.size, self.augmentation, self.masks = datasets, size, augmentation, masks
        tables = [dataset.table for dataset in datasets]
        self._usable = [usable_regions(table) for table in tables]
        for dataset, usable in zip(datasets, self._usable, strict=True):
            _check_trainable(dataset, usable, masks)
        self.vocabulary = OnlineVocabulary(tables, vocabulary_size, synonyms, min_negative_count)
        self._rows = [np.repeat(np.arange(len(table), dtype=np.int32), _repeats(table, balance)) for table in tables]
        self._ends = np.cumsum([len(rows) for rows in self._rows])
        self.order = TileOrder(len(self), augmentation.window)
        self.windows_kept = 1
        self._decoded: dict[Tile, np.ndarray] = {}

    def __len__(self) -> int:
        return int(self._ends[-1])

    @property
    def metainfo(self) -> dict[str, Any]:
        """The classes that a model trained here knows by name: none, if it is trained on phrases."""
        tables = [dataset.table for dataset in self.datasets]
        if any(table.kind == "grounding" for table in tables):
            return {"classes": [], "prompts": []}
        prompts = {
            name: synonyms[0]
            for table in tables
            for name, synonyms in zip(table.names, table.classes["prompts"].to_pylist(), strict=True)
        }
        return {"classes": list(prompts), "prompts": list(prompts.values())}

    def summary(self) -> list[str]:
        """A line for each dataset that accounts for its boxes."""
        lines = []
        for dataset, usable in zip(self.datasets, self._usable, strict=True):
            table = dataset.table
            crowds = int(table.regions["crowd"].to_numpy().sum())
            lines.append(
                f"{table.source}: {len(table):,} images, {table.classes.num_rows:,} classes, {usable.sum():,} boxes; "
                f"left out: {crowds:,} crowds, {len(usable) - usable.sum() - crowds:,} empty or outside their image"
            )
        return lines

    def __getitem__(self, draw: Draw) -> Sample:
        settings = self.augmentation
        random = np.random.default_rng([draw.seed, draw.epoch, draw.position])
        tiles = [self._tile(index) for index in self.order.tiles(draw)]
        layers = [tiles[:1]]
        if settings.mosaic and draw.epochs_left > settings.mosaic_off_epochs:
            layers = [tiles[:4], tiles[4:]] if random.random() < settings.mixup else [tiles[:4]]

        regions, pictures = _Regions(), []
        skipped: list[str] = []
        for layer in layers:
            images = [self._image(tile, skipped) for tile in layer]
            picture, placements = compose(images, self.size, settings.scale, settings.translate, random)
            pictures.append(picture)
            for tile, placement in zip(layer, placements, strict=True):
                if placement is not None:
                    self._add_regions(regions, tile, placement)
        if len(pictures) == 2:
            share = random.beta(32, 32)
            pictures[0] = cv2.addWeighted(pictures[0], share, pictures[1], 1 - share, 0)
        sample = self._labelled(pictures[0], regions, skipped, random)
        return _mirrored(sample) if random.random() < settings.flip else sample

    def _tile(self, index: int) -> Tile:
        dataset = int(self._ends.searchsorted(index, "right"))
        return dataset, int(self._rows[dataset][index - self._ends[dataset]])

    def _image(self, tile: Tile, skipped: list[str]) -> np.ndarray | None:
        image = self._decoded.pop(tile, None)
        if image is None:
            try:
                image = self.datasets[tile[0]].read_image(tile[1], self.size)
            except UnreadableImage as error:
                skipped.append(str(error))
                return None
            if (zoom := self.size / max(image.shape[:2])) < 1:
                shape = [max(1, round(side * zoom)) for side in image.shape[1::-1]]
                image = cv2.resize(image, shape, interpolation=cv2.INTER_AREA)
        self._decoded[tile] = image
        if len(self._decoded) > self.order.largest_window * self.windows_kept:
            del self._decoded[next(iter(self._decoded))]  # the least recently used
        return image

    def _add_regions(self, regions: _Regions, tile: Tile, placement: Placement) -> None:
        index, row = tile
        dataset = self.datasets[index]
        table, span, image_size = dataset.table, dataset.table.region_slice(row), dataset.size(row)
        corners = table.boxes[span].reshape(-1, 2, 2).cumsum(1) / image_size
        boxes, keep = placement.move_boxes(corners)
        kept = np.flatnonzero(keep & self._usable[index][span])
        boxes = boxes[kept]
        masks: list[np.ndarray | None] = [None] * len(kept)
        if self.masks or self.augmentation.refit_boxes:
            texts = table.regions["mask"][span].to_pylist()
            for at, region in enumerate(kept):
                if mask := parse_mask(texts[region]):
                    masks[at], fitted = place_mask(mask, image_size, placement, boxes[at], self.size)
                    if self.augmentation.refit_boxes and fitted is not None:
                        boxes[at] = fitted
        regions.tiles.append(tile)
        regions.areas.append(placement.area)
        regions.boxes.append(boxes)
        regions.classes += [(index, label) for label in table.labels[span][kept].tolist()]
        regions.pseudo += table.regions["pseudo"][span].to_numpy()[kept].tolist()
        regions.masks += masks

    def _labelled(
        self, pixels: np.ndarray, regions: _Regions, skipped: list[str], random: np.random.Generator
    ) -> Sample:
        named = [each for each in regions.classes if each[1] >= 0]
        vocabulary = self.vocabulary.sample(named, regions.tiles, random)
        kept = [at for at, each in enumerate(regions.classes) if each[1] < 0 or each in vocabulary.columns]
        masks = None
        if self.masks:
            masks = np.zeros((len(kept), self.size // MASK_STRIDE, self.size // MASK_STRIDE), np.uint8)
            for target, at in zip(masks, kept, strict=True):
                if (mask := regions.masks[at]) is not None:
                    target[:] = mask
        return Sample(
            pixels=pixels,
            colour=colour_matrix(self.augmentation.hsv, random),
            boxes=np.concatenate([np.empty((0, 4)), *regions.boxes], dtype=np.float32)[kept],
            labels=np.array([vocabulary.columns.get(regions.classes[at], -1) for at in kept], np.int64),
            pseudo=np.array(regions.pseudo, bool)[kept],
            masks=masks,
            has_mask=np.array([regions.masks[at] is not None for at in kept], bool),
            prompt_ids=vocabulary.prompt_ids,
            areas=np.array(regions.areas, np.float32).reshape(-1, 4),
            unknown=vocabulary.unknown,
            skipped=skipped,
        )


def usable_regions(table: AnnotationTable) -> np.ndarray:
    """(regions,) whether each can be trained on: it is no crowd, and some of it is inside its image."""
    usable = ~table.regions["crowd"].to_numpy()
    owners = table.regions["image"].to_numpy()
    for axis, side in enumerate(("width", "height")):
        start, length = table.boxes[:, axis], table.boxes[:, axis + 2]
        usable &= (length > 0) & (start > -length) & (start < table.images[side].to_numpy()[owners])
    return usable


def _check_trainable(dataset: RegionTextDataset, usable: np.ndarray, masks: bool) -> None:
    table = dataset.table
    if not usable.any():
        why = f"all {len(usable)} are crowds, empty or outside their image" if len(usable) else "none was found"
        raise UserError(f"{table.source} has no box to train on: {why}. Run `openvocab inspect` on it.")
    if masks and table.regions["mask"].null_count == len(usable):
        raise UserError(f"The model predicts masks, and {table.source} has none.")
    _ = dataset.image_root  # raises here, and not in a worker, if the images are missing


def _repeats(table: AnnotationTable, threshold: float) -> np.ndarray:
    repeats = np.ones(len(table), np.int32)
    if threshold:
        owners, labels = np.unique(
            np.stack([table.regions["image"].to_numpy(), table.labels])[:, table.labels >= 0], axis=1
        )
        shares = np.bincount(labels) / len(table)
        np.maximum.at(repeats, owners, np.ceil(np.sqrt(threshold / shares[labels])).astype(np.int32))
    return repeats


def _mirrored(sample: Sample) -> Sample:
    def mirror(boxes: np.ndarray) -> np.ndarray:
        mirrored = boxes.copy()
        mirrored[:, [0, 2]] = sample.pixels.shape[1] - boxes[:, [2, 0]]
        return mirrored

    return sample._replace(
        pixels=cv2.flip(sample.pixels, 1, sample.pixels),
        boxes=mirror(sample.boxes),
        areas=mirror(sample.areas),
        masks=None if sample.masks is None else sample.masks[:, :, ::-1],
    )
