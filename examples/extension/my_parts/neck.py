"""A neck for YOLO-World: RepVL-PAN, with each output's channels reweighted by the whole map."""

from mmengine.registry import MODELS
from timm.layers import SqueezeExcite
from torch import nn

from yolo_world.neck import RepVLPAN


@MODELS.register_module()
class ExcitedPAN(RepVLPAN):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.excite = nn.ModuleList(SqueezeExcite(round(each * self.widen_factor)) for each in self.out_channels)

    def forward(self, features, guides):
        return [excite(x) for excite, x in zip(self.excite, super().forward(features, guides), strict=True)]
