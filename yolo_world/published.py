"""The authors' checkpoints: their architecture told from the tensors, and their keys renamed to ours."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from torch import Tensor

from openvocab.downloads import fetching
from openvocab.errors import UserError
from openvocab.models.building import join_attention_inputs
from openvocab.models.loading import load_checkpoint
from openvocab.models.model_file import SavedModel

# Depth, width and last stage, by the stem's width.
SIZES = {
    16: (0.33, 0.25, 1024),
    32: (0.33, 0.5, 1024),
    48: (0.67, 0.75, 768),
    64: (1.0, 1.0, 512),
    80: (1.0, 1.25, 512),
    96: (1.0, 1.5, 512),
}
_CLIP_MODELS = {512: "ViT-B-32-quickgelu", 768: "ViT-L-14-336-quickgelu"}
_TOWER = "backbone.text_model.model."
_TOWER_NAMES = {
    "text_model.": "",
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.": "",
    "encoder.layers": "transformer.resblocks",
    "final_layer_norm": "ln_final",
    "layer_norm": "ln_",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}


def download(repository: str, file: str, input_size: int) -> SavedModel:
    """Fetch one of the authors' checkpoints, check it, and convert it.

    repository: on the Hugging Face hub.
    file: its name, which ends in the start of its SHA-256.
    input_size: that it was trained at, which the tensors don't tell.
    """
    with fetching(f"{file} from {repository} on the Hugging Face hub"):
        path = Path(hf_hub_download(repository, file))
    with path.open("rb") as content:
        if not hashlib.file_digest(content, "sha256").hexdigest().startswith(Path(file).stem.rpartition("-")[2]):
            raise UserError(f"{path.resolve()} does not have the checksum in its name. Delete it and try again.")
    model = load_checkpoint(path)
    return replace(model, config=model.config | {"input_size": input_size})


def convert(state: dict[str, Tensor]) -> SavedModel | None:
    """Convert the weights of one of the authors' checkpoints. Gives None for any other model's."""
    if "bbox_head.head_module.cls_contrasts.0.logit_scale" not in state:
        return None
    renamed = {
        re.sub(r"^(backbone|bbox_head)\.(image_model|head_module)\.", r"\1.", key): value
        for key, value in state.items()
        if not key.startswith(_TOWER)
    }
    try:
        return SavedModel(architecture(renamed), renamed | _text_tower(state))
    except (KeyError, IndexError) as error:
        raise UserError(f"This YOLO-World checkpoint has an architecture that is not known here: {error}.") from error


def architecture(state: dict[str, Tensor]) -> dict[str, Any]:
    """Tell a model's config from its weights, which have our names."""

    def has(text: str) -> bool:
        return any(text in key for key in state)

    depth, width, last_stage = SIZES[state["backbone.stem.conv.weight"].shape[0]]
    text_width = state["bbox_head.cls_preds.0.2.weight"].shape[0]
    size = {"deepen_factor": depth, "widen_factor": width, "last_stage_out_channels": last_stage}
    normalisation = "batch" if has("cls_contrasts.0.norm.") else "l2"
    return {
        "type": "YOLOWorld",
        "text_encoder": {"type": "ClipTextEncoder", "name": _CLIP_MODELS[text_width], "dim": text_width},
        "backbone": {"type": "YOLOv8CSPDarknet", **size},
        "neck": {"type": "RepVLPAN", "text_guided": has("attn_block"), "image_pooling": has("text_enhancer")},
        "bbox_head": {"type": "YOLOWorldHead", "normalisation": normalisation},
        "masks": has("seg_preds"),
    }


def _text_tower(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the text tower's weights from the names of transformers to those of open_clip."""
    tower = {}
    for key, value in state.items():
        if key.startswith(_TOWER) and not key.endswith("position_ids"):
            key = key.removeprefix(_TOWER)
            for theirs, ours in _TOWER_NAMES.items():
                key = key.replace(theirs, ours)
            tower[key] = value
    if tower:
        tower["text_projection"] = tower.pop("text_projection.weight").T
    return {f"text_encoder.tower.text.{key}": value for key, value in join_attention_inputs(tower).items()}
