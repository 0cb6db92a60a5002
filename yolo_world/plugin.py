"""What this package adds to openvocab: its parts, the authors' weights by name, and Ultralytics' files."""

from functools import partial
from typing import TYPE_CHECKING

from openvocab.plugins import NamedModel, Plugin

if TYPE_CHECKING:  # every command imports this module, and most need no PyTorch
    from torch import Tensor

    from openvocab.models.model_file import SavedModel
    from openvocab.models.pickled_modules import ModuleCheckpoint

_V1 = "yolo_world_{}_clip_base_dual_vlpan_2e-3adamw_32xb16_100e_o365_goldg{}_train_pretrained-{}.pth".format
_V2 = "yolo_world_v2_{}_obj365v1_goldg{}_pretrain{}-{}.pth".format
_SEG = "yolo_world_seg_{}_dual_vlpan_2e-4_80e_8gpus_{}_finetune_lvis-{}.pth".format
_CC3M, _LARGE_INPUT = "_cc3mlite", "_1280ft"

_MEGABYTES = {"s": 50, "m": 120, "l": 190, "x": 300, "xl": 430}  # in float32, without the text tower
_CLIP_MEGABYTES, _LARGE_CLIP_MEGABYTES = 250, 490
FILES = {
    "v1-s": _V1("s", "", "18bea4d2"),
    "v1-m": _V1("m", "", "2b7bd1be"),
    "v1-l": _V1("l", "", "0e566235"),
    "v1-l-cc3m": _V1("l", _CC3M, "7a5eea3b"),
    "v1-x": _V1("x", _CC3M, "8cf6b025"),
    "v2-s": _V2("s", "", "", "55b943ea"),
    "v2-m": _V2("m", "", "", "c6237d5b"),
    "v2-l": _V2("l", "", "", "a82b1fe3"),
    "v2-l-cc3m": _V2("l", _CC3M, "", "ca93cd1f"),
    "v2-l-clip-large": "yolo_world_v2_l_clip_large_o365v1_goldg_pretrain-8ff2e744.pth",
    "v2-x": _V2("x", _CC3M, "", "8698fbfa"),
    "v2-xl": _V2("xl", _CC3M, "", "5daf1395"),
    "v2-s-1280": _V2("s", "", _LARGE_INPUT, "fc4ff4f7"),
    "v2-m-1280": _V2("m", "", _LARGE_INPUT, "77d0346d"),
    "v2-l-1280": _V2("l", "", _LARGE_INPUT, "9babe3f6"),
    "v2-x-1280": _V2("x", _CC3M, _LARGE_INPUT, "14996a36"),
    "v2.1-s": "s_stage1-d1c1d7d8.pth",
    "v2.1-m": "m_stage1-7e1e5299.pth",
    "v2.1-l": "l_stage1-7d280586.pth",
    "v2.1-x": "x_stage1-62b674ad.pth",
    "v2.1-s-1280": "s_stage2-4466ab94.pth",
    "v2.1-m-1280": "m_stage2-9987dcb1.pth",
    "v2.1-l-1280": "l_stage2-b3e3dc3f.pth",
    "seg-m": _SEG("m", "seghead", "7bca59a7"),
    "seg-l": _SEG("l", "seghead", "5a642d30"),
    "seg-m-lvis": _SEG("m", "allmodules", "ca465825"),
    "seg-l-lvis": _SEG("l", "allmodules", "8c58c916"),
}


def _download(repository: str, file: str, input_size: int) -> "SavedModel":
    from yolo_world.published import download

    return download(repository, file, input_size)


def _convert(state: dict[str, "Tensor"]) -> "SavedModel | None":
    from yolo_world.published import convert

    return convert(state)


def _convert_module(checkpoint: "ModuleCheckpoint") -> "SavedModel | None":
    from yolo_world.ultralytics_files import convert

    return convert(checkpoint)


def _description(name: str, scale: str) -> str:
    if name.startswith("seg"):
        return "masks as well as boxes"
    if name.endswith("1280"):
        return "small objects, at 1280 pixels"
    return "video, and fine-tuning on a CPU" if scale == "s" else "video, and fine-tuning on a GPU"


def _named(name: str, file: str) -> NamedModel:
    repository = "wondervictor/YOLO-World-V2.1" if name.startswith("v2.1") else "wondervictor/YOLO-World"
    size = 1280 if name.endswith("1280") else 640
    scale = name.split("-")[1]
    text_megabytes = _LARGE_CLIP_MEGABYTES if name.endswith("clip-large") else _CLIP_MEGABYTES
    return NamedModel(
        _description(name, scale),
        partial(_download, repository, file, size),
        megabytes=_MEGABYTES[scale] + text_megabytes,
        licence="GPL-3.0",
    )


PLUGIN = Plugin(
    parts=("yolo_world.detector", "yolo_world.neck", "yolo_world.loss"),
    named_models={f"yolo-world-{name}": _named(name, file) for name, file in FILES.items()},
    convert=_convert,
    convert_module=_convert_module,
)
