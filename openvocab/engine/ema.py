"""The moving average of the weights."""

import math

import torch
from mmengine.model import BaseAveragedModel
from mmengine.registry import MODELS
from torch import nn


@MODELS.register_module()
class FusedExpMomentumEMA(BaseAveragedModel):
    """MMYOLO's `ExpMomentumEMA` of weights and buffers, in one call for all tensors.

    momentum: the weight of the newest step, once the average has settled.
    gamma: the number of steps over which it settles.
    """

    def __init__(self, model: nn.Module, momentum: float = 0.0001, gamma: float = 2000) -> None:
        super().__init__(model, update_buffers=True)
        self.momentum, self.gamma = momentum, gamma
        frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        state = model.state_dict()
        names = [name for name, value in state.items() if value.is_floating_point() and name not in frozen]
        self.sources, self.averages = [state[name] for name in names], [self.avg_parameters[name] for name in names]

    def update_parameters(self, model: nn.Module) -> None:
        steps = int(self.steps)
        weight = (1 - self.momentum) * math.exp(-(1 + steps) / self.gamma) + self.momentum
        torch._foreach_lerp_(self.averages, self.sources, weight if steps else 1.0)
        self.steps += 1
