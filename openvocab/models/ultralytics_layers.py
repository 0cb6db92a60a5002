"""The numbered layers of a model that Ultralytics saved, and their weights under the names of MMYOLO's YOLOv8."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mmengine.registry import MODELS
from torch import Tensor, nn

from openvocab import compat  # noqa: F401
from openvocab.errors import UserError
from openvocab.models.pickled_modules import ModuleCheckpoint, PickledObject

# isort: split
from mmyolo.models.backbones import YOLOv8CSPDarknet

_BATCH_NORM_EPS = 1e-3


@MODELS.register_module()
class LinearSPPFDarknet(YOLOv8CSPDarknet):
    """YOLOv8's backbone as Ultralytics' early 8.4 releases build it: with no activation before the SPPF's pooling."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stage4[-1].conv1.activate = nn.Identity()


class Layer(NamedTuple):
    """What one of the numbered layers must be.

    class_name: Ultralytics' class.
    name: ours, if it has weights.
    inputs: the numbers of the layers that it reads. -1 is the one before.
    """

    class_name: str
    name: str = ""
    inputs: int | list[int] = -1


BACKBONE = [
    Layer("Conv", "stem"),
    *(Layer(kind, f"stage{stage}.{at}") for stage in (1, 2, 3, 4) for at, kind in enumerate(("Conv", "C2f"))),
    Layer("SPPF", "stage4.2"),
]
_CSP_NAMES = {
    r"^cv1\.": "main_conv.",
    r"^cv2\.": "final_conv.",
    r"^m\.(\d+)\.cv": r"blocks.\1.conv",
    r"^attn\.gl\.": "attn_block.guide_fc.",
    r"^attn\.proj_conv\.": "attn_block.project_conv.",
    r"^attn\.": "attn_block.",
}
# For each class, patterns in the names of its weights, and what replaces them.
_WEIGHT_NAMES: dict[str, Mapping[str, str]] = {
    "C2f": _CSP_NAMES,
    "C2fAttn": _CSP_NAMES,
    "SPPF": {"^cv": "conv"},
    "ImagePoolingAttn": {r"^projections\.(\d+)\.": r"projections.\1.conv."},
    "WorldDetect": {r"^cv2\.": "reg_preds.", r"^cv3\.": "cls_preds.", r"^cv4\.": "cls_contrasts."},
}
# Where a convolution's activation is not always SiLU, by the layer's class and the convolution's place in it.
_ACTIVATIONS = {("C2fAttn", "attn.proj_conv."): ["Identity"], ("SPPF", "cv1."): ["SiLU", "Identity"]}


def numbered_layers(checkpoint: ModuleCheckpoint) -> list[PickledObject]:
    """Give the model's layers in order, or none if it is not laid out as Ultralytics' are."""
    sequence = checkpoint.model.children.get("model")
    layers = list(sequence.children.values()) if sequence else []
    return layers if all("f" in layer.attributes for layer in layers) else []


def model_name(checkpoint: ModuleCheckpoint) -> str:
    """Name the model for a message, such as "DetectionModel (yolo11n.yaml)"."""
    architecture = checkpoint.model.attributes.get("yaml", {}).get("yaml_file")
    file_name = re.split(r"[/\\]", str(architecture))[-1]
    return checkpoint.model.class_name + (f" ({file_name})" if architecture else "")


def follows(layers: Sequence[PickledObject], layout: Sequence[Layer]) -> bool:
    """Tell whether the layers have the classes and the connections of a layout."""
    found = [(layer.class_name, layer.attributes["f"]) for layer in layers]
    return found == [(each.class_name, each.inputs) for each in layout]


def has_yolov8_backbone(checkpoint: ModuleCheckpoint) -> bool:
    """Tell whether the model's first layers are YOLOv8's backbone."""
    return follows(numbered_layers(checkpoint)[: len(BACKBONE)], BACKBONE)


def backbone_class(checkpoint: ModuleCheckpoint) -> type[YOLOv8CSPDarknet]:
    """Give the backbone that computes what a model's does, if `has_yolov8_backbone`."""
    activation = numbered_layers(checkpoint)[len(BACKBONE) - 1].children["cv1"].children["act"]
    return LinearSPPFDarknet if activation.class_name == "Identity" else YOLOv8CSPDarknet


def backbone_weights(checkpoint: ModuleCheckpoint, backbone: nn.Module) -> dict[str, Tensor]:
    """Give the weights of a YOLOv8's or a YOLO-World's backbone, as `backbone` names them."""
    if not has_yolov8_backbone(checkpoint):
        raise UserError(
            f"{checkpoint.path} is a {model_name(checkpoint)}, which lacks YOLOv8's backbone. "
            "Name a YOLOv8 file, such as yolov8s.pt."
        )
    kind = backbone_class(checkpoint)
    if not isinstance(backbone, kind) or isinstance(backbone, LinearSPPFDarknet) != (kind is LinearSPPFDarknet):
        raise UserError(f"{checkpoint.path} holds another backbone. Set the backbone's `type` to {kind.__name__!r}.")
    state = renamed_weights(checkpoint, BACKBONE)
    if "stem.bn.weight" not in state:
        raise UserError(
            f"{checkpoint.path} was saved with its BatchNorms merged into the convolutions, and a backbone needs them. "
            "Name the file that training wrote, such as best.pt."
        )
    return state


def renamed_weights(checkpoint: ModuleCheckpoint, layout: Sequence[Layer]) -> dict[str, Tensor]:
    """Give the weights of the first layers, which follow `layout`, under our names."""
    state = {}
    for number, (layer, wanted) in enumerate(zip(numbered_layers(checkpoint), layout, strict=False)):
        if change := _changed_setting(layer):
            raise UserError(
                f"Layer {number} of {checkpoint.path} has {change}, and YOLOv8's does not. "
                "Only Ultralytics' own architectures load."
            )
        for key, value in _weights(layer).items():
            for theirs, ours in _WEIGHT_NAMES.get(wanted.class_name, {}).items():
                key = re.sub(theirs, ours, key)
            state[f"{wanted.name}.{key}"] = value
    return state


def _weights(layer: PickledObject) -> dict[str, Tensor]:
    """Give a layer's weights. Only the sum of a BatchNorm's variance and its eps counts, so any eps becomes ours."""
    state = layer.state_dict()
    for prefix, module in layer.named_modules():
        if "running_var" in module.attributes["_buffers"]:
            state[f"{prefix}running_var"] = state[f"{prefix}running_var"] + (module.attributes["eps"] - _BATCH_NORM_EPS)
    return state


def _changed_setting(layer: PickledObject) -> str | None:
    """Describe a setting that differs from YOLOv8's, and that the shapes of the weights would not show."""
    for prefix, module in layer.named_modules():
        settings = module.attributes
        if "act" in module.children:
            activation = module.children["act"].class_name
            if activation not in _ACTIVATIONS.get((layer.class_name, prefix), ["SiLU"]):
                return f"the activation {activation}"
        if module.class_name == "Bottleneck" and settings["add"] != (layer.class_name == "C2f"):
            return f"shortcut={settings['add']}"
        if module.class_name == "SPPF" and settings.get("add"):
            return "shortcut=True"
        if module.class_name == "MaxPool2d" and settings["kernel_size"] != 5:
            return f"a pooling size of {settings['kernel_size']}"
        if module.class_name == "Upsample" and settings["mode"] != "nearest":
            return f"{settings['mode']} upsampling"
    if layer.class_name == "Conv" and (stride := layer.children["conv"].attributes["stride"]) != (2, 2):
        return f"the stride {stride}"
    return None
