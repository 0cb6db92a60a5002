"""How detectors make themselves known: a `Plugin` under the entry point group `openvocab.plugins`."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from openvocab.errors import UserError, suggestion
from openvocab.files import PathLike

if TYPE_CHECKING:
    from openvocab.data.split import Split
    from openvocab.models.model_file import SavedModel
    from openvocab.models.pickled_modules import ModuleCheckpoint


@dataclass(frozen=True)
class NamedModel:
    """A model that users can call by name.

    description: what it suits, in a few words.
    load: fetches its weights.
    megabytes: about how large they are, with the text encoder. None if it is not known.
    licence: that of the weights.
    is_default: whether the demo shows it when no model is named.
    is_teacher: whether `label` uses it when no teacher is named.
    """

    description: str
    load: Callable[[], "SavedModel"]
    is_default: bool = False
    is_teacher: bool = False
    megabytes: int | None = None
    licence: str = ""


@dataclass(frozen=True)
class Plugin:
    """What a package adds. The module that defines it must import quickly, so without torch.

    parts: modules whose import registers the package's classes with MMEngine.
    named_models: what `openvocab models` lists.
    convert: turns the state dict of a foreign checkpoint into a model, or gives None if it is not this package's.
    formats: annotation readers. Each gives the splits at a path, or [] if the format is not its own.
    locate: gives the model that a folder or a hub id stands for, or None if it is not this package's. It must not use
        the network.
    convert_module: as `convert`, for a checkpoint that pickles a whole module.
    """

    parts: tuple[str, ...] = ()
    named_models: Mapping[str, NamedModel] = field(default_factory=dict)
    convert: Callable[[dict[str, Any]], "SavedModel | None"] = lambda state: None
    formats: tuple[Callable[[Path], list["Split"]], ...] = ()
    locate: Callable[[str], NamedModel | None] = lambda model: None
    convert_module: Callable[["ModuleCheckpoint"], "SavedModel | None"] = lambda checkpoint: None


@cache
def plugins() -> list[Plugin]:
    """Load the plugins of all installed packages."""
    return [entry.load() for entry in entry_points(group="openvocab.plugins")]


def named_models() -> dict[str, NamedModel]:
    """Collect the named models of all plugins."""
    return {name: model for plugin in plugins() for name, model in plugin.named_models.items()}


def default_model() -> str:
    """The name of the model that the demo shows when none is named."""
    return next(name for name, model in named_models().items() if model.is_default)


def default_teacher() -> str:
    """The name of the model that `label` uses when none is named."""
    return next(name for name, model in named_models().items() if model.is_teacher)


def named_model(model: PathLike) -> NamedModel | None:
    """Give the model that a name, a plugin's folder or a hub id stands for, or None for another path that exists."""
    if Path(model).is_file():
        return None
    if str(model) in named_models():
        return named_models()[str(model)]
    for plugin in plugins():
        if located := plugin.locate(str(model)):
            return located
    if Path(model).exists():
        return None
    close = suggestion(str(model), named_models(), cutoff=0.8)
    raise UserError(f"The model {model} is neither a file nor a name from `openvocab models`.{close}")


def plugin_packages() -> set[str]:
    """The top-level packages that hold openvocab and the parts of its plugins."""
    return {"openvocab", *(part.partition(".")[0] for plugin in plugins() for part in plugin.parts)}


def register_parts() -> None:
    """Fill MMEngine's registries with the parts of every installed plugin."""
    for plugin in plugins():
        for module in plugin.parts:
            importlib.import_module(module)
