"""The optimizer's wrapper: mixed precision, clipping, and the skipping of steps that are not finite."""

import math
from typing import Any, Literal

import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import Tensor, nn

from openvocab.errors import UserError, check_keys
from openvocab.hardware import autocast, choose_dtype


class GradientClipping:
    """MMEngine's `clip_grad`.

    type: "norm" scales the whole gradient down to `max_norm`. "value" clamps each entry to ± `clip_value`.
    norm_type: the order of the norm that is clipped and logged.
    """

    def __init__(
        self,
        type: Literal["norm", "value"] = "norm",
        max_norm: float | None = None,
        norm_type: float = 2,
        clip_value: float | None = None,
    ) -> None:
        limit, other = (max_norm, clip_value) if type == "norm" else (clip_value, max_norm)
        if type not in ("norm", "value") or limit is None or other is not None:
            raise UserError('`clip_grad` is either dict(max_norm=...) or dict(type="value", clip_value=...).')
        self.by_norm, self.limit, self.norm_type = type == "norm", limit, norm_type

    def __call__(self, parameters: list[Tensor]) -> Tensor:
        """Clip in place, and return the norm from before."""
        if self.by_norm:
            return nn.utils.clip_grad_norm_(parameters, self.limit, self.norm_type)
        norm = nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None], self.norm_type)
        nn.utils.clip_grad_value_(parameters, self.limit)
        return norm


@OPTIM_WRAPPERS.register_module()
class MixedPrecisionOptimWrapper(OptimWrapper):
    """Steps an optimizer without waiting for the GPU, if it is a fused one.

    precision: auto, fp32, fp16 (with loss scaling) or bf16.
    clip_grad: the arguments of `GradientClipping`, or None for none. It takes the place of `max_grad_norm`.
    max_grad_norm: short for `clip_grad=dict(max_norm=...)`.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        precision: str = "auto",
        max_grad_norm: float = math.inf,
        clip_grad: dict[str, Any] | Literal["max_grad_norm"] | None = "max_grad_norm",
    ) -> None:
        super().__init__(optimizer)
        clipping: dict[str, Any] = (
            {"max_norm": max_grad_norm} if clip_grad == "max_grad_norm" else clip_grad or {"max_norm": math.inf}
        )
        check_keys("clip_grad", clipping, ["type", "max_norm", "norm_type", "clip_value"])
        self.clip = GradientClipping(**clipping)
        self.device = optimizer.param_groups[0]["params"][0].device
        self.dtype = choose_dtype(precision, self.device)
        self.scaler = torch.GradScaler(self.device.type, init_scale=2.0**10, enabled=self.dtype == torch.float16)
        self._skips_on_device = False

    def autocast(self) -> torch.autocast:
        """The context for the forward pass."""
        return autocast(self.device, self.dtype)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self) -> Tensor:
        """Clip the gradient and update the weights, unless the gradient is not finite. Gives its norm."""
        optimizer = self.optimizer
        self.scaler.unscale_(optimizer)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        norm = self.clip(parameters)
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
