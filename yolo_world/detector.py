"""The detector: a backbone, a neck that may read the text, and the text-contrastive head."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn

from openvocab import compat  # noqa: F401
from openvocab.loading.batch import Batch
from openvocab.models.backbones import UNIT_RGB, build_backbone
from openvocab.models.base import OpenVocabularyDetector
from openvocab.models.building import part_class
from yolo_world.folding import FoldedYOLOWorld
from yolo_world.head import Predictions
from yolo_world.loss import RegionTextLoss
from yolo_world.neck import Projections, TextGuidedNeck

# isort: split
from mmyolo.models.utils import make_divisible

STRIDES = (8, 16, 32)


@MODELS.register_module()
class YOLOWorld(OpenVocabularyDetector):
    """Detects the objects that prompts describe, by comparing each anchor's embedding with theirs.

    backbone: any that `build_backbone` takes.
    neck: it has the backbone's `widen_factor` and `deepen_factor` unless it states its own. See `TextGuidedNeck`.
    bbox_head: its width follows the neck's.
    loss: the arguments of `RegionTextLoss`.
    blank_prompt: whether prediction gives the neck the blank prompt, with which training pads a short vocabulary.
    stored_prompts: those whose embeddings are among the weights; see `TextEncoder.store`.
    The other arguments are `OpenVocabularyDetector`'s.
    """

    scope = "mmyolo"
    sums_over_batch = True

    def __init__(
        self,
        backbone: dict[str, Any],
        neck: dict[str, Any],
        bbox_head: dict[str, Any],
        loss: dict[str, Any] | None = None,
        extensions: Sequence[int] = (),
        blank_prompt: bool = True,
        stored_prompts: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(extensions=extensions, **kwargs)
        self.blank_prompt = blank_prompt
        self.text_encoder.store(stored_prompts)
        strides = bbox_head.get("featmap_strides", STRIDES)
        self.backbone, self.backbone_adapter = build_backbone(backbone, strides, UNIT_RGB)
        text = {"text_width": self.text_encoder.dim}
        neck = _sized_neck(neck, backbone) | {"type": part_class(neck, MODELS)}
        self.reads_text = issubclass(neck["type"], TextGuidedNeck)
        self.neck = MODELS.build(text | neck if self.reads_text else neck)
        neck_widths = [make_divisible(each, neck["widen_factor"]) for each in neck["in_channels"]]
        self.projections = Projections(self.backbone_adapter.channels, neck_widths)
        out_channels = neck["out_channels"]
        head_defaults = {
            "in_channels": [out_channels] * len(strides) if isinstance(out_channels, int) else out_channels,
            "widen_factor": neck["widen_factor"],
            "extensions": extensions,
            "masks": self.predicts_masks,
        }
        self.bbox_head = MODELS.build(text | head_defaults | bbox_head)
        self.criterion = MODELS.build({"type": "RegionTextLoss"} | (loss or {}))
        self.has_fixed_shapes = not (isinstance(self.criterion, RegionTextLoss) and self.criterion.has_stock_parts)

    def init_weights(self) -> None:
        if not self.is_init:
            self.backbone_adapter.init_weights_of(self.backbone)
            self.backbone.is_init = True  # type: ignore[assignment]  # so that MMEngine passes over it
        super().init_weights()

    def mask_layers(self) -> list[nn.Module]:
        return [self.bbox_head.seg_preds, self.bbox_head.proto_pred] if self.predicts_masks else []

    def compiled_parts(self) -> list[nn.Module]:
        return [self.backbone, self.neck, self.bbox_head]

    def extension_heads(self) -> list[nn.Module]:
        return list(self.bbox_head.extensions)

    def predictions(self, images: Tensor, embeddings: Tensor) -> Predictions:
        """Run the unfolded model, as training does.

        images: (B, 3, H, W) RGB in [0, 1].
        embeddings: (B, P, width) of each image's prompts.
        """
        prompts = self.learned.split(embeddings)
        features = self.projections(self.backbone_adapter(self.backbone, self.backbone_adapter.normalise(images)))
        # What is learned for a prompt stays out of the neck, where it would change the scores of the others.
        text = prompts.text if not self.text_encoder.frozen else prompts.text.detach()
        maps = self.neck(features, self.neck.guides(text)) if self.reads_text else self.neck(features)
        return self.bbox_head(maps, prompts)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        predictions = self.predictions(batch.images(), self.embeddings(batch))
        with torch.autocast(batch.pixels.device.type, enabled=False):
            return self.criterion(predictions, batch)

    def folded(self) -> FoldedYOLOWorld:
        if not self.blank_prompt:
            return FoldedYOLOWorld(self, torch.zeros(0, self.text_encoder.dim))
        return FoldedYOLOWorld(self, torch.from_numpy(self.text_encoder.embed([""])))

    def adapt_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Fit a text-guided neck's weights to a plain one, by dropping the text branch's columns of `final_conv`.

        A config without `stored_prompts` takes all embeddings from its text encoder, and needs none that are stored.
        """
        state, own = dict(super().adapt_state(state)), self.state_dict()
        if not self.text_encoder.stored_prompts:
            state.pop("text_encoder.stored", None)
        for key in own:
            gate = key.replace("final_conv.conv.weight", "attn_block.bias")
            if gate in state and gate not in own and key in state:
                state[key] = state[key][:, : own[key].shape[1]]
        return state


def _sized_neck(neck: dict[str, Any], backbone: dict[str, Any]) -> dict[str, Any]:
    """Complete the neck's config with YOLOv8's channels, and with the size factors that the backbone's config has."""
    channels = neck.get("in_channels", [256, 512, backbone.get("last_stage_out_channels", 1024)])
    factors = {key: backbone.get(key, 1.0) for key in ("widen_factor", "deepen_factor")}
    return {"in_channels": channels, "out_channels": channels} | factors | neck
