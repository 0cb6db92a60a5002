"""Caching a frozen network's features of each image, so that learning prompts runs it once for each."""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

_BYTES_KEPT = 2 << 30


class FeatureCache:
    """Keeps features under a hash of their image's pixels, until 2 GB are full."""

    def __init__(self) -> None:
        self._kept: dict[bytes, list[Tensor]] = {}
        self._bytes = 0

    @torch.no_grad()
    def __call__(self, extract: Callable[[Tensor], list[Tensor]], images: Tensor) -> list[Tensor]:
        """Give `extract(images)`, whose tensors all have a row for each image. It waits for the device once."""
        rows = []
        for image, on_host in zip(images.split(1), images.permute(0, 2, 3, 1).contiguous().cpu().numpy(), strict=True):
            key = hashlib.sha1(on_host.data).digest()
            rows.append(self._kept.get(key) or extract(image))
            if key not in self._kept and self._bytes < _BYTES_KEPT:
                self._kept[key] = rows[-1]
                self._bytes += sum(each.nbytes for each in rows[-1])
        return [torch.cat(column) for column in zip(*rows, strict=True)]
