"""The classifiers that the paper compares with. They give each proposal one embedding."""

from copy import deepcopy
from typing import Any

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn
from torchvision.ops import roi_align

from edadet.classifier import Classifier, Semantics, unit
from edadet.dense_clip import ImageTower
from edadet.proposals import DetrProposer, Proposals, Proposer
from openvocab.errors import UserError

_CROP_SIZE, _CROPS_PER_BATCH = 224, 32


def _as_view(embeddings: Tensor) -> Tensor:
    return unit(embeddings.transpose(1, 2)[..., None])


@MODELS.register_module()
class ObjectClassifier(Classifier):
    """Object-level alignment, for rows 1 to 3 of Table 4.

    proposer, text_width: given by the detector.
    own_layers: it leaves the proposal branch this many decoder layers before the end, and has copies of those.
    """

    def __init__(self, proposer: DetrProposer, text_width: int, own_layers: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        layers = list(proposer.detr.decoder.layers)
        self.first = len(layers) - own_layers
        self.layers = nn.ModuleDict({str(at): deepcopy(layers[at]) for at in range(self.first, len(layers))})
        self.widen = nn.Linear(proposer.width, text_width)

    def semantics(self, images: Tensor, proposals: Proposals, clip: ImageTower | None) -> Semantics:
        if self.layers and not proposals.layer_inputs:
            raise UserError("`feature_cache` keeps too little of this proposer for `own_layers`. Remove either.")
        queries = proposals.layer_inputs[self.first][0] if self.layers else proposals.queries
        for at, layer in self.layers.items():
            queries = layer(queries, **proposals.layer_inputs[int(at)][1])
        return Semantics([_as_view(self.widen(queries))], {})


@MODELS.register_module()
class CropClassifier(Classifier):
    """CLIP on each proposal's crop, for CLIP-RPN in Table 1. It has nothing to train."""

    uses_clip = True

    def __init__(self, proposer: Proposer, text_width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def semantics(self, images: Tensor, proposals: Proposals, clip: ImageTower | None) -> Semantics:
        assert clip
        embeddings = []
        for image, boxes in zip(images, proposals.pixel_boxes(images).detach(), strict=True):
            crops = (roi_align(image[None], [some], _CROP_SIZE, aligned=True) for some in boxes.split(_CROPS_PER_BATCH))
            embeddings.append(torch.cat([clip(each).whole for each in crops]))
        return Semantics([_as_view(torch.stack(embeddings))], {})
