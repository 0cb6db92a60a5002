"""The optimizer: mixed precision, parameter groups, the schedule, and the moving average of the weights."""

import math
from collections import defaultdict
from typing import Any

import torch
from mmengine.model import BaseAveragedModel
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from mmengine.optim.scheduler import _ParamScheduler
from mmengine.registry import MODELS, OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS, PARAM_SCHEDULERS
from torch import Tensor, nn

from openvocab.hardware import choose_dtype


@OPTIM_WRAPPERS.register_module()
class MixedPrecisionOptimWrapper(OptimWrapper):
    """precision: auto, fp32, fp16 (with loss scaling) or bf16. max_grad_norm: the gradient is clipped to this."""

    def __init__(self, optimizer: torch.optim.Optimizer, precision: str = "auto", max_grad_norm: float = math.inf):
        super().__init__(optimizer)
        self.device, self.max_grad_norm = optimizer.param_groups[0]["params"][0].device, max_grad_norm
        self.dtype = choose_dtype(precision, self.device)
        self._skips_on_device = False
        self.scaler = torch.GradScaler(self.device.type, init_scale=2.0**10, enabled=self.dtype == torch.float16)

    def autocast(self) -> torch.autocast:
        # Each weight is used once in a pass, and a cached cast would not belong to a CUDA graph.
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self) -> Tensor:
        """Clip the gradient and update the weights, unless the gradient is not finite. Gives its norm."""
        optimizer = self.optimizer
        self.scaler.unscale_(optimizer)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        norm = nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        if self._skips_on_device:
            optimizer.found_inf = (~norm.isfinite()).float()  # how a GradScaler tells a fused optimizer
            optimizer.step()
        elif norm.isfinite():
            optimizer.step()
            # Not sooner: SGD would leave its momentum uninitialised if it skipped its first step.
            self._skips_on_device = all(group.get("fused") for group in optimizer.param_groups)
        self.scaler.update()
        return norm

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if scaler := state.pop("scaler"):
            self.scaler.load_state_dict(scaler)
        super().load_state_dict(state)


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class GroupedOptimWrapperConstructor(DefaultOptimWrapperConstructor):
    """Few groups, so that a fused optimizer makes few calls. Biases, norms and scales have no weight decay.

    `paramwise_cfg.custom_keys` gives `lr_mult` and `decay_mult` to parameters whose name has the key.
    """

    def __init__(self, optim_wrapper_cfg: dict[str, Any], paramwise_cfg: dict[str, Any] | None = None) -> None:
        super().__init__(optim_wrapper_cfg, {"custom_keys": {}} | (paramwise_cfg or {}))

    def add_params(self, params: list[dict[str, Any]], module: nn.Module) -> None:
        custom, groups = self.paramwise_cfg["custom_keys"], defaultdict(list)
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                own = custom.get(max((key for key in custom if key in name), key=len, default=None), {})
                decay = (self.base_wd or 0) * own.get("decay_mult", 1) * (parameter.ndim > 1)
                groups[self.base_lr * own.get("lr_mult", 1), decay].append(parameter)
        params += [{"params": members, "lr": lr, "weight_decay": decay} for (lr, decay), members in groups.items()]


@PARAM_SCHEDULERS.register_module()
class WarmupLinearLR(_ParamScheduler):
    """By optimizer step: each group's own rate, times a ramp up from 0, times a line down to `end_factor`.

    warmup: the ramp's share of all steps.
    """

    def __init__(self, optimizer: Any, warmup: float, end: int, end_factor: float = 0.01, **_: Any) -> None:
        self.warmup, self.end_factor = warmup, end_factor
        super().__init__(optimizer, "lr", end=end, by_epoch=False)

    def _get_value(self) -> list[float]:
        ramp = min(1, (self.last_step + 1) / max(1, self.warmup * self.end))
        return [rate * ramp * (1 - (1 - self.end_factor) * self.last_step / self.end) for rate in self.base_values]

    def state_dict(self) -> dict[str, Any]:
        """Only the position, so that a resumed run may be made longer."""
        return {"last_step": self._global_step, "_global_step": self._global_step}


@MODELS.register_module()
class FusedExpMomentumEMA(BaseAveragedModel):
    """MMYOLO's `ExpMomentumEMA` of weights and buffers, in one call for all tensors."""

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
