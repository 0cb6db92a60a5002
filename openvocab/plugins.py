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


@dataclass(frozen=True)
class NamedModel:
    """A model that users can call by name.

    description: its line in `openvocab models`.
    load: fetches its weights.
    """

    description: str
    load: Callable[[], "SavedModel"]
    is_default: bool = False  # whether the demo shows it when no model is named


@dataclass(frozen=True)
class Plugin:
    """What a package adds. The module that defines it must import quickly, so without torch.

    parts: modules whose import registers the package's classes with MMEngine.
    named_models: what `openvocab models` lists.
    convert: turns the state dict of a foreign checkpoint into a model, or gives None if it is not this package's.
    formats: annotation readers. Each gives the splits at a path, or [] if the format is not its own.
    """

    parts: tuple[str, ...] = ()
    named_models: Mapping[str, NamedModel] = field(default_factory=dict)
    convert: Callable[[dict[str, Any]], "SavedModel | None"] = lambda state: None
    formats: tuple[Callable[[Path], list["Split"]], ...] = ()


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


def named_model(model: PathLike) -> NamedModel | None:
    """The model of that name, or None if `model` is a path that exists."""
    if Path(model).is_file() or (Path(model).exists() and str(model) not in named_models()):
        return None
    if str(model) not in named_models():
        close = suggestion(str(model), named_models(), cutoff=0.8)
        raise UserError(f"The model {model} is neither a file nor a name from `openvocab models`.{close}")
    return named_models()[str(model)]


def plugin_packages() -> set[str]:
    """The top-level packages that hold openvocab and the parts of its plugins."""
    return {"openvocab", *(part.partition(".")[0] for plugin in plugins() for part in plugin.parts)}


def register_parts() -> None:
    """Fill MMEngine's registries with the parts of every installed plugin."""
    for plugin in plugins():
        for module in plugin.parts:
            importlib.import_module(module)
