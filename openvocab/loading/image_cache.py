"""Decoded training images, kept for the next mosaics that show them."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from openvocab.data.dataset import RegionTextDataset, Tile
from openvocab.inference.info import Resize
from openvocab.inference.letterbox import Letterbox


class ImageCache:
    """Keeps the most recently used images.

    datasets: where the images are read.
    long_side: larger images are shrunk to this, so each takes at most 3 × long_side² bytes.
    capacity: the most images kept.
    resize: see `Settings`. With any but "letterbox", each image is scaled to `long_side` just as prediction does it.
    """

    def __init__(
        self, datasets: Sequence[RegionTextDataset], long_side: int, capacity: int, resize: Resize = "letterbox"
    ) -> None:
        self.datasets, self.long_side, self.capacity = datasets, long_side, capacity
        self.resize = resize
        self._images: OrderedDict[Tile, np.ndarray] = OrderedDict()

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, tile: Tile) -> np.ndarray:
        """Give an image as (height, width, 3) uint8 BGR, not to be written to. Raises `UnreadableImage`."""
        image = self._images.pop(tile, None)
        if image is None:
            image = self._decode(tile)
        self._images[tile] = image
        if len(self._images) > self.capacity:
            self._images.popitem(last=False)
        return image

    def release(self, tiles: Iterable[Tile]) -> None:
        """Make these the first to go when room is needed. A small dataset never needs any, and stays decoded."""
        for tile in tiles:
            if tile in self._images:
                self._images.move_to_end(tile, last=False)

    def _decode(self, tile: Tile) -> np.ndarray:
        dataset, row = tile
        if self.resize != "letterbox":
            image = self.datasets[dataset].read_image(row)
            letterbox = Letterbox.fit(image, self.long_side, True, self.resize)
            width, height = letterbox.scaled
            return letterbox.apply(image)[:height, :width]
        image = self.datasets[dataset].read_image(row, self.long_side)
        if (zoom := self.long_side / max(image.shape[:2])) < 1:
            shape = [max(1, round(side * zoom)) for side in image.shape[1::-1]]
            image = cv2.resize(image, shape, interpolation=cv2.INTER_AREA)
        return image
