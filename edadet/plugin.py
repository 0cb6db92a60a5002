"""What this package adds to openvocab: its parts, and a model that needs no training."""

from typing import TYPE_CHECKING

from openvocab.plugins import NamedModel, Plugin

if TYPE_CHECKING:
    from openvocab.models.model_file import SavedModel

_VIT, _RESNET = "ViT-B-16-quickgelu", "RN50-quickgelu"

# docs/edadet.md says how these values were chosen.
ZERO = {
    "type": "EdaDet",
    "input_size": 800,
    "square": False,
    "nms_iou": 0.6,
    "score_thr": 0.2,
    "proposer": {"type": "PublicDetrProposer"},
    "objectness_power": 3,
    "text_encoder": {
        "type": "JoinedClipTextEncoder",
        "names": [_VIT, _RESNET],
        "pretrained": "openai",
        "templates": "imagenet-7",
    },
    "clip": {
        "type": "JoinedDenseClip",
        "towers": [{"type": "OpenClipDense", "name": _VIT, "zoom": 0.75}, {"type": "OpenClipDense", "name": _RESNET}],
    },
    "classifier": {"type": "DenseClassifier", "clip_weight": 1, "top": 100, "labels": 8},
    "background": {"below": None, "same_meaning": 0.93, "least_contrast": 0.5},
}


def _load_zero() -> "SavedModel":
    from edadet.proposals import public_detr_state
    from openvocab.models.model_file import SavedModel

    return SavedModel(ZERO, {f"proposer.{key}": value for key, value in public_detr_state().items()})


PLUGIN = Plugin(
    parts=tuple(f"edadet.{name}" for name in ("detector", "alignment", "baselines", "joined_clip", "rpn")),
    named_models={
        "edadet-zero": NamedModel("800 pixels; DETR's proposals, which have seen COCO, and dense CLIP", _load_zero)
    },
)
