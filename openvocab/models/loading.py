"""Finding and reading the MODEL that a user names."""

from dataclasses import replace
from pathlib import Path

import torch

from openvocab.errors import UserError
from openvocab.files import PathLike
from openvocab.models.model_file import SavedModel
from openvocab.models.pickled_modules import holds_module, inspecting, read_module_checkpoint
from openvocab.models.pickles import is_safetensors, read_pickle
from openvocab.plugins import named_model, plugins


def load_model(model: PathLike) -> SavedModel:
    """Read a model's config and weights.

    model: a name from `openvocab models`, a model file, a training checkpoint, or another project's checkpoint.
    """
    if named := named_model(model):
        return replace(named.load(), source=str(model))
    path = Path(model)
    if path.suffix.lower() in (".onnx", ".xml"):
        raise UserError(f"{path} is an export, and this needs the model that it was made from.")
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name the model file in it, such as model.safetensors.")
    return SavedModel.read(path) if is_safetensors(path) else load_checkpoint(path)


def load_checkpoint(path: Path) -> SavedModel:
    """Read a training checkpoint of ours, or one that an installed plugin can convert."""
    model = _convert_module(path) if holds_module(path) else _load_state_dict(path)
    if model is None:
        raise UserError(
            f"{path} is not a checkpoint of any installed detector. `openvocab models` lists those that are."
        )
    return replace(model, source=str(path))


def _convert_module(path: Path) -> SavedModel | None:
    checkpoint = read_module_checkpoint(path)
    with inspecting(path):
        return next(filter(None, (plugin.convert_module(checkpoint) for plugin in plugins())), None)


def _load_state_dict(path: Path) -> SavedModel | None:
    checkpoint = read_pickle(path)
    state = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else None
    if not isinstance(state, dict) or not all(isinstance(key, str) and torch.is_tensor(state[key]) for key in state):
        return None
    if "openvocab" in checkpoint:
        return SavedModel.described(checkpoint["openvocab"], state, path)
    state = {key.removeprefix("module."): value for key, value in state.items()}
    return next(filter(None, (plugin.convert(state) for plugin in plugins())), None)
