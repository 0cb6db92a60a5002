"""What this package adds to openvocab: its parts, and two models that need no training."""

from functools import partial
from typing import TYPE_CHECKING, Any

from openvocab.errors import UserError
from openvocab.plugins import NamedModel, Plugin

if TYPE_CHECKING:
    from openvocab.models.model_file import SavedModel

_VIT, _RESNET = "ViT-B-16-quickgelu", "RN50-quickgelu"
_SIGLIP = "google/siglip2-base-patch16-224"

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

# What `edadet-owl` adds to OWL-ViT. docs/edadet.md says how these values were chosen.
ENSEMBLE: dict[str, Any] = {
    "type": "EnsembledEdaDet",
    "nms_iou": 0.5,
    "score_thr": 0.15,
    "clip": {"type": "TransformersDenseSiglip", "name": _SIGLIP, "zoom": 0.375},
    "clip_weight": 0.3,
    "top": 100,
    "labels": 32,
    "background": {"below": None, "same_meaning": 0.93, "least_contrast": 0.5},
}
SIGLIP_TEXT = {"type": "TransformersTextEncoder", "name": _SIGLIP, "dim": 768, "templates": ["a photo of a {}"]}


def ensemble_with(model: str, clip_text: dict[str, Any] = SIGLIP_TEXT, **changes: Any) -> "SavedModel":
    """Put EdaDet's dense map over the boxes of another detector.

    model: a MODEL that is built around a `BoxScorer`. What it has learned for prompts is left out.
    clip_text: the config of the text encoder that goes with `clip`.
    changes: arguments of `EnsembledEdaDet` that differ from `ENSEMBLE`.
    """
    from openvocab.models.loading import load_model
    from openvocab.models.model_file import SavedModel

    base = load_model(model)
    if "scorer" not in base.config or base.config["type"] == ENSEMBLE["type"]:
        raise UserError(f"{model} has no boxes to lend. Name a model such as owlvit-b32.")
    borrowed = {key: base.config[key] for key in ("scorer", "input_size", "stride", "resize") if key in base.config}
    text_encoder = {"type": "PairedTextEncoder", "scorer": base.config["text_encoder"], "clip": clip_text}
    state = {key: value for key, value in base.state.items() if key.startswith("scorer.")}
    return SavedModel(ENSEMBLE | borrowed | {"text_encoder": text_encoder} | changes, state)


def _load_zero() -> "SavedModel":
    from edadet.proposals import public_detr_state
    from openvocab.models.model_file import SavedModel

    return SavedModel(ZERO, {f"proposer.{key}": value for key, value in public_detr_state().items()})


_PARTS = ("detector", "alignment", "baselines", "joined_clip", "rpn", "ensemble", "dense_siglip")

PLUGIN = Plugin(
    parts=tuple(f"edadet.{name}" for name in _PARTS),
    named_models={
        "edadet-owl": NamedModel(
            "anything you name, most accurately on a CPU",
            partial(ensemble_with, "owlvit-b32"),
            is_default=True,
            megabytes=2150,
            licence="Apache-2.0",
        ),
        "edadet-zero": NamedModel(
            "only things like COCO's 80 classes", _load_zero, megabytes=1200, licence="Apache-2.0 and MIT"
        ),
    },
)
