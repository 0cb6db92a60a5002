"""What this package adds to openvocab: its parts, Google's weights by name, and any other model of the family."""

import json
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from openvocab.errors import UserError
from openvocab.plugins import NamedModel, Plugin

if TYPE_CHECKING:  # every command imports this module, and most need no PyTorch
    from openvocab.models.model_file import SavedModel

RESIZE_BY_FAMILY = {"owlvit": "stretch", "owlv2": "pad"}  # by transformers' `model_type`
_LICENCE = "Apache-2.0"


def _load(source: str) -> "SavedModel":
    from owl_vit.published import load

    return load(source)


def _holds_owl(folder: Path) -> bool:
    try:
        return json.loads((folder / "config.json").read_bytes())["model_type"] in RESIZE_BY_FAMILY
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _locate(model: str) -> NamedModel | None:
    if _holds_owl(Path(model)):
        return NamedModel("a folder", partial(_load, str(Path(model).resolve())))
    # OWNER/NAME alone could be a mistyped path, which must not reach the hub. Only Google's own ids are unmistakable.
    if hub_id := re.fullmatch(r"hf:([\w.-]+/[\w.-]+)|(google/owl[\w-]+)", model):
        return NamedModel("a model on the hub", partial(_load, hub_id[1] or hub_id[2]))
    if re.fullmatch(r"[\w.-]+/[\w-]*owl[\w-]*", model, re.IGNORECASE) and not Path(model).exists():
        raise UserError(f"The model {model} is neither a file nor a name. If it is on the hub, write hf:{model}.")
    return None


def _named(repository: str, description: str, megabytes: int, is_teacher: bool = False) -> NamedModel:
    return NamedModel(
        description, partial(_load, repository), megabytes=megabytes, licence=_LICENCE, is_teacher=is_teacher
    )


PLUGIN = Plugin(
    parts=("owl_vit.detector", "owl_vit.text"),
    named_models={
        "owlvit-b32": _named("google/owlvit-base-patch32", "anything you name, quickly on a CPU", 610, is_teacher=True),
        "owlv2-b16": _named("google/owlv2-base-patch16-ensemble", "small and rare things, on a GPU", 620),
        "owlv2-l14": _named("google/owlv2-large-patch14-ensemble", "the same, larger and slower", 1750),
    },
    locate=_locate,
)
