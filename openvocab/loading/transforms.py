"""Building the transforms of a `pipeline`, and refusing those that can't run after the mosaic."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from mmcv import transforms as mmcv_transforms
from mmengine.registry import TRANSFORMS

from openvocab.errors import UserError
from openvocab.loading.registries import build_part, find_type, nested_configs, require_type

Transform = Callable[[dict[str, Any]], dict[str, Any] | None]

SECTION = "train_dataloader.pipeline"

# The loader does the work of these steps, as with these arguments. The model decides whether there are masks.
_BUILT_IN_STEPS = ("LoadImageFromFile", "LoadAnnotations", "PackDetInputs")
_BUILT_IN_ARGUMENTS = {
    "backend_args": None,
    "to_float32": False,
    "with_bbox": True,
    "with_label": True,
    "with_seg": False,
    "poly2mask": True,
}
_FREE_ARGUMENTS = ("type", "_scope_", "with_mask", "meta_keys")


@runtime_checkable
class _MultiImageTransform(Protocol):
    def get_indexes(self, dataset: object) -> object: ...


def build_transforms(configs: Sequence[dict[str, Any]]) -> list[Transform]:
    """Build a pipeline's transforms, without the loading and packing steps."""
    if not isinstance(configs, list | tuple):
        raise UserError(f"{SECTION} must be a list of transforms, such as [dict(type='RandomFlip', prob=0.5)].")
    steps = [config for config in configs if not is_built_in_step(config, SECTION)]
    for config in nested_configs(steps):
        if kind := find_type(TRANSFORMS, config["type"]):
            _check_supported(kind)
    return [build_part(TRANSFORMS, config, SECTION) for config in steps]


def is_built_in_step(config: dict[str, Any], section: str) -> bool:
    """Tell whether a step only loads or packs, as the loader does anyway. Asking it for more is a `UserError`."""
    kind = require_type(TRANSFORMS, config, section)
    if kind.__name__ not in _BUILT_IN_STEPS or not kind.__module__.startswith(("mmcv.", "mmdet.", "mmyolo.")):
        return False
    for key, value in config.items():
        if key not in _FREE_ARGUMENTS and (key, value) not in _BUILT_IN_ARGUMENTS.items():
            raise UserError(
                f"{section}: the loader does the work of {kind.__name__} itself, and has no {key}={value!r}. "
                "Remove that argument, or the step."
            )
    return True


def _check_supported(kind: type) -> None:
    from mmdet.datasets import transforms as mmdet_transforms

    loading = (mmcv_transforms.LoadImageFromFile, mmcv_transforms.LoadAnnotations)
    packing = (mmdet_transforms.PackDetInputs, mmdet_transforms.ToTensor, mmdet_transforms.ImageToTensor)
    if issubclass(kind, _MultiImageTransform):
        advice = "needs several images, and the pipeline gets one. Use `mosaic` and `mixup` in `augmentation`"
    elif issubclass(kind, loading + packing):
        advice = "loads or packs a sample, which the loader does itself. Remove it"
    elif issubclass(kind, mmcv_transforms.Normalize):
        advice = "would normalise the pixels twice, since the model does it. Remove it"
    else:
        return
    raise UserError(f"{SECTION}: {kind.__name__} {advice}.")
