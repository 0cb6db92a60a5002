"""Keeping a frozen network's features of each image, so that training runs it once for each."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from openvocab.files import atomic_path
from openvocab.loading.batch import Batch
from openvocab.transfer import upload

_BYTES_KEPT = 2 << 30

Features = dict[str, Tensor]  # each tensor has a row for each image


class FeatureCache:
    """Keeps features under a hash of their image, until 2 GB are full. Copies of a model share it."""

    def __init__(self) -> None:
        self._kept: dict[bytes, Features] = {}
        self._bytes = 0

    def __deepcopy__(self, memo: dict[int, object]) -> "FeatureCache":
        return self

    def of_batch(self, extract: Callable[[Tensor], Features], batch: Batch) -> Features:
        """Give `extract(batch.images())`, and compute the images only where their features are missing."""

        def extract_one(pixels: Tensor, colour: Tensor) -> Features:
            return extract(batch._replace(pixels=pixels, colour=colour).images())

        return self(extract_one, batch.pixels, batch.colour)

    @torch.no_grad()
    def __call__(self, extract: Callable[..., Features], *inputs: Tensor) -> Features:
        """Give `extract(*inputs)`, which is run on one image at a time. It waits for the device.

        inputs: each has a row for each image. Together they must determine its features.
        """
        on_host = [each.contiguous().cpu().numpy() for each in inputs]
        rows = []
        for index in range(len(inputs[0])):
            key = b"".join(hashlib.sha1(each[index].data).digest() for each in on_host)
            features = self._look_up(key, inputs[0].device)
            if features is None:
                features = extract(*(each[index : index + 1] for each in inputs))
                self._keep(key, features)
            rows.append(features)
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}

    def _look_up(self, key: bytes, device: torch.device) -> Features | None:
        return self._kept.get(key)

    def _keep(self, key: bytes, features: Features) -> None:
        if self._bytes < _BYTES_KEPT:
            self._kept[key] = features
            self._bytes += sum(each.nbytes for each in features.values())


class StoredFeatures(FeatureCache):
    """Keeps each image's features in a file of `folder`, which must be for one network and precision alone."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, key: bytes) -> Path:
        return self.folder / f"{key.hex()}.safetensors"

    def _look_up(self, key: bytes, device: torch.device) -> Features | None:
        if not self._path(key).exists():
            return None
        return {name: upload(each, device) for name, each in safetensors.torch.load_file(self._path(key)).items()}

    def _keep(self, key: bytes, features: Features) -> None:
        with atomic_path(self._path(key)) as partial:
            safetensors.torch.save_file({name: each.contiguous() for name, each in features.items()}, partial)


_SHARED: ContextVar[dict[Hashable, FeatureCache] | None] = ContextVar("shared feature caches", default=None)


@contextmanager
def sharing_features() -> Iterator[None]:
    """Make the PyTorch backends that are opened meanwhile keep features for each other.

    It is for validating again and again while only prompts are learned.
    """
    token = _SHARED.set(defaultdict(FeatureCache))
    try:
        yield
    finally:
        _SHARED.reset(token)


def shared_cache(network: Hashable) -> FeatureCache | None:
    """Give the cache for a network, named by its weights and precision, or None outside `sharing_features`."""
    caches = _SHARED.get()
    return None if caches is None else caches[network]
