"""RepVL-PAN (section 3.3): YOLOv8's neck, with text guiding the image features and the image updating the text."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from mmcv.cnn import ConvModule
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional

from openvocab import compat  # noqa: F401

# isort: split
from mmyolo.models.layers import CSPLayerWithTwoConv
from mmyolo.models.necks import YOLOv8PAFPN
from mmyolo.models.utils import make_divisible

from openvocab.errors import UserError
from openvocab.models.prompt_scan import State, is_large, scan_prompts

HEAD_WIDTH = 32
BATCH_NORM = {"type": "BN", "momentum": 0.03, "eps": 0.001}
_PRODUCTS_PER_TILE = {"cpu": 1 << 19}  # what stays in a core's cache
_PRODUCTS_ELSEWHERE = 1 << 27


@runtime_checkable
class TextGuidedNeck(Protocol):
    """A neck that reads the text. It is built with `text_width`, and called with the features and its guides.

    Any other neck is called with the features alone, as MMYOLO's are.
    """

    def guides(self, text: Tensor) -> dict[str, Tensor]:
        """Compute all that depends on the (B, P, D) text alone. Inference does so once for a vocabulary."""


class Projections(nn.ModuleList):
    """Brings each of a backbone's maps to the neck's width, with a 1×1 convolution where the two differ.

    channels, widths: the backbone's and the neck's, for each level.
    """

    def __init__(self, channels: Sequence[int], widths: Sequence[int]) -> None:
        if len(channels) != len(widths):
            raise UserError(
                f"The neck has {len(widths)} `in_channels`, and the head {len(channels)} `featmap_strides`."
            )
        layers = {"norm_cfg": BATCH_NORM, "act_cfg": {"type": "SiLU"}}
        super().__init__(
            nn.Identity() if given == wanted else ConvModule(given, wanted, 1, **layers)
            for given, wanted in zip(channels, widths, strict=True)
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [project(x) for project, x in zip(self, maps, strict=True)]


def split_heads(x: Tensor) -> Tensor:
    """Reshape (B, N, C) to (B, heads, N, 32). `unflatten` would fix B and N in a traced graph."""
    return x.view(x.shape[0], x.shape[1], -1, HEAD_WIDTH).transpose(1, 2)


def best_match(pixels: Tensor, guide: Tensor) -> Tensor:
    """Give each pixel's (B, heads, N) largest dot product with a prompt, without ever storing pixels × prompts.

    pixels: (B, heads, N, 32).
    guide: (B or 1, heads, P, 32).
    """
    if torch.is_grad_enabled() or not is_large(guide.shape[2]):
        return _best_match_at_once(pixels, guide)

    def step(best: State, prompts: slice) -> State:
        return (best[0].maximum(_best_match_at_once(pixels, guide[:, :, prompts])),)

    return scan_prompts(step, (_best_match_at_once(pixels, guide[:, :, :1]),), guide.shape[2])[0]


def _best_match_at_once(pixels: Tensor, guide: Tensor) -> Tensor:
    """Do `best_match` in one pass over the prompts. Outside a trace, it takes a tile of pixels at a time."""
    if torch.jit.is_tracing():
        return (guide @ pixels.transpose(-1, -2)).amax(2)
    budget = _PRODUCTS_PER_TILE.get(pixels.device.type, _PRODUCTS_ELSEWHERE)
    tiles = pixels.detach().split(max(64, budget // (pixels.shape[:2].numel() * guide.shape[2])), 2)
    if not (torch.is_grad_enabled() and (pixels.requires_grad or guide.requires_grad)):
        return torch.cat([(guide @ tile.transpose(-1, -2)).amax(2) for tile in tiles], 2)
    # Only the best prompt has a gradient.
    best = torch.cat([(tile @ guide.detach().transpose(-1, -2)).max(3).indices for tile in tiles], 2)
    chosen = guide.expand(len(pixels), -1, -1, -1).gather(2, best[..., None].expand(-1, -1, -1, HEAD_WIDTH))
    return (pixels * chosen).sum(3)


class MaxSigmoidAttention(nn.Module):
    """Gates a map by how well each pixel matches its best prompt (Eq. 2), in heads of 32 channels."""

    def __init__(self, channels: int, text_width: int, norm_cfg: dict[str, Any]) -> None:
        super().__init__()
        if channels % HEAD_WIDTH:
            raise UserError("RepVL-PAN's heads have 32 channels each, so `widen_factor` must be a multiple of 0.25.")
        self.heads = channels // HEAD_WIDTH
        self.bias = nn.Parameter(torch.zeros(self.heads))
        self.guide_fc = nn.Linear(text_width, channels)
        self.project_conv = ConvModule(channels, channels, 3, padding=1, norm_cfg=norm_cfg, act_cfg=None)

    def guide(self, text: Tensor) -> Tensor:
        """Project (B, P, D) text to the (B, heads, P, 32) that pixels are compared with."""
        return split_heads(self.guide_fc(text) * HEAD_WIDTH**-0.5)

    def forward(self, x: Tensor, guide: Tensor) -> Tensor:
        """Gate the (B, C, H, W) map `x`, with a guide from `guide`."""
        batch, _, height, width = x.shape
        pixels = x.reshape(batch, self.heads, HEAD_WIDTH, height * width).transpose(2, 3)
        gate = (best_match(pixels, guide.to(x.dtype)) + self.bias[:, None]).sigmoid().to(x.dtype)
        heads = self.project_conv(x).view(batch, self.heads, HEAD_WIDTH, height, width)
        return (heads * gate.view(batch, self.heads, 1, height, width)).reshape(x.shape)


class TextGuidedCSPLayer(nn.Module):
    """A CSP layer with one more branch: the last bottleneck's output, gated by the text.

    layer: the plain layer, whose blocks it takes over.
    """

    def __init__(
        self, layer: CSPLayerWithTwoConv, text_width: int, norm_cfg: dict[str, Any], act_cfg: dict[str, Any]
    ) -> None:
        super().__init__()
        self.main_conv, self.blocks, plain = layer.main_conv, layer.blocks, layer.final_conv
        width = plain.in_channels + layer.mid_channels
        self.final_conv = ConvModule(width, plain.out_channels, 1, norm_cfg=norm_cfg, act_cfg=act_cfg)
        self.attn_block = MaxSigmoidAttention(layer.mid_channels, text_width, norm_cfg)

    def forward(self, x: Tensor, guide: Tensor) -> Tensor:
        """Run the layer on the (B, C, H, W) map `x`, with a guide from `attn_block.guide`."""
        branches = [self.main_conv(x)]
        last = branches[0][:, self.attn_block.heads * HEAD_WIDTH :]
        for block in self.blocks:
            last = block(last)
            branches.append(last)
        return self.final_conv(torch.cat([*branches, self.attn_block(last, guide)], 1))


def max_pool_to_3x3(x: Tensor) -> Tensor:
    """Pool a map to 3×3. ONNX has no adaptive max pooling, so a traced graph takes the windows one by one."""
    if not torch.jit.is_tracing():
        return functional.adaptive_max_pool2d(x, 3)
    height, width = x.shape[2:]
    rows = torch.stack([x[:, :, i * height // 3 : ((i + 1) * height + 2) // 3].amax(2) for i in range(3)], 2)
    return torch.stack([rows[:, :, :, i * width // 3 : ((i + 1) * width + 2) // 3].amax(3) for i in range(3)], 3)


class ImagePoolingAttention(nn.Module):
    """Updates the text by attending to 27 tokens pooled from three feature maps (Eq. 3).

    channels: of each map.
    text_width, width: of the text, and of the attention.
    """

    def __init__(self, channels: Sequence[int], text_width: int, width: int = 256) -> None:
        super().__init__()
        self.projections = nn.ModuleList(ConvModule(each, width, 1, act_cfg=None) for each in channels)
        self.query, self.key, self.value = (
            nn.Sequential(nn.LayerNorm(each), nn.Linear(each, width)) for each in (text_width, width, width)
        )
        self.proj = nn.Linear(width, text_width)

    def forward(self, text: Tensor, maps: Sequence[Tensor]) -> Tensor:
        """Give the updated (B, P, D) text, from (B or 1, P, D) text and the (B, C, H, W) maps."""
        pooled = [max_pool_to_3x3(project(x)).flatten(2) for project, x in zip(self.projections, maps, strict=True)]
        tokens = torch.cat(pooled, 2).transpose(-1, -2)
        query, key, value = map(split_heads, (self.query(text), self.key(tokens), self.value(tokens)))
        attended = (query @ key.transpose(-1, -2) * HEAD_WIDTH**-0.5).softmax(3) @ value
        return text + self.proj(attended.transpose(1, 2).flatten(2))


@MODELS.register_module()
class RepVLPAN(YOLOv8PAFPN):
    """YOLOv8's neck as a `TextGuidedNeck`.

    text_width: of the prompts' embeddings.
    text_guided: whether the four CSP layers are guided by the text.
    image_pooling: whether the bottom-up layers get text that has attended to the image.
    The other arguments are YOLOv8PAFPN's.
    """

    def __init__(self, text_width: int, text_guided: bool = True, image_pooling: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.text_guided = text_guided
        self.text_enhancer: ImagePoolingAttention | None = None
        if text_guided:
            for layers in (self.top_down_layers, self.bottom_up_layers):
                for index, layer in enumerate(layers):
                    layers[index] = TextGuidedCSPLayer(layer, text_width, self.norm_cfg, self.act_cfg)
        if text_guided and image_pooling:  # nothing else reads the updated text
            channels = [make_divisible(each, self.widen_factor) for each in self.out_channels]
            self.text_enhancer = ImagePoolingAttention(channels, text_width)

    def guides(self, text: Tensor) -> dict[str, Tensor]:
        """Compute all that depends on the (B, P, D) text alone."""
        if not self.text_guided:
            return {}
        layers = list(self.top_down_layers)
        if self.text_enhancer is None:  # otherwise the bottom-up layers' text depends on the image
            layers += self.bottom_up_layers
        guides = {f"guide{index}": layer.attn_block.guide(text) for index, layer in enumerate(layers)}
        return guides | ({"text": text} if self.text_enhancer else {})

    def forward(self, inputs: Sequence[Tensor], guides: dict[str, Tensor]) -> Sequence[Tensor]:
        """Fuse the levels' (B, C, H, W) maps, top-down and then bottom-up, with the tensors of `guides`."""
        if not self.text_guided:
            return super().forward(inputs)
        maps = list(inputs)
        for step, (upsample, layer) in enumerate(zip(self.upsample_layers, self.top_down_layers, strict=True)):
            level = len(maps) - 2 - step
            maps[level] = layer(torch.cat([upsample(maps[level + 1]), maps[level]], 1), guides[f"guide{step}"])
        text = self.text_enhancer(guides["text"], maps) if self.text_enhancer else None
        for step, (downsample, layer) in enumerate(zip(self.downsample_layers, self.bottom_up_layers, strict=True)):
            guide = guides[f"guide{len(maps) - 1 + step}"] if text is None else layer.attn_block.guide(text)
            maps[step + 1] = layer(torch.cat([downsample(maps[step]), maps[step + 1]], 1), guide)
        return maps
