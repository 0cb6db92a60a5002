"""Backbones from timm, as four maps at strides 4 to 32."""

from typing import Any

import timm
from mmengine.registry import MODELS
from timm.layers import freeze_batch_norm_2d
from torch import Tensor, nn
from torch.nn import functional

from openvocab.downloads import fetching
from openvocab.errors import UserError

STRIDES = (4, 8, 16, 32)


@MODELS.register_module()
class TimmStages(nn.Module):
    """name: a timm model with its weights' tag. A ViT's four maps are resized to the strides.
    pretrained: whether training starts from those weights, with BatchNorm frozen.
    layers: which of timm's feature maps to take.
    """

    def __init__(self, name: str, pretrained: bool = True, layers: tuple[int, ...] = (-4, -3, -2, -1)) -> None:
        super().__init__()
        if ":" in name or not timm.is_model(name):  # a prefix would have it fetch a config from anywhere
            raise UserError(f"{name!r} is not one of timm's models.")
        self.name, self.pretrained, self.layers = name, pretrained, tuple(layers)
        self.body = self._create(pretrained=False)
        self.channels, self.reductions = self.body.feature_info.channels(), self.body.feature_info.reduction()

    def _create(self, pretrained: bool) -> Any:
        options: dict[str, Any] = {"dynamic_img_size": True} if self.name.startswith("vit") else {}
        with fetching(f"the backbone {self.name}"):
            body = timm.create_model(self.name, pretrained, features_only=True, out_indices=self.layers, **options)
        return freeze_batch_norm_2d(body) if self.pretrained else body

    def init_weights(self) -> None:
        if self.pretrained:
            self.body.load_state_dict(self._create(pretrained=True).state_dict())

    def forward(self, images: Tensor) -> list[Tensor]:
        return [
            x if reduction == stride else functional.interpolate(x, scale_factor=reduction / stride, mode="bilinear")
            for x, reduction, stride in zip(self.body(images), self.reductions, STRIDES, strict=True)
        ]
