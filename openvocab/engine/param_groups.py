"""Which learning rate and weight decay each parameter gets."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mmengine.logging import MMLogger
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from openvocab.errors import UserError, check_keys

_NORMS = nn.modules.batchnorm._NormBase | nn.GroupNorm | nn.LayerNorm


@dataclass(frozen=True)
class ParamwiseRules:
    """MMEngine's `paramwise_cfg`, except that biases, norms and other vectors have no weight decay by default.

    custom_keys: for parameters whose name contains the key, `lr_mult` or `lr`, and `decay_mult` or `weight_decay`.
        The longest key applies. Its decay is multiplied by that of the parameter's kind, so vectors stay exempt.
    bias_lr_mult: for the biases of layers other than norms, unless a custom key sets their rate.
    bias_decay_mult, norm_decay_mult, dwconv_decay_mult: for those biases, for norms, and for depthwise convolutions.
    flat_decay_mult: for all other vectors and scalars.
    bypass_duplicate: changes nothing, since a shared parameter is always listed once.
    """

    custom_keys: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    bias_lr_mult: float = 1
    bias_decay_mult: float | None = None
    norm_decay_mult: float | None = None
    dwconv_decay_mult: float = 1
    flat_decay_mult: float = 0
    bypass_duplicate: bool = True

    def key_of(self, name: str) -> str | None:
        """The custom key that applies to a parameter."""
        return max((key for key in self.custom_keys if key in name), key=len, default=None)

    def multipliers(self, layer: nn.Module, parameter: nn.Parameter) -> tuple[float, float]:
        """The rate's and the decay's, by the kind of parameter alone."""
        if isinstance(layer, _NORMS):
            return 1, self.flat_decay_mult if self.norm_decay_mult is None else self.norm_decay_mult
        if parameter is layer._parameters.get("bias"):
            return self.bias_lr_mult, self.flat_decay_mult if self.bias_decay_mult is None else self.bias_decay_mult
        if isinstance(layer, nn.Conv2d) and layer.in_channels == layer.groups:
            return 1, self.dwconv_decay_mult
        return 1, 1 if parameter.ndim > 1 else self.flat_decay_mult


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class GroupedOptimWrapperConstructor(DefaultOptimWrapperConstructor):
    """Puts parameters with equal settings into one group, so that a fused optimizer makes few calls.

    paramwise_cfg: the fields of `ParamwiseRules`.
    """

    def __init__(self, optim_wrapper_cfg: dict[str, Any], paramwise_cfg: dict[str, Any] | None = None) -> None:
        super().__init__(optim_wrapper_cfg, {"custom_keys": {}} | (paramwise_cfg or {}))
        check_keys("paramwise_cfg", self.paramwise_cfg, ParamwiseRules.__dataclass_fields__)
        self.rules = ParamwiseRules(**self.paramwise_cfg)
        for key, settings in self.rules.custom_keys.items():
            check_keys(f"paramwise_cfg.custom_keys.{key}", settings, ["lr_mult", "decay_mult", "lr", "weight_decay"])

    def add_params(self, params: list[dict[str, Any]], module: nn.Module) -> None:
        groups, decays_by_key = defaultdict(list), defaultdict(list)
        for name, layer, parameter in _trained_parameters(module):
            key = self.rules.key_of(name)
            custom = {} if key is None else self.rules.custom_keys[key]
            lr_mult, decay_mult = self.rules.multipliers(layer, parameter)
            lr = custom.get("lr", self.base_lr * custom.get("lr_mult", lr_mult))
            decay = custom.get("weight_decay", (self.base_wd or 0) * custom.get("decay_mult", 1)) * decay_mult
            groups[lr, decay].append(parameter)
            decays_by_key[key].append(decay_mult)
        for key, custom in self.rules.custom_keys.items():
            if not any(key in name for name, _ in module.named_parameters()):  # a base config's, for another model
                MMLogger.get_current_instance().warning(f"No parameter's name has {key!r}, of `custom_keys`, in it.")
            elif custom.get("decay_mult", custom.get("weight_decay")) and set(decays_by_key[key]) == {0}:
                raise UserError(
                    f"The weight decay of {key!r} in `custom_keys` would do nothing: it has only biases, norms or "
                    "other vectors. Set bias_decay_mult, norm_decay_mult or flat_decay_mult too."
                )
        params += [{"params": members, "lr": lr, "weight_decay": decay} for (lr, decay), members in groups.items()]


def _trained_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Parameter]]:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            yield name, model.get_submodule(name.rpartition(".")[0]), parameter
