"""Filling a backbone from the checkpoint that its `init_cfg` names, strictly and without running code from it."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine.runner import checkpoint as model_zoo
from torch import Tensor, nn

from openvocab import compat  # noqa: F401
from openvocab.downloads import fetching
from openvocab.errors import UserError, check_keys, some_of, suggestion
from openvocab.models.building import describe_mismatches
from openvocab.models.pickled_modules import holds_module, inspecting, read_module_checkpoint
from openvocab.models.pickles import read_weights
from openvocab.models.ultralytics_layers import backbone_weights

# isort: split
from mmdet.models.backbones import pvt, swin

_MODEL_ZOOS = {
    "torchvision": model_zoo.get_torchvision_models,
    "open-mmlab": model_zoo.get_external_models,
    "openmmlab": model_zoo.get_external_models,
    "mmcls": model_zoo.get_mmcls_models,
}
_NOT_LEARNED = ("num_batches_tracked", "attn_mask", "relative_position_index")


@dataclass(frozen=True)
class Pretrained:
    """The weights that `init_cfg=dict(type="Pretrained", ...)` names.

    checkpoint: a file, a URL, or a name in one of MMEngine's model zoos, such as "torchvision://resnet50". Of a
        YOLOv8 that Ultralytics saved, only the backbone is read, so it needs no prefix.
    prefix: what the backbone's keys start with in it, such as "backbone.".
    """

    checkpoint: str
    prefix: str = ""

    @classmethod
    def from_config(cls, init_cfg: Mapping[str, Any]) -> "Pretrained":
        """Check an `init_cfg` of this type. Nothing is read yet."""
        check_keys("The backbone's `init_cfg`", init_cfg, ("type", "checkpoint", "prefix", "map_location"))
        if "checkpoint" not in init_cfg:
            raise UserError("The backbone's `init_cfg` needs a `checkpoint`: a file or a URL.")
        return cls(str(init_cfg["checkpoint"]), init_cfg.get("prefix") or "")

    def load_into(self, backbone: nn.Module) -> None:
        """Fill every weight of `backbone`. The checkpoint may also have layers that it lacks, such as a classifier."""
        wanted = {key: value for key, value in backbone.state_dict().items() if not key.endswith(_NOT_LEARNED)}
        own_names = {_canonical(key): key for key in wanted}
        given = _convert_original_layout(backbone, self._read(backbone))
        state = {own_names.get(_canonical(key), key): value for key, value in given.items()}
        if isinstance(backbone, swin.SwinTransformer):  # an ImageNet classifier has no norms on the stages' outputs
            state = {key: value for key, value in wanted.items() if re.match(r"norm\d\.", key)} | state

        layers = {_without_wrappers(key).split(".")[0] for key in wanted}
        extra = [key for key in state if key not in wanted and not key.endswith(_NOT_LEARNED)]
        mismatches = {
            "missing": [key for key in wanted if key not in state],
            "of another shape": [key for key in wanted if key in state and state[key].shape != wanted[key].shape],
            "unexpected": [key for key in extra if _without_wrappers(key).split(".")[0] in layers],
        }
        if found := describe_mismatches(mismatches):
            raise UserError(
                f"{self.checkpoint} does not fit the backbone. {found} Its keys are {some_of(given, 3)}. "
                "Use the backbone that it was trained with, or set `prefix` in `init_cfg`."
            )
        backbone.load_state_dict(backbone.state_dict() | {key: state[key] for key in wanted})

    def _read(self, backbone: nn.Module) -> dict[str, Tensor]:
        path = _local_file(self.checkpoint)
        if holds_module(path):
            with inspecting(path):
                state = backbone_weights(read_module_checkpoint(path), backbone)
        else:
            state = read_weights(path)
        if not self.prefix:
            return state
        prefix = self.prefix.removesuffix(".") + "."
        if not any(key.startswith(prefix) for key in state):
            raise UserError(
                f"No key of {self.checkpoint} starts with {prefix!r}. Its keys are {some_of(state, 3)}. "
                "Change `prefix` in `init_cfg`."
            )
        return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _without_wrappers(key: str) -> str:
    """Drop the names that `TimmBackbone` and timm's feature extractors put before a model's own."""
    return key.removeprefix("body.").removeprefix("model.")


def _canonical(key: str) -> str:
    """Give one spelling for a weight of a timm model and of its feature extractor, where `stem.0` is `stem_0`."""
    return _without_wrappers(key).replace(".", "_")


def _convert_original_layout(backbone: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Apply `convert_weights`, with which MMDetection's transformers take their authors' checkpoints."""
    if isinstance(backbone, swin.SwinTransformer) and backbone.convert_weights:
        return {key.removeprefix("backbone."): value for key, value in swin.swin_converter(state).items()}
    if isinstance(backbone, pvt.PyramidVisionTransformer) and backbone.convert_weights:
        is_converted = any(key.startswith("layers.") for key in state)
        return state if is_converted else pvt.pvt_convert(state)
    return state


def _local_file(checkpoint: str) -> Path:
    """Find the checkpoint on disk, or download it once to PyTorch's hub folder."""
    scheme, _, name = checkpoint.rpartition("://")
    if not scheme:
        return Path(checkpoint).expanduser()
    url = checkpoint
    if scheme in _MODEL_ZOOS:
        urls = _MODEL_ZOOS[scheme]()
        if name not in urls:
            raise UserError(f"There is no checkpoint {checkpoint}.{suggestion(name, urls)}")
        url = urls[name]
    if not url.startswith(("http://", "https://")):
        raise UserError(f"{checkpoint} can't be fetched. Download it, and give its path as `checkpoint`.")
    # Different URLs often end in the same name, such as model.pth.
    path = Path(torch.hub.get_dir(), "checkpoints", hashlib.sha256(url.encode()).hexdigest()[:12] + Path(url).suffix)
    if not path.exists():
        with fetching(checkpoint):
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), progress=False)
    return path
