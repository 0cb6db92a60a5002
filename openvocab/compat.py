"""Patches that let the last OpenMMLab releases run on current Python and PyTorch without a compiler.

Import this before them.
"""

import importlib.machinery
import importlib.util
import pkgutil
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

        def missing(*args: object, **kwargs: Any) -> None:
            raise NotImplementedError(f"The operator {name} needs a compiled mmcv, and mmcv-lite is installed.")

        return missing


def _restore_find_loader() -> None:
    """MMEngine and MMCV look for `mmcv._ext` with `pkgutil.find_loader`, which Python 3.14 removed."""

    def find_loader(name: str) -> object:
        spec = importlib.util.find_spec(name)
        return spec.loader if spec else None

    vars(pkgutil).setdefault("find_loader", find_loader)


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


def _hide_warnings() -> None:
    """Hide the warnings of our dependencies that users can do nothing about, or need not."""
    for category in (FutureWarning, DeprecationWarning):
        warnings.filterwarnings("ignore", category=category, module=r"(mmengine|mmcv|mmdet|mmyolo|torch\.jit)\.")
    # Backslashes in MMDetection's docstrings, when its installer did not compile it.
    warnings.filterwarnings("ignore", category=SyntaxWarning, module=r".*\bmm(engine|cv|det|yolo)\b")
    for message in (
        "torch.meshgrid: in an upcoming release",
        "Setting (OMP|MKL)_NUM_THREADS environment variable",  # to 1 for each rank, as torchrun does
        # DDP's false alarm: a channels-last 1x1 kernel has the same memory layout under either set of strides.
        r"Grad strides do not match bucket view strides(?s:.*)grad.sizes\(\) = \[\d+, \d+, 1, 1\]",
    ):
        warnings.filterwarnings("ignore", message)


_hide_warnings()
_restore_find_loader()
_supply_operators()
_find_packages_without_pkg_resources()
_find_our_configs()
