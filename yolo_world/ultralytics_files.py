"""The YOLO-World files that Ultralytics saves: yolov8*-world.pt (v1) and yolov8*-worldv2.pt, fine-tuned or not."""

import math
from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from openvocab.errors import UserError
from openvocab.inference.info import STRIDE
from openvocab.models.model_file import SavedModel
from openvocab.models.pickled_modules import ModuleCheckpoint
from openvocab.models.ultralytics_layers import (
    BACKBONE,
    Layer,
    backbone_class,
    follows,
    has_yolov8_backbone,
    model_name,
    numbered_layers,
    renamed_weights,
)
from openvocab.text.vocabulary import clean
from yolo_world.published import architecture

# isort: split
from mmdet.datasets import CocoDataset

_UNIT_LENGTH = 1e-5  # the most that rounding moves an embedding's length from 1
_BLANK = ""

_TOP_DOWN = [
    *(layer._replace(name=f"backbone.{layer.name}") for layer in BACKBONE),
    Layer("Upsample"),
    Layer("Concat", inputs=[-1, 6]),
    Layer("C2fAttn", "neck.top_down_layers.0"),
    Layer("Upsample"),
    Layer("Concat", inputs=[-1, 4]),
    Layer("C2fAttn", "neck.top_down_layers.1"),
]
_BOTTOM_UP = [
    Layer("Conv", "neck.downsample_layers.0", 15),
    Layer("Concat", inputs=[-1, 12]),
    Layer("C2fAttn", "neck.bottom_up_layers.0"),
    Layer("Conv", "neck.downsample_layers.1"),
    Layer("Concat", inputs=[-1, 9]),
    Layer("C2fAttn", "neck.bottom_up_layers.1"),
]
_V1 = [
    *_TOP_DOWN,
    Layer("ImagePoolingAttn", "neck.text_enhancer", [15, 12, 9]),
    *_BOTTOM_UP,
    Layer("WorldDetect", "bbox_head", [15, 19, 22]),
]
_V2 = [*_TOP_DOWN, *_BOTTOM_UP, Layer("WorldDetect", "bbox_head", [15, 18, 21])]


def convert(checkpoint: ModuleCheckpoint) -> SavedModel | None:
    """Convert Ultralytics' YOLO-World, and refuse its other models. Gives None for any other project's module."""
    layers = numbered_layers(checkpoint)
    if not layers:
        return None
    layout = next((each for each in (_V1, _V2) if follows(layers, each)), None)
    if layout is None:
        raise UserError(_refusal(checkpoint))
    state = renamed_weights(checkpoint, layout)
    del state["bbox_head.dfl.conv.weight"]  # the bins' numbers, 0 to 15
    for level in range(3):  # some releases keep this scalar as a vector
        key = f"bbox_head.cls_contrasts.{level}.bias"
        state[key] = state[key].squeeze()

    config = architecture(state)
    config.update(input_size=_input_size(checkpoint), antialias=False)
    config["backbone"]["type"] = backbone_class(checkpoint).__name__
    config["bbox_head"]["min_class_width"] = state["bbox_head.cls_preds.0.2.weight"].shape[1]
    if "backbone.stem.bn.weight" not in state:  # it was saved with its BatchNorms merged into the convolutions
        for part in ("backbone", "neck", "bbox_head"):
            config[part]["norm_cfg"] = None
    return _with_vocabulary(SavedModel(config, state), *_vocabulary(checkpoint))


def _refusal(checkpoint: ModuleCheckpoint) -> str:
    """Say what a model is that is not YOLO-World, and what can be done with it."""
    what = f"{checkpoint.path} is Ultralytics' {model_name(checkpoint)}"
    supported = "Of its models, only yolov8*-world.pt and yolov8*-worldv2.pt load, fine-tuned or not."
    if checkpoint.model.class_name == "WorldModel":
        return f"{what}, with layers that differ from those of yolov8-world.yaml and yolov8-worldv2.yaml. {supported}"
    if checkpoint.model.class_name.startswith("YOLOE") or not has_yolov8_backbone(checkpoint):
        return f"{what}, which is not YOLO-World. {supported}"
    return (
        f"{what}, a plain YOLOv8 that takes no prompts. It can start the backbone of a YOLO-World of its size: give "
        f"the config `model.backbone.init_cfg = dict(type='Pretrained', checkpoint={str(checkpoint.path)!r})`."
    )


def _input_size(checkpoint: ModuleCheckpoint) -> int:
    """Give the size that it was trained at, at which Ultralytics also predicts."""
    size = checkpoint.entries.get("train_args", {}).get("imgsz", 640)
    return math.ceil((max(size) if isinstance(size, list | tuple) else size) / STRIDE) * STRIDE


def _vocabulary(checkpoint: ModuleCheckpoint) -> tuple[list[str], Tensor]:
    """Give the P class names, of which some may be blank, and their (P, D) embeddings."""
    attributes = checkpoint.model.attributes
    names = attributes.get("names", CocoDataset.METAINFO["classes"])  # as Ultralytics does for a file without any
    embeddings = attributes["txt_feats"][0].detach().float()
    if isinstance(names, dict):
        names = [names[label] for label in sorted(names, key=int)]
    names = [clean(str(name)) for name in names]
    if len(embeddings) == len(names) + 1:  # older releases drop the name of the background prompt " "
        names.append(_BLANK)
    # A name that repeats must have one embedding, since we look embeddings up by name.
    if len(embeddings) != len(names) or not embeddings.allclose(embeddings[[*map(names.index, names)]], atol=1e-3):
        raise UserError(
            f"The {len(embeddings)} text embeddings in {checkpoint.path} are not those of its class names. "
            "In Ultralytics, call `set_classes` with the names, and save it again."
        )
    return names, embeddings


def _with_vocabulary(model: SavedModel, names: list[str], embeddings: Tensor) -> SavedModel:
    """Give a model its classes, and their (P, D) embeddings in place of the text encoder's."""
    prompts, classes = list(dict.fromkeys(names)), [name for name in names if name != _BLANK]
    stored = embeddings[[*map(names.index, prompts)]]
    config = model.config | {"stored_prompts": prompts, "blank_prompt": _BLANK in prompts}
    state = model.state | {"text_encoder.stored": stored}
    # Its neck reads an embedding as it is, and its head at unit length. Ours adds a learned offset in the head alone.
    if (stored.norm(dim=1) - 1).abs().max() > _UNIT_LENGTH:
        config["learned"] = prompts
        state["learned.weight"] = functional.pad(functional.normalize(stored) - stored, (0, 1))
    return replace(model, config=config, state=state, classes=classes, prompts=classes)
