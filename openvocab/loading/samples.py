"""Training samples: mosaics of one or more datasets, each with its own vocabulary."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import cv2
import numpy as np

from openvocab.data.dataset import RegionTextDataset, Tile
from openvocab.data.table import AnnotationTable
from openvocab.errors import UserError
from openvocab.inference.info import Resize
from openvocab.loading.colour import colour_matrix
from openvocab.loading.copy_paste import copy_paste
from openvocab.loading.image_cache import ImageCache
from openvocab.loading.masks import MASK_STRIDE
from openvocab.loading.mosaic import compose, mirror_boxes
from openvocab.loading.online_vocabulary import OnlineVocabulary
from openvocab.loading.order import WINDOW, SampleKey, TileOrder
from openvocab.loading.regions import Mosaic, RegionPlacer, join_regions
from openvocab.media.images import UnreadableImage

logger = logging.getLogger(__name__)

_MAX_REFETCH = 1000
_REFETCH_IN_WINDOW = 10  # the first replacements come from images that are decoded already


@dataclass(frozen=True)
class Augmentation:
    """The settings of the built-in augmentations.

    mosaic: whether a sample is made of four images.
    mosaic_off_epochs: the last epochs, in which samples are single images, without `copy_paste`.
    window: tiles come from a window of up to this many images; None draws them independently, and decodes all four.
    scale, translate: see `compose`.
    flip, mixup: the probabilities of a horizontal flip, and of blending two mosaics.
    hsv: see `colour_matrix`.
    refit_boxes: a box with a mask becomes the box of what is visible of the mask.
    copy_paste: the share of the objects with a mask that are copied to their mirror position; see `copy_paste`.
    """

    mosaic: bool = True
    mosaic_off_epochs: int = 0
    window: int | None = WINDOW
    scale: float = 0.5
    translate: float = 0.1
    flip: float = 0.5
    mixup: float = 0.0
    hsv: tuple[float, float, float] = (0.015, 0.7, 0.4)
    refit_boxes: bool = False
    copy_paste: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.copy_paste <= 1:
            raise UserError(f"`copy_paste` is {self.copy_paste}. It is a share of the objects, from 0 to 1.")

    @property
    def tiles(self) -> float:
        """The mean number of images in a sample."""
        return 4 * (1 + self.mixup) if self.mosaic else 1


class Sample(NamedTuple):
    """One training image with its targets. The fields are those of `Batch`."""

    pixels: np.ndarray
    colour: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    pseudo: np.ndarray
    masks: np.ndarray | None
    has_mask: np.ndarray
    prompt_ids: np.ndarray
    tile_boxes: np.ndarray
    ignore_mask: np.ndarray
    skipped: list[str]


class TrainingSamples:
    """Makes the training sample that a `SampleKey` determines.

    datasets: those to mix.
    size: the side of a sample, in pixels.
    masks: whether samples carry masks.
    vocabulary_size, synonyms, min_negative_count: see `OnlineVocabulary`.
    balance: images of classes that are on less than this share of images are repeated (Gupta et al., 2019).
    pipeline: `TRANSFORMS` configs, which run after the mosaic and before the colour jitter and flip; see `Pipeline`.
    resize: the model's; see `Settings`.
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
        pipeline: Sequence[dict[str, Any]] | None = None,
        resize: Resize = "letterbox",
    ) -> None:
        self.datasets, self.size, self.augmentation, self.masks = datasets, size, augmentation, masks
        tables = [dataset.table for dataset in datasets]
        self._pipeline = None
        if pipeline:
            from openvocab.loading.pipeline import Pipeline  # `inspect` draws samples without importing MMDetection

            self._pipeline = Pipeline(pipeline, tables, size, masks)
        self._placer = RegionPlacer(tables, size, masks, augmentation.refit_boxes, 1 if pipeline else MASK_STRIDE)
        for dataset, usable in zip(datasets, self._placer.usable, strict=True):
            _check_trainable(dataset, usable, masks)
        if augmentation.copy_paste and all(each.regions["mask"].null_count == len(each.labels) for each in tables):
            logger.warning("`copy_paste` copies objects by their masks, and no dataset has any. Set it to 0.")
        self.vocabulary = OnlineVocabulary(tables, vocabulary_size, synonyms, min_negative_count)
        self._rows = [np.repeat(np.arange(len(table), dtype=np.int32), _repeats(table, balance)) for table in tables]
        self._ends = list(accumulate(len(rows) for rows in self._rows))
        self.order = TileOrder(len(self), augmentation.window)
        self.cache = ImageCache(datasets, size, augmentation.window or 0, resize)

    def __len__(self) -> int:
        return self._ends[-1]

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
        """Account for each dataset's boxes, in a line for the log."""
        lines = []
        for dataset, usable in zip(self.datasets, self._placer.usable, strict=True):
            table = dataset.table
            crowds = int(table.regions["crowd"].to_numpy().sum())
            lines.append(
                f"{table.source}: {len(table):,} images, {table.classes.num_rows:,} classes, {usable.sum():,} boxes; "
                f"left out: {crowds:,} crowds, {len(usable) - usable.sum() - crowds:,} empty or outside their image"
            )
        return lines

    def __getitem__(self, key: SampleKey) -> Sample:
        random = np.random.default_rng([key.seed, key.epoch, key.position])
        sample = self._with_vocabulary(self._transformed_mosaic(key, random), random)
        return _mirrored(sample) if random.random() < self.augmentation.flip else sample

    def read_tiles(self, key: SampleKey, count: int) -> tuple[list[Tile], list[np.ndarray | None], list[str]]:
        """Read a sample's first `count` tiles.

        Gives the tiles, their images, and a message for each image that is None because it can't be read.
        """
        tiles = [self._tile(index) for index in self.order.tiles(key)[:count]]
        images: list[np.ndarray | None] = []
        skipped = []
        for tile in tiles:
            try:
                images.append(self.cache[tile])
            except UnreadableImage as error:
                images.append(None)
                skipped.append(str(error))
        self.cache.release(map(self._tile, self.order.finished(key)))
        return tiles, images, skipped

    def _tile(self, index: int) -> Tile:
        dataset = bisect_right(self._ends, index)
        return dataset, self._rows[dataset].item(index - self._ends[dataset])

    def _transformed_mosaic(self, key: SampleKey, random: np.random.Generator) -> Mosaic:
        """The key's mosaic after the pipeline. One that a transform rejects is replaced, as in MMDetection."""
        mosaic = self._mosaic(key, random)
        if self._pipeline is None:
            return mosaic
        # A generator of its own, so that a pipeline leaves the other augmentations as they were.
        (own_random,) = random.spawn(1)
        for attempt in range(_MAX_REFETCH):
            if transformed := self._pipeline(mosaic, int(own_random.integers(2**63))):
                return transformed
            window = key.window if attempt < _REFETCH_IN_WINDOW else None
            positions = window or range(len(self))
            position = positions[own_random.integers(len(positions))]
            mosaic = self._mosaic(key._replace(position=position, window=window), own_random)
        raise UserError(
            f"train_dataloader.pipeline returned None for {_MAX_REFETCH} samples in a row. "
            "Loosen its filters, and check that each transform returns its dict."
        )

    def _mosaic(self, key: SampleKey, random: np.random.Generator) -> Mosaic:
        """One image, a mosaic of four, or a MixUp of two mosaics."""
        settings, count = self.augmentation, 1
        is_late = key.epochs_left <= settings.mosaic_off_epochs
        if settings.mosaic and not is_late:
            count = 8 if random.random() < settings.mixup else 4
        tiles, images, skipped = self.read_tiles(key, count)

        copied_share = 0.0 if is_late else settings.copy_paste
        mosaic = self._compose(tiles[:4], images[:4], copied_share, random)
        if count == 8:
            other = self._compose(tiles[4:], images[4:], copied_share, random)
            mosaic = _blended(mosaic, other, random.beta(32, 32))
        return mosaic._replace(skipped=skipped)

    def _compose(
        self, tiles: list[Tile], images: list[np.ndarray | None], copied_share: float, random: np.random.Generator
    ) -> Mosaic:
        """Lay out one image or four with their regions, and then apply `copy_paste` with `copied_share`."""
        settings = self.augmentation
        pixels, placements = compose(images, self.size, settings.scale, settings.translate, random, self.cache.resize)
        shown = [tile for tile, placement in zip(tiles, placements, strict=True) if placement]
        placed = [placement for placement in placements if placement]
        regions, outlines = self._placer.place(shown, placed, needs_outlines=copied_share > 0)
        if copied_share:
            regions = copy_paste(pixels, regions, outlines, copied_share, random)
        tile_boxes = np.array([placement.area for placement in placed], np.float32).reshape(-1, 4)
        return Mosaic(pixels, regions, shown, tile_boxes, [])

    def _with_vocabulary(self, mosaic: Mosaic, random: np.random.Generator) -> Sample:
        """Draw the prompts, and leave out the regions whose class found no room among them."""
        regions = mosaic.regions
        vocabulary = self.vocabulary.sample(regions.datasets, regions.labels, mosaic.tiles, random)
        (kept,) = ((regions.labels < 0) | (vocabulary.columns >= 0)).nonzero()
        masks = None
        if self.masks:
            masks = np.zeros((len(kept), self.size // MASK_STRIDE, self.size // MASK_STRIDE), np.uint8)
            for target, at in zip(masks, kept.tolist(), strict=True):
                target[:] = regions.masks.get(at, 0)
        return Sample(
            pixels=mosaic.pixels,
            colour=colour_matrix(self.augmentation.hsv, random),
            boxes=regions.boxes[kept],
            labels=vocabulary.columns[kept],
            pseudo=regions.pseudo[kept],
            masks=masks,
            has_mask=np.array([at in regions.masks for at in kept.tolist()], bool),
            prompt_ids=vocabulary.prompt_ids,
            tile_boxes=mosaic.tile_boxes,
            ignore_mask=vocabulary.ignore_mask,
            skipped=mosaic.skipped,
        )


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


def _blended(first: Mosaic, second: Mosaic, share: float) -> Mosaic:
    """The MixUp of two mosaics, in which the first has the weight `share`."""
    return first._replace(
        pixels=cv2.addWeighted(first.pixels, share, second.pixels, 1 - share, 0),
        regions=join_regions(first.regions, second.regions),
        tiles=first.tiles + second.tiles,
        tile_boxes=np.concatenate([first.tile_boxes, second.tile_boxes]),
    )


def _mirrored(sample: Sample) -> Sample:
    width = sample.pixels.shape[1]
    return sample._replace(
        pixels=cv2.flip(sample.pixels, 1, sample.pixels),
        boxes=mirror_boxes(sample.boxes, width),
        tile_boxes=mirror_boxes(sample.tile_boxes, width),
        masks=None if sample.masks is None else sample.masks[:, :, ::-1],
    )
