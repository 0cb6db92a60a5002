"""Keeping the features of EdaDet's frozen parts on disk, for later epochs and for other runs on the same images."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from edadet.classifier import Classifier, Semantics
from edadet.dense_clip import ClipFeatures, ImageTower
from edadet.proposals import DetrProposer, Proposals, Proposer
from openvocab.models.feature_cache import Features, StoredFeatures
from openvocab.text.encoders import weights_digest

_Output = TypeVar("_Output")


class FrozenFeatures:
    """Runs the proposer and CLIP only on images whose features are not in a folder yet.

    folder: it gets a subfolder for each network and precision, so that any runs can share it.
    proposer, proposer_config: the detector's. If any of it is trained, only CLIP's features are kept.
    clip, clip_config: CLIP's image tower, or None if the classifier uses none, and its config.
    """

    def __init__(
        self,
        folder: Path,
        proposer: DetrProposer,
        proposer_config: dict[str, Any],
        clip: nn.Module | None,
        clip_config: dict[str, Any],
    ) -> None:
        self.folder, self._clip_name = folder, f"clip-{_digest(clip_config, clip) if clip else None}"
        self._proposer_name = None
        if not any(each.requires_grad for each in proposer.parameters()):
            network = {key: value for key, value in proposer_config.items() if key != "loss"}
            self._proposer_name = f"proposer-{_digest(network, proposer)}"

    def propose(self, proposer: Proposer, images: Tensor) -> Proposals:
        """Give `proposer(images)`, as far as `DetrProposer.to_features` keeps it."""
        if self._proposer_name is None or not isinstance(proposer, DetrProposer):
            return proposer(images)
        features = self._features(self._proposer_name, proposer, proposer.to_features, images)
        return proposer.from_features(features)

    def tower(self, clip: nn.Module) -> ImageTower:
        """Give what takes the place of CLIP's image tower."""

        def to_features(output: ClipFeatures) -> Features:
            return {name: each.bfloat16() for name, each in output._asdict().items()}

        def encode(images: Tensor) -> ClipFeatures:
            features = self._features(self._clip_name, clip, to_features, images)
            return ClipFeatures(features["dense"].float(), features["whole"].float())

        return encode

    def _features(
        self, name: str, network: nn.Module, to_features: Callable[[_Output], Features], images: Tensor
    ) -> Features:
        weight, device = next(network.parameters()), images.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        stored = StoredFeatures(self.folder / f"{name}-{str(dtype).removeprefix('torch.')}")
        pixels = (images * 255).round().byte()  # training and testing scale them with different rounding errors
        return stored(lambda image: to_features(network(image / 255)), pixels)


def propose_and_embed(
    images: Tensor,
    proposer: Proposer,
    classifier: Classifier | None,
    clip: nn.Module | None,
    frozen: FrozenFeatures | None,
) -> tuple[Proposals, Semantics]:
    """Compute all that does not depend on the prompts.

    images: (B, 3, H, W) RGB in [0, 1].
    clip: the image tower, if the classifier uses one.
    frozen: where features are kept, if anywhere.
    """
    proposals = frozen.propose(proposer, images) if frozen else proposer(images)
    if classifier is None:
        return proposals, Semantics([], {})
    return proposals, classifier.semantics(images, proposals, frozen.tower(clip) if frozen and clip else clip)


def _digest(config: dict[str, Any], network: nn.Module) -> str:
    identity = json.dumps([config, weights_digest(network.state_dict().values())], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:16]
