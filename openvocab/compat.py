"""Mends that let the last OpenMMLab releases run on current PyTorch without a compiler. Import this before them."""

import importlib.machinery
import importlib.util
import sys
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mmengine.config.config
import mmengine.hub.hub
import torch
import torchvision

from openvocab.files import CONFIGS


class _OperatorsWithoutKernels(types.ModuleType):
    """Stands in for `mmcv._ext`, which `mmdet.models` imports and mmcv-lite lacks."""

    @staticmethod
    def nms(boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float, offset: int) -> torch.Tensor:
        return torchvision.ops.nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores, iou_threshold)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"The operator {name} needs a compiled mmcv, and mmcv-lite is installed.")

        return missing


def _supply_operators() -> None:
    if "mmcv._ext" in sys.modules or importlib.util.find_spec("mmcv._ext"):
        return
    operators = sys.modules["mmcv._ext"] = _OperatorsWithoutKernels("mmcv._ext")
    operators.__spec__ = importlib.machinery.ModuleSpec("mmcv._ext", None)
    # Otherwise deformable attention calls the missing kernel on a GPU, and not its PyTorch version.
    vars(importlib.import_module("mmcv.ops.multi_scale_deform_attn"))["IS_CUDA_AVAILABLE"] = False


def _find_packages_without_pkg_resources() -> None:
    """`_base_ = "mmyolo::..."` looks the package up through pkg_resources, which setuptools no longer has."""
    for module in (mmengine.config.config, mmengine.hub.hub):
        module.is_installed = lambda package: importlib.util.find_spec(package) is not None
        module.get_installed_path = lambda package: str(Path(importlib.import_module(package).__path__[0]))


def _find_our_configs() -> None:
    """`_base_ = "openvocab::..."` names a packaged config. MMEngine knows only OpenMMLab's own packages."""
    find, prefix = mmengine.config.Config._get_cfg_path, "openvocab::"
    mmengine.config.Config._get_cfg_path = staticmethod(
        lambda path, parent: find(path.replace(prefix, f"{CONFIGS}/"), parent)
    )


# These releases use interfaces that PyTorch has deprecated, and users can do nothing about it.
for _category in (FutureWarning, DeprecationWarning):
    warnings.filterwarnings("ignore", category=_category, module=r"(mmengine|mmcv|mmdet|mmyolo|torch\.jit)\.")
warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")
_supply_operators()
_find_packages_without_pkg_resources()
_find_our_configs()
