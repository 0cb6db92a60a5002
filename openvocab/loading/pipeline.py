"""Running `train_dataloader.pipeline` on a mosaic, through MMDetection's keys."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from openvocab import compat  # noqa: F401  # MMDetection can't be imported without it

# isort: split
import cv2
import numpy as np
import torch
from mmdet.structures.bbox import BaseBoxes, HorizontalBoxes
from mmdet.structures.mask import BitmapMasks

from openvocab.data.table import AnnotationTable
from openvocab.errors import UserError
from openvocab.inference.letterbox import PAD_VALUE
from openvocab.loading.masks import MASK_STRIDE, mask_coverage
from openvocab.loading.regions import Mosaic, Regions
from openvocab.loading.seeding import held_generators, seeded
from openvocab.loading.transforms import SECTION, build_transforms

_FIRST_TILE_LABEL = -2  # tiles count down from here, so that they can't be taken for classes


class _LabelledImage(NamedTuple):
    """What goes into the transforms, and what comes out.

    pixels: (H, W, 3) uint8 BGR.
    boxes: (G, 4) float32 xyxy; G may be 0.
    labels: (G,) as `gt_bboxes_labels`.
    masks: (G, H, W) uint8 of 0 and 1, or None if the model has no masks.
    """

    pixels: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    masks: np.ndarray | None

    def take(self, keep: np.ndarray) -> "_LabelledImage":
        """Keep the boxes that (G,) booleans select."""
        masks = None if self.masks is None else self.masks[keep]
        return _LabelledImage(self.pixels, self.boxes[keep], self.labels[keep], masks)


class _TileBoxes(HorizontalBoxes):
    """Boxes that stock transforms keep when they leave the image, so that they end up empty and not missing."""

    def is_inside(self, img_shape: tuple[int, int], all_inside: bool = False, allowed_border: int = 0) -> torch.Tensor:
        return torch.ones(len(self), dtype=torch.bool)


class Pipeline:
    """Applies transforms to a mosaic, and fits the outcome to the model's input.

    A transform gets `img` (uint8 BGR), `img_shape`, `ori_shape`, `gt_bboxes` (HorizontalBoxes), `gt_bboxes_labels`,
    `gt_ignore_flags`, `class_names` and, if the model has masks, `gt_masks` (BitmapMasks; empty for a box without one).

    Transforms keep only those keys in step, so the label carries all that is known of a box. It indexes `class_names`:
    the classes of each dataset in turn, and then all of them again for pseudo-labels. A box without a class has -1.

    configs: the `TRANSFORMS` configs.
    tables: the annotations of each dataset.
    size: the side of a sample, in pixels.
    masks: whether samples carry masks.
    """

    def __init__(
        self, configs: Sequence[dict[str, Any]], tables: Sequence[AnnotationTable], size: int, masks: bool
    ) -> None:
        self.transforms, self.size, self.masks = build_transforms(configs), size, masks
        self._generators = held_generators(self.transforms)
        names = tuple(name for table in tables for name in table.names)
        self._class_count, self._class_names = len(names), names + names
        self._first_class = np.cumsum([0, *(len(table.names) for table in tables[:-1])])
        self._tiles_differ = len(tables) > 1 or tables[0].kind == "federated"

    def __call__(self, mosaic: Mosaic, seed: int) -> Mosaic | None:
        """Transform a mosaic whose masks have a stride of 1. Gives None if a transform does.

        seed: determines all that the transforms draw; see `seeded`.
        """
        image = self._run(self._labelled_image(mosaic), seed, HorizontalBoxes)
        if image is None:
            return None
        tile_boxes = self._moved_tiles(mosaic, seed, image.pixels)
        return mosaic._replace(pixels=image.pixels, regions=self._regions(image), tile_boxes=tile_boxes)

    def _labelled_image(self, mosaic: Mosaic) -> _LabelledImage:
        regions = mosaic.regions
        classes = self._first_class[regions.datasets] + regions.labels
        classes = np.where(regions.pseudo, classes + self._class_count, classes)
        masks = None
        if self.masks:
            masks = np.zeros((len(classes), self.size, self.size), np.uint8)
            for at, coverage in regions.masks.items():
                masks[at] = coverage > 0
        return _LabelledImage(mosaic.pixels, regions.boxes, np.where(regions.labels < 0, -1, classes), masks)

    def _regions(self, image: _LabelledImage) -> Regions:
        if ((image.labels < -1) | (image.labels >= len(self._class_names))).any():
            raise UserError(f"{SECTION} gave a label that is no class. `gt_bboxes_labels` must index `class_names`.")
        image = image.take(np.all(image.boxes[:, 2:] > image.boxes[:, :2], axis=1))
        has_class = image.labels >= 0
        classes = np.where(has_class, image.labels % self._class_count, 0)
        datasets = self._first_class.searchsorted(classes, side="right") - 1
        labels = np.where(has_class, classes - self._first_class[datasets], -1)
        masks = {}
        if image.masks is not None:
            masks = {at: mask_coverage(mask, MASK_STRIDE) for at, mask in enumerate(image.masks) if mask.any()}
        return Regions(image.boxes, datasets, labels, image.labels >= self._class_count, masks)

    def _moved_tiles(self, mosaic: Mosaic, seed: int, expected_pixels: np.ndarray) -> np.ndarray:
        """(T, 4) xyxy around each tile after the transforms, where prompts that it says nothing of are ignored.

        Transforms don't report their geometry, so they run again from the same seed with the tiles as boxes. A tile
        that can't be followed that way gets the whole image, so that no unlabelled object becomes a negative.
        """
        count = len(mosaic.tiles)
        moved = np.tile(np.array([0, 0, self.size, self.size], np.float32), (count, 1))
        if count < 2 or not self._tiles_differ:
            return moved
        labels, masks = _FIRST_TILE_LABEL - np.arange(count), None
        if self.masks:
            masks = np.zeros((count, self.size, self.size), np.uint8)
            for mask, (left, top, right, bottom) in zip(masks, mosaic.tile_boxes.astype(int), strict=True):
                mask[top:bottom, left:right] = 1
        tiles = None
        with suppress(LookupError):  # a transform may look labels up
            tiles = self._run(_LabelledImage(mosaic.pixels, mosaic.tile_boxes, labels, masks), seed, _TileBoxes)
        if tiles is not None and np.array_equal(tiles.pixels, expected_pixels):
            for at, label in enumerate(labels):
                if len(boxes := tiles.boxes[tiles.labels == label]):
                    moved[at] = *boxes[:, :2].min(0), *boxes[:, 2:].max(0)
        return moved

    def _run(self, image: _LabelledImage, seed: int, box_type: type[HorizontalBoxes]) -> _LabelledImage | None:
        results: dict[str, Any] | None = _as_results(image, box_type) | {"class_names": self._class_names}
        with seeded(seed, self._generators):
            for transform in self.transforms:
                if results is None:
                    break
                try:
                    results = transform(results)
                except NotImplementedError as error:
                    advice = " With masks use Rotate, ShearX, TranslateX or Resize." if self.masks else ""
                    raise UserError(f"{SECTION}: {type(transform).__name__} can't run: {error}{advice}") from error
        return None if results is None else _fitted(_from_results(results, self.masks), self.size)


def _as_results(image: _LabelledImage, box_type: type[HorizontalBoxes]) -> dict[str, Any]:
    """Pixels, boxes and labels are copied, since transforms write in place."""
    shape = image.pixels.shape[:2]
    results = {
        "img": image.pixels.copy(),
        "img_shape": shape,
        "ori_shape": shape,
        "gt_bboxes": box_type(image.boxes.copy(), dtype=torch.float32),
        "gt_bboxes_labels": image.labels.astype(np.int64),
        "gt_ignore_flags": np.zeros(len(image.labels), bool),
    }
    if image.masks is not None:
        results["gt_masks"] = BitmapMasks(image.masks, *shape)
    return results


def _from_results(results: dict[str, Any], with_masks: bool) -> _LabelledImage:
    """Check what the transforms gave, and leave out the boxes that are ignored."""
    columns = ["gt_bboxes", "gt_bboxes_labels", *(["gt_masks"] if with_masks else [])]
    if not isinstance(results, dict) or not {"img", *columns} <= results.keys():
        raise UserError(f"{SECTION} must return the dict that it gets, with img, {', '.join(columns)}.")
    lengths = {key: len(results[key]) for key in columns}
    ignored = np.asarray(results.get("gt_ignore_flags", ()), bool)
    if len(set(lengths.values())) > 1 or (ignored.any() and len(ignored) != lengths["gt_bboxes"]):
        lengths["gt_ignore_flags"] = len(ignored)
        raise UserError(f"{SECTION} gave different lengths: {lengths}. A transform must add to or filter all alike.")

    pixels = np.asarray(results["img"])
    if pixels.ndim != 3 or pixels.shape[2] != 3:
        raise UserError(f"{SECTION} gave an `img` of shape {pixels.shape}. Keep it (height, width, 3), BGR, 0 to 255.")
    if pixels.dtype != np.uint8:
        pixels = pixels.clip(0, 255).round().astype(np.uint8)
    height, width = pixels.shape[:2]

    boxes = results["gt_bboxes"]
    if isinstance(boxes, HorizontalBoxes):
        boxes = boxes.numpy()
    elif isinstance(boxes, BaseBoxes):
        raise UserError(f"{SECTION} gave {type(boxes).__name__}. Keep `gt_bboxes` horizontal.")
    boxes = np.reshape(np.asarray(boxes), (-1, 4)).clip(0, [width, height, width, height]).astype(np.float32)
    masks = None
    if with_masks:
        masks = results["gt_masks"].to_ndarray().astype(np.uint8, copy=False)
        if len(masks) and masks.shape[1:] != (height, width):
            raise UserError(f"{SECTION} changed the size of `img` and not that of `gt_masks`. Transform both.")
    image = _LabelledImage(pixels, boxes, np.asarray(results["gt_bboxes_labels"], np.int64), masks)
    return image.take(~ignored) if ignored.any() else image


def _fitted(image: _LabelledImage, size: int) -> _LabelledImage:
    """Shrink an image that is larger than `size`, and pad it on the right and at the bottom to a square."""
    old_size = np.array(image.pixels.shape[1::-1])
    width, height = np.maximum(1, np.round(old_size * min(1, size / old_size.max()))).astype(int).tolist()
    pixels = np.full((size, size, 3), PAD_VALUE, np.uint8)
    pixels[:height, :width] = cv2.resize(image.pixels, (width, height), interpolation=cv2.INTER_AREA)
    masks = image.masks
    if image.masks is not None and image.masks.shape[1:] != (size, size):
        masks = np.zeros((len(image.masks), size, size), np.uint8)
        for target, mask in zip(masks, image.masks, strict=True):
            target[:height, :width] = cv2.resize(mask, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    boxes = image.boxes * np.tile([width, height] / old_size, 2)
    return _LabelledImage(pixels, boxes.astype(np.float32), image.labels, masks)
