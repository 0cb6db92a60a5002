"""Class-agnostic proposals (section 3.2), from MMDetection's Deformable DETR or from the public DETR."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from inspect import signature
from types import SimpleNamespace
from typing import Any, NamedTuple

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from mmengine.config import ConfigDict
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional

from edadet.backbone import STRIDES, TimmStages
from edadet.boxes import corners
from edadet.deformable import UnmaskedDeformableDETR
from edadet.set_loss import SetLoss
from openvocab import compat  # noqa: F401
from openvocab.downloads import fetching
from openvocab.errors import check_keys
from openvocab.loading.batch import Batch
from openvocab.models.backbones import IMAGENET, build_backbone
from openvocab.models.building import join_attention_inputs
from openvocab.models.feature_cache import Features

# isort: split
from mmdet.models.detectors import DETR, DetectionTransformer


class Proposals(NamedTuple):
    """Q class-agnostic boxes for each of B images.

    objectness: (B, Q) logits.
    boxes: (B, Q, 4) centre and size, as fractions of the image.
    auxiliary: what else the loss needs, such as the objectness and boxes of the earlier layers.
    queries: (B, Q, C) the last decoder layer's output.
    stages: the backbone's maps conv2_x to conv5_x.
    layer_inputs: the query and the other arguments of each decoder layer, from which a branch can go its own way.
    """

    objectness: Tensor
    boxes: Tensor
    auxiliary: list[tuple[Tensor, Tensor]]
    queries: Tensor
    stages: Sequence[Tensor]
    layer_inputs: list[tuple[Tensor, dict[str, Any]]]

    def corners(self) -> Tensor:
        """Give the boxes as (B, Q, 4) xyxy, in fractions of the image and within it."""
        return corners(self.boxes).clamp(0, 1)

    def pixel_boxes(self, images: Tensor) -> Tensor:
        """Give the boxes as (B, Q, 4) xyxy, in pixels of the (B, 3, H, W) images."""
        x1, y1, x2, y2 = self.corners().unbind(2)
        height, width = images.shape[2:]
        return torch.stack([x1 * width, y1 * height, x2 * width, y2 * height], 2)


class Proposer(nn.Module):
    """Maps (B, 3, H, W) RGB in [0, 1] to `Proposals`.

    backbone: the config of any that `build_backbone` takes.
    width: of the queries.
    """

    exportable = True
    has_fixed_shapes = True  # whether its forward pass never waits for the device, as CUDA graphs require

    def __init__(self, backbone: dict[str, Any], width: int) -> None:
        super().__init__()
        self.backbone, self.backbone_adapter = build_backbone(backbone, STRIDES, IMAGENET)
        self.channels, self.width = self.backbone_adapter.channels, width

    def init_weights(self) -> None:
        """Set the weights that training starts from."""
        raise NotImplementedError

    def init_backbone(self) -> None:
        """Give the backbone the weights that its config asks for."""
        self.backbone_adapter.init_weights_of(self.backbone)

    def stages(self, images: Tensor) -> list[Tensor]:
        """Run the backbone, for its four maps at strides 4 to 32."""
        dtype = next(self.backbone.parameters()).dtype
        stages = self.backbone_adapter(self.backbone, self.backbone_adapter.normalise(images).to(dtype))
        return stages if dtype == torch.float32 else [x.float() for x in stages]

    def loss(self, proposals: Proposals, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Give the losses, and (B, M) the proposal for each of `batch.padded.by_image`, or -1 for none."""
        raise NotImplementedError


class DetrProposer(Proposer):
    """Proposes with `detr`, which a subclass builds: MMDetection's detector, without a backbone of its own.

    stages_used: how many of the backbone's last stages it reads.
    loss: the arguments of `SetLoss`.
    """

    detr: DetectionTransformer

    def __init__(self, backbone: dict[str, Any], width: int, stages_used: int, loss: dict[str, Any] | None) -> None:
        super().__init__(backbone, width)
        check_keys("proposer.loss", loss or {}, signature(SetLoss).parameters)
        self.stages_used, self.criterion = stages_used, SetLoss(**loss or {})

    def objectness(self, logits: Tensor) -> Tensor:
        """Reduce the head's (..., classes) logits to one of objectness."""
        return logits[..., 0]

    def loss(self, proposals: Proposals, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        return self.criterion([*proposals.auxiliary, (proposals.objectness, proposals.boxes)], batch)

    def forward(self, images: Tensor) -> Proposals:
        detr, stages, calls = self.detr, self.stages(images), []
        maps = [x.contiguous() for x in detr.neck(stages[-self.stages_used :])]
        # The padding is part of the image, so nothing is masked.
        whole = [SimpleNamespace(batch_input_shape=images.shape[2:], img_shape=images.shape[2:])]
        with ExitStack() as hooks:
            for layer in detr.decoder.layers:
                hook = layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
                hooks.enter_context(hook)
            decoded = detr.forward_transformer(maps, whole)
        logits, boxes = detr.bbox_head(*(decoded[key] for key in ("hidden_states", "references") if key in decoded))
        layers = list(zip(self.objectness(logits.float()), boxes.float(), strict=True))
        if decoded.get("enc_outputs_class") is not None:
            layers.insert(
                0, (self.objectness(decoded["enc_outputs_class"].float()), decoded["enc_outputs_coord"].float())
            )
        inputs = [(positional[0], named) for positional, named in calls]
        return Proposals(*layers[-1], layers[:-1], decoded["hidden_states"][-1], stages, inputs)

    def to_features(self, proposals: Proposals) -> Features:
        """Give what a classifier reads of a frozen proposer's output, in few bytes: no map is finer than stride 8."""
        stages = [functional.avg_pool2d(proposals.stages[0], 2), *proposals.stages[1:]]
        maps = {f"stage_{at}": stage.permute(0, 2, 3, 1).bfloat16() for at, stage in enumerate(stages)}
        return maps | {"objectness": proposals.objectness, "boxes": proposals.boxes, "queries": proposals.queries}

    def from_features(self, features: Features) -> Proposals:
        """Undo `to_features`."""
        stages = [features[f"stage_{at}"].permute(0, 3, 1, 2) for at in range(len(STRIDES))]
        if not torch.is_autocast_enabled(stages[0].device.type):
            stages = [stage.float() for stage in stages]
        return Proposals(features["objectness"], features["boxes"], [], features["queries"].float(), stages, [])


def _transformer_cfg(
    layers: int, width: int, hidden: int, dropout: float, **attention_cfgs: dict[str, Any]
) -> dict[str, Any]:
    """The config of an encoder or a decoder.

    attention_cfgs: `self_attn_cfg`, and a decoder's `cross_attn_cfg`. Each has what differs from the shared values.
    """
    shared = {"embed_dims": width, "num_heads": width // 32, "dropout": dropout, "batch_first": True}
    feed_forward = {"embed_dims": width, "feedforward_channels": hidden, "ffn_drop": dropout}
    layer = {name: shared | own for name, own in attention_cfgs.items()} | {"ffn_cfg": feed_forward}
    return {"num_layers": layers, "layer_cfg": layer}


@MODELS.register_module()
class DeformableProposer(DetrProposer):
    """Two-stage Deformable DETR with iterative box refinement, and one class.

    backbone: the config of any that `build_backbone` takes.
    queries: the number of proposals for an image.
    width, hidden: the channels of the transformer, and of its feed-forward layers.
    loss: the arguments of `SetLoss`.
    """

    def __init__(
        self,
        backbone: dict[str, Any],
        queries: int = 300,
        width: int = 256,
        hidden: int = 1024,
        encoder_layers: int = 6,
        decoder_layers: int = 6,
        dropout: float = 0.1,
        loss: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(backbone, width, 3, loss)
        neck = {"in_channels": self.channels[1:], "out_channels": width, "kernel_size": 1, "num_outs": 4}
        head = {"num_classes": 1, "embed_dims": width, "loss_cls": {"type": "FocalLoss", "use_sigmoid": True}}
        decoder = _transformer_cfg(decoder_layers, width, hidden, dropout, self_attn_cfg={}, cross_attn_cfg={})
        parts = ConfigDict(
            backbone={"type": nn.Identity},
            neck={"type": "ChannelMapper", "act_cfg": None, "norm_cfg": {"type": "GN", "num_groups": 32}} | neck,
            encoder=_transformer_cfg(encoder_layers, width, hidden, dropout, self_attn_cfg={}),
            decoder=decoder | {"post_norm_cfg": None},
            positional_encoding={"num_feats": width // 2, "normalize": True, "offset": -0.5},
            bbox_head={"type": "DeformableDETRHead"} | head,
        )
        detr = UnmaskedDeformableDETR(**parts, num_queries=queries)
        detr.pos_trans_fc = nn.Linear(512, 2 * width)  # MMDetection's fits only a width of 256
        self.detr = detr

    def init_weights(self) -> None:
        self.init_backbone()
        self.detr.init_weights()


_PUBLIC_NAMES = {
    r"^model\.backbone\.conv_encoder\.model": "backbone.body",
    r"^model\.input_projection": "detr.neck.convs.0.conv",
    r"^model\.query_position_embeddings": "detr.query_embedding",
    r"^model\.decoder\.layernorm": "detr.decoder.post_norm",
    r"^model\.": "detr.",
    r"^class_labels_classifier": "detr.bbox_head.fc_cls",
    r"^bbox_predictor\.layers\.0": "detr.bbox_head.reg_ffn.layers.0.0",
    r"^bbox_predictor\.layers\.1": "detr.bbox_head.reg_ffn.layers.1",
    r"^bbox_predictor\.layers\.2": "detr.bbox_head.fc_reg",
    r"self_attn_layer_norm": "norms.0",
    r"encoder_attn_layer_norm": "norms.1",
    r"(encoder\.layers\.\d)\.final_layer_norm": r"\1.norms.1",
    r"final_layer_norm": "norms.2",
    r"self_attn\.": "self_attn.attn.",
    r"encoder_attn\.": "cross_attn.attn.",
    r"\.fc1": ".ffn.layers.0.0",
    r"\.fc2": ".ffn.layers.1",
}


@MODELS.register_module()
class PublicDetrProposer(DetrProposer):
    """`facebook/detr-resnet-50`, which was trained on COCO's 80 classes. Only its "no object" output is used."""

    def __init__(self, loss: dict[str, Any] | None = None) -> None:
        neck = {"in_channels": [2048], "out_channels": 256, "kernel_size": 1, "act_cfg": None, "num_outs": 1}
        parts = ConfigDict(
            backbone={"type": nn.Identity},
            neck={"type": "ChannelMapper"} | neck,
            encoder=_transformer_cfg(6, 256, 2048, 0.1, self_attn_cfg={}),
            decoder=_transformer_cfg(6, 256, 2048, 0.1, self_attn_cfg={}, cross_attn_cfg={}),
            positional_encoding={"num_feats": 128, "normalize": True},
            # The loss is unused. Its default would be changed in place, and then fail for a second model.
            bbox_head={"type": "DETRHead", "num_classes": 91, "loss_cls": {"type": "CrossEntropyLoss"}},
        )
        super().__init__({"type": TimmStages, "name": "resnet50"}, 256, 1, loss)
        self.detr = DETR(**parts, num_queries=100)

    def objectness(self, logits: Tensor) -> Tensor:
        return logits[..., :-1].logsumexp(-1) - logits[..., -1]

    def init_weights(self) -> None:
        self.load_state_dict(public_detr_state())

    def to_features(self, proposals: Proposals) -> Features:
        shared = proposals.layer_inputs[0][1]  # every decoder layer gets the same, but for its query
        queries = torch.stack([query.float() for query, _ in proposals.layer_inputs], 1)
        inputs = {name: shared[name].float() for name in ("key", "key_pos", "query_pos")}
        return super().to_features(proposals) | inputs | {"layer_queries": queries}

    def from_features(self, features: Features) -> Proposals:
        shared = {name: features[name] for name in ("key", "key_pos", "query_pos")} | {"value": features["key"]}
        inputs = [(query, shared) for query in features["layer_queries"].unbind(1)]
        return super().from_features(features)._replace(layer_inputs=inputs)


def public_detr_state() -> dict[str, Tensor]:
    """Fetch the public DETR's weights, under the names of a `PublicDetrProposer`."""
    with fetching("facebook/detr-resnet-50 from the Hugging Face hub"):
        published = safetensors.torch.load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    state = {}
    for key, value in published.items():
        for theirs, ours in _PUBLIC_NAMES.items():
            key = re.sub(theirs, ours, key)
        state[key] = value
    return {key: value for key, value in join_attention_inputs(state).items() if "num_batches" not in key}
