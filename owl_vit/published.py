"""Reading a detector that transformers saved, from a folder or the Hugging Face hub. No code of it is ever run."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from torch import Tensor

from openvocab.downloads import fetching
from openvocab.errors import UserError
from openvocab.models.model_file import SavedModel
from openvocab.models.pickles import read_weights
from owl_vit.plugin import RESIZE_BY_FAMILY
from owl_vit.scorer import Architecture
from owl_vit.text import TEMPLATES

_WEIGHTS, _INDEX, _OLD_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
_HEADS = ("class_head.", "box_head.", "layer_norm.")
_DEFAULT_PATCH_SIZES = {"owlvit": 32, "owlv2": 16}

# Its scores are low, so its thresholds are too. docs/labelling.md says how the teacher's were chosen.
SETTINGS = {"nms_iou": 0.6, "score_thr": 0.15, "teacher_thresholds": [0.08, 0.19, 0.23]}


def load(source: str) -> SavedModel:
    """Read the model in a folder or of a hub id. Its text tower is left there, until a prompt needs it."""
    with fetching(source):
        config_file = _find(source, "config.json")
        config = json.loads(config_file.read_bytes()) if config_file else {}
        family = config.get("model_type")
        if family not in RESIZE_BY_FAMILY:
            raise UserError(f"{source} is no OWL-ViT or OWLv2 model. `openvocab models` lists some that are.")
        weights = _read_weights(source)
    state = {f"scorer.{key}": value for key, value in scorer_state(weights, family).items()}
    return SavedModel(model_config(source, config), state)


def model_config(source: str, config: dict[str, Any]) -> dict[str, Any]:
    """Translate a config.json of transformers, which may leave out what has its default value."""
    family = config["model_type"]
    vision = {"patch_size": _DEFAULT_PATCH_SIZES[family]} | (config.get("vision_config") or {})
    sizes = {each.name: vision.get(each.name, each.default) for each in fields(Architecture)}
    width = config.get("projection_dim", 512)
    return {
        "type": "OwlVit",
        "scorer": {"type": "OwlVitScorer", "text_width": width, **sizes},
        "text_encoder": {"type": "OwlTextEncoder", "name": source, "dim": width, "templates": list(TEMPLATES)},
        "input_size": sizes["image_size"],
        "stride": sizes["patch_size"],
        "resize": RESIZE_BY_FAMILY[family],
        **SETTINGS,
    }


def scorer_state(weights: dict[str, Tensor], family: str) -> dict[str, Tensor]:
    """Keep the weights of `OwlVitScorer`. OWLv2's objectness head takes no part in detection by text."""
    prefix = f"{family}.vision_model."
    return {
        key.removeprefix(prefix): value
        for key, value in weights.items()
        if key.startswith((prefix, *_HEADS)) and not key.endswith("position_ids")
    }


def _read_weights(source: str) -> dict[str, Tensor]:
    if file := _find(source, _WEIGHTS):
        return read_weights(file)
    names = [_OLD_WEIGHTS]
    if index := _find(source, _INDEX):
        names = sorted({Path(name).name for name in json.loads(index.read_bytes()).get("weight_map", {}).values()})
    weights: dict[str, Tensor] = {}
    for name in names:
        if not (file := _find(source, name)):
            raise UserError(f"{source} lacks its weights, {name if index else _WEIGHTS}. Save the whole model there.")
        weights |= read_weights(file)
    return weights


def _find(source: str, name: str) -> Path | None:
    """Give a model's file, or None if it has none of that name. What has been downloaded needs no network."""
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    if isinstance(cached := try_to_load_from_cache(source, name), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(source, name))
    except RemoteEntryNotFoundError:
        return None
