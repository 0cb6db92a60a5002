"""Any backbone of MMDetection, MMYOLO or timm, as feature maps at the strides that a detector asks for."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from mmengine.registry import MODELS, WEIGHT_INITIALIZERS
from torch import Tensor, nn
from torch.nn import functional

from openvocab.downloads import fetching
from openvocab.errors import UserError, check_keys, suggestion
from openvocab.models.building import part_class
from openvocab.models.pretrained import Pretrained

_PROBE_SIZE = 64


class PixelNorm(NamedTuple):
    """How a backbone's input is made from pixels of 0 to 255: (pixels − mean) / std.

    mean, std: for each channel, in the order in which the backbone reads them, as in MMDetection's `data_preprocessor`.
    bgr: whether that order is BGR, and not RGB.
    """

    mean: Sequence[float] = (0, 0, 0)
    std: Sequence[float] = (255, 255, 255)
    bgr: bool = False


UNIT_RGB = PixelNorm()
IMAGENET = PixelNorm((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
_IMAGENET_BGR = PixelNorm(IMAGENET.mean[::-1], IMAGENET.std[::-1], bgr=True)
_RAW_BGR = PixelNorm(std=(1, 1, 1), bgr=True)
_CAFFE = _RAW_BGR._replace(mean=_IMAGENET_BGR.mean)

# As in the configs of their published weights. The others of MMDetection use ImageNet's, and MMYOLO's 0 to 1.
_PIXEL_NORMS = {
    "CSPDarknet": _RAW_BGR,
    "YOLOXCSPDarknet": _RAW_BGR,
    "Darknet": UNIT_RGB,
    "RegNet": _IMAGENET_BGR,
    "SSDVGG": IMAGENET._replace(std=(1, 1, 1)),
    "CSPNeXt": UNIT_RGB,
}
# From scratch these read 0 to 1, and their published weights don't, so a config with weights must say. For example:
_STATED_PIXEL_NORMS = {"CSPNeXt": _IMAGENET_BGR, "PPYOLOECSPResNet": IMAGENET}


@runtime_checkable
class _InitialisesItself(Protocol):
    def init_weights(self) -> None: ...


@MODELS.register_module()
class TimmBackbone(nn.Module):
    """Gives the (B, C, H, W) feature maps of one of timm's models.

    name: the model, with its weights' tag, such as "resnet50.a1_in1k".
    pretrained: whether training starts from those weights. Only `init_weights` fetches them.
    out_indices: which of timm's feature maps to give.
    drop_path_rate: of stochastic depth, for the models that have it.
    """

    def __init__(
        self,
        name: str,
        pretrained: bool = True,
        out_indices: Sequence[int] = (-4, -3, -2, -1),
        drop_path_rate: float | None = None,
    ) -> None:
        super().__init__()
        self.name, self.pretrained = name, pretrained
        self.out_indices, self.drop_path_rate = tuple(out_indices), drop_path_rate
        self.body = self.create_body(pretrained=False)
        published = vars(self.body)["pretrained_cfg"]
        mean, std = (tuple(255 * each for each in published[key]) for key in ("mean", "std"))
        self.pixel_norm = PixelNorm(mean, std)
        self.channels_last_maps = vars(self.body).get("output_fmt") == "NHWC"

    def create_body(self, pretrained: bool) -> nn.Module:
        """Build timm's feature extractor, for images of any size where the model allows that."""
        import timm  # slow to import, and most models have no need of it

        if ":" in self.name or not timm.is_model(self.name):  # a prefix would have it fetch a config from anywhere
            raise UserError(f"{self.name!r} is not one of timm's models.")
        options: dict[str, Any] = {"out_indices": self.out_indices, "drop_path_rate": self.drop_path_rate}
        if timm.models.is_model_in_modules(
            self.name, ["vision_transformer", "vision_transformer_hybrid", "deit", "eva"]
        ):
            options |= {"dynamic_img_size": True, "dynamic_img_pad": True}
        elif timm.models.is_model_in_modules(self.name, ["swin_transformer", "swin_transformer_v2"]):
            options["strict_img_size"] = False
        with fetching(f"the backbone {self.name}"):
            return timm.create_model(self.name, pretrained, features_only=True, **options)

    def init_weights(self) -> None:
        """Fetch and load the weights of the name's tag, if `pretrained`."""
        if self.pretrained:
            self.body.load_state_dict(self.create_body(pretrained=True).state_dict())

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.body(images)
        return [x.permute(0, 3, 1, 2) for x in maps] if self.channels_last_maps else maps


class BackboneAdapter(nn.Module):
    """Normalises a backbone's input, and chooses the maps at the wanted strides from its output.

    It stands beside the backbone and not around it, so that the backbone's weights keep their usual names.

    backbone: it is run once, to find the `channels` of the chosen maps.
    strides: the wanted ones. If all maps have one stride, as a ViT's do, the last ones are resized to these.
    pixel_norm: what the backbone expects.
    frozen: whether its weights and BatchNorm statistics stay as they are in training.
    pretrained: the weights that training starts from, if any.
    """

    def __init__(
        self,
        backbone: nn.Module,
        strides: Sequence[int],
        pixel_norm: PixelNorm,
        frozen: bool = False,
        pretrained: Pretrained | None = None,
    ) -> None:
        super().__init__()
        self.strides, self.pixel_norm, self.frozen, self.pretrained = tuple(strides), pixel_norm, frozen, pretrained
        self.mean: Tensor
        self.std: Tensor
        for name, values in (("mean", pixel_norm.mean), ("std", pixel_norm.std)):
            self.register_buffer(name, torch.tensor([each / 255 for each in values])[:, None, None], persistent=False)
        if frozen:
            backbone.requires_grad_(False)

        maps = _probe(backbone)
        found = [round(_PROBE_SIZE / x.shape[2]) for x in maps]
        last_at_stride = {stride: index for index, stride in enumerate(found)}
        self.resizes = len(last_at_stride) == 1 and len(maps) >= len(strides)
        if self.resizes:
            self.indices = list(range(len(maps)))[-len(strides) :]
        elif last_at_stride.keys() >= set(strides):
            self.indices = [last_at_stride[stride] for stride in strides]
        else:
            raise UserError(
                f"The backbone gives maps at strides {found}, and the detector needs {list(strides)}. "
                "Set the backbone's `out_indices`."
            )
        self.channels = [maps[index].shape[1] for index in self.indices]
        # A transformer's trace holds the padding and the position embeddings of one image size.
        self.traces_any_shape = not (self.resizes or any(isinstance(each, nn.LayerNorm) for each in backbone.modules()))

    def init_weights_of(self, backbone: nn.Module) -> None:
        """Load the checkpoint that `init_cfg` names, or else let the backbone initialise itself."""
        if self.pretrained:
            self.pretrained.load_into(backbone)
        elif isinstance(backbone, _InitialisesItself):
            backbone.init_weights()

    def normalise(self, images: Tensor) -> Tensor:
        """Make the backbone's input from (B, 3, H, W) RGB in [0, 1]."""
        if self.pixel_norm == UNIT_RGB:
            return images
        return ((images.flip(1) if self.pixel_norm.bgr else images) - self.mean) / self.std

    def forward(self, backbone: nn.Module, inputs: Tensor) -> list[Tensor]:
        """Give a (B, C, H / stride, W / stride) map for each stride. inputs: (B, 3, H, W) from `normalise`."""
        if self.frozen and backbone.training:
            backbone.eval()
        outputs = backbone(inputs)
        maps = [outputs[index] for index in self.indices]
        if not self.resizes:
            return maps
        height, width = inputs.shape[2:]
        return [
            functional.interpolate(x, (height // stride, width // stride), mode="bilinear")
            for x, stride in zip(maps, self.strides, strict=True)
        ]


def build_backbone(
    config: Mapping[str, Any], strides: Sequence[int], default_norm: PixelNorm
) -> tuple[nn.Module, BackboneAdapter]:
    """Build a backbone and its adapter. No weights are read yet.

    config: the backbone's own, which may also have `frozen` and `pixel_norm` (the fields of `PixelNorm`).
    strides: of the maps that the detector needs.
    default_norm: for a backbone that is none of MMDetection's, MMYOLO's or timm's.
    """
    arguments = dict(config)
    frozen, stated_norm = arguments.pop("frozen", False), arguments.pop("pixel_norm", None)
    pretrained = _take_pretrained(arguments)
    backbone = MODELS.build(arguments | {"type": part_class(config, MODELS)})
    if stated_norm is not None:
        pixel_norm = _checked_pixel_norm(stated_norm)
    elif pretrained and (example := _STATED_PIXEL_NORMS.get(type(backbone).__name__)):
        raise UserError(
            f"Give the backbone the `pixel_norm` that its weights were trained with, such as {example._asdict()}."
        )
    else:
        pixel_norm = _own_pixel_norm(backbone, config) or default_norm
    return backbone, BackboneAdapter(backbone, strides, pixel_norm, frozen, pretrained)


def _take_pretrained(arguments: dict[str, Any]) -> Pretrained | None:
    """Take a checkpoint out of the backbone's arguments, since MMEngine would only warn if it did not fit."""
    if isinstance(arguments.get("pretrained"), str):
        raise UserError("Name the backbone's weights as init_cfg=dict(type='Pretrained', checkpoint=...).")
    init_cfg = arguments.pop("init_cfg", None) or []
    entries = [init_cfg] if isinstance(init_cfg, Mapping) else init_cfg
    checkpoints = [each for each in entries if each.get("type") == "Pretrained"]
    if checkpoints and len(entries) > 1:
        raise UserError("A checkpoint sets all of the backbone's weights. Leave the other entries out of `init_cfg`.")
    for entry in entries:
        if entry.get("type") not in WEIGHT_INITIALIZERS.module_dict:
            advice = suggestion(str(entry.get("type")), WEIGHT_INITIALIZERS.module_dict)
            raise UserError(f"The backbone's `init_cfg` has the unknown type {entry.get('type')}.{advice}")
    if entries and not checkpoints:
        arguments["init_cfg"] = init_cfg
    return Pretrained.from_config(checkpoints[0]) if checkpoints else None


def _checked_pixel_norm(config: Mapping[str, Any]) -> PixelNorm:
    check_keys("The backbone's `pixel_norm`", config, PixelNorm._fields)
    norm = PixelNorm(**config)
    if not all(isinstance(each, list | tuple) and len(each) == 3 for each in (norm.mean, norm.std)) or 0 in norm.std:
        raise UserError("`pixel_norm` needs three values for `mean`, and three other than 0 for `std`.")
    return PixelNorm(tuple(norm.mean), tuple(norm.std), norm.bgr)


def _own_pixel_norm(backbone: nn.Module, config: Mapping[str, Any]) -> PixelNorm | None:
    """Tell the normalisation from the architecture. It can't depend on `init_cfg`, which a model file lacks."""
    if isinstance(backbone, TimmBackbone):
        return backbone.pixel_norm
    if config.get("style") == "caffe":
        return _CAFFE
    for kind in type(backbone).__mro__:
        if library_norm := {"mmdet": IMAGENET, "mmyolo": UNIT_RGB}.get(kind.__module__.partition(".")[0]):
            return _PIXEL_NORMS.get(kind.__name__, library_norm)
    return None


@torch.no_grad()
def _probe(backbone: nn.Module) -> list[Tensor]:
    """Give the backbone's maps for a small blank image, leaving its statistics and its modes as they were."""
    modes = {module: module.training for module in backbone.modules()}
    backbone.eval()
    try:
        maps = backbone(torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE))
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The backbone must take images of any size, and failed on a small one: {error}") from error
    for module, mode in modes.items():
        module.training = mode
    return [maps] if isinstance(maps, Tensor) else list(maps)
