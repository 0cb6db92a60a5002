"""EdaDet's default backbone: a timm model with frozen BatchNorm, as DETR trains it."""

from collections.abc import Sequence

from mmengine.registry import MODELS
from timm.layers import freeze_batch_norm_2d
from torch import nn

from openvocab.models.backbones import IMAGENET, TimmBackbone

STRIDES = (4, 8, 16, 32)


@MODELS.register_module()
class TimmStages(TimmBackbone):
    """Gives four of a timm model's feature maps. Unless the config has a `pixel_norm`, it reads ImageNet's.

    name: the model, with its weights' tag.
    pretrained: whether training starts from those weights, with BatchNorm frozen.
    layers: which of timm's feature maps to give.
    """

    def __init__(self, name: str, pretrained: bool = True, layers: Sequence[int] = (-4, -3, -2, -1)) -> None:
        super().__init__(name, pretrained, layers)
        self.pixel_norm = IMAGENET  # what stored models of this type were trained with, whatever their tag

    def create_body(self, pretrained: bool) -> nn.Module:
        body = super().create_body(pretrained)
        return freeze_batch_norm_2d(body) if self.pretrained else body
