"""The detector: MMYOLO's backbone, a neck that may read the text, and the text-contrastive head."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn

from openvocab.loading.batch import Batch
from openvocab.models.base import OpenVocabularyDetector
from yolo_world.folding import FoldedYOLOWorld
from yolo_world.head import Predictions


@MODELS.register_module()
class YOLOWorld(OpenVocabularyDetector):
    """The backbone's config states the size; the neck and the head follow it.

    neck: a neck with a `guides` method reads the text, as RepVLPAN does. Any other is called with the features alone.
    """

    scope = "mmyolo"
    sums_over_batch = True
    has_fixed_shapes = True

    def __init__(
        self,
        backbone: dict[str, Any],
        neck: dict[str, Any],
        bbox_head: dict[str, Any],
        loss: dict[str, Any] | None = None,
        extensions: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(extensions=extensions, **kwargs)
        self.backbone = MODELS.build(backbone)
        channels = [256, 512, backbone.get("last_stage_out_channels", 1024)]
        widths = {"in_channels": channels, "widen_factor": backbone.get("widen_factor", 1.0)}
        text = {"text_width": self.text_encoder.dim}
        with MODELS.switch_scope_and_registry(None) as registry:
            reads_text = hasattr(registry.get(neck["type"]), "guides")
        depth = {"out_channels": channels, "deepen_factor": backbone.get("deepen_factor", 1.0)}
        self.neck = MODELS.build(widths | depth | (text if reads_text else {}) | neck)
        self.bbox_head = MODELS.build(
            widths | text | {"extensions": extensions, "masks": self.predicts_masks} | bbox_head
        )
        self.criterion = MODELS.build({"type": "RegionTextLoss"} | (loss or {}))

    def mask_layers(self) -> list[nn.Module]:
        return [self.bbox_head.seg_preds, self.bbox_head.proto_pred] if self.predicts_masks else []

    def extension_heads(self) -> list[nn.Module]:
        return list(self.bbox_head.extensions)

    def predictions(self, images: Tensor, embeddings: Tensor) -> Predictions:
        """Unfolded. images: (B, 3, H, W) RGB in [0, 1]. embeddings: (B, P, width)."""
        prompts, features = self.learned.split(embeddings), self.backbone(images)
        # What is learned for a prompt stays out of the neck, where it would change the scores of the others.
        text = prompts.text if not self.text_encoder.frozen else prompts.text.detach()
        maps = self.neck(features, self.neck.guides(text)) if hasattr(self.neck, "guides") else self.neck(features)
        return self.bbox_head(maps, prompts)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        predictions = self.predictions(batch.images(), self.embeddings(batch))
        with torch.autocast(batch.pixels.device.type, enabled=False):
            return self.criterion(predictions, batch)

    def folded(self) -> FoldedYOLOWorld:
        blank = torch.from_numpy(self.text_encoder.embed([""]))
        return FoldedYOLOWorld(self.backbone, self.neck, self.bbox_head, self.learned, blank)

    def adapt_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """A CSP layer that has lost its text branch keeps the columns of `final_conv` that read the others."""
        state, own = dict(super().adapt_state(state)), self.state_dict()
        for key in own:
            gate = key.replace("final_conv.conv.weight", "attn_block.bias")
            if gate in state and gate not in own and key in state:
                state[key] = state[key][:, : own[key].shape[1]]
        return state
