"""Reading a checkpoint that pickles a whole `nn.Module`, with inert records in place of its classes."""

import sys
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, serialization

from openvocab.errors import UserError
from openvocab.models.pickles import read_pickle, reading

_STANDARD_MODULES = {*sys.stdlib_module_names, "commands"}  # which is what pickle calls subprocess
# Training leaves these in a checkpoint as data. A file that names anything else of Python's own means to run it.
_STANDARD_DATA = ("argparse.", "builtins.getattr", "collections.", "datetime.", "pathlib.", "random.Random", "types.")
_ALLOW_LIST = threading.Lock()  # PyTorch has one for the process


class PickledObject:
    """What a pickle says of an object. Its class is never imported, and none of its code runs.

    class_name: without the module, which differs between a library's releases.
    attributes: the object's `__dict__`.
    """

    class_name = ""
    attributes: dict[str, Any]

    def __new__(cls, *args: object) -> "PickledObject":
        record = super().__new__(cls)
        record.attributes = {}
        return record

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.attributes = state

    @property
    def children(self) -> dict[str, "PickledObject"]:
        """A module's submodules, by name."""
        return {name: child for name, child in self.attributes.get("_modules", {}).items() if child is not None}

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, "PickledObject"]]:
        """Yield this module and those below it, each with what its weights' names start with. A shared one is once."""
        pending, seen = [(prefix, self)], set()
        while pending:
            prefix, module = pending.pop()
            if module not in seen:
                seen.add(module)
                yield prefix, module
                pending += [(f"{prefix}{name}.", child) for name, child in module.children.items()]

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Give a module's parameters and buffers by name, with floats in float32."""
        return {
            path + name: value.detach().float() if value.is_floating_point() else value
            for path, module in self.named_modules(prefix)
            for kind in ("_parameters", "_buffers")
            for name, value in module.attributes.get(kind, {}).items()
            if torch.is_tensor(value)
        }


# dill writes a set as `_load_type("set")(items)`, and only what is on the list may be called.
_DILL_STAND_INS: dict[str, Callable[..., object]] = {
    "dill._dill._load_type": lambda name: PickledObject,
    f"{__name__}.PickledObject": PickledObject,
}


class ModuleCheckpoint(NamedTuple):
    """A checkpoint that holds a whole module.

    model: the moving average, `ema`, if there is one, and otherwise `model`.
    entries: all that the file holds, by name.
    path: the file, for messages.
    """

    model: PickledObject
    entries: dict[str, Any]
    path: Path


def holds_module(path: Path) -> bool:
    """Tell whether a `torch.save` file pickles modules, and not only their weights."""
    if not zipfile.is_zipfile(path):
        return False
    with reading(path), _own_allow_list():
        return any(
            name.startswith("torch.nn.modules.") for name in serialization.get_unsafe_globals_in_checkpoint(path)
        )


def read_module_checkpoint(path: Path) -> ModuleCheckpoint:
    """Read a file for which `holds_module` is true, by PyTorch's restricted unpickler."""
    with reading(path), _own_allow_list():
        names = serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins = {
            name: type(PickledObject.__name__, (PickledObject,), {"class_name": name.rpartition(".")[2]})
            for name in names
            if name.partition(".")[0] not in _STANDARD_MODULES or name.startswith(_STANDARD_DATA)
        }
        content = read_pickle(path, {**stand_ins, **_DILL_STAND_INS})
    entries = content if isinstance(content, dict) else {"model": content}
    for key in ("ema", "model"):
        if isinstance(entries.get(key), PickledObject):
            return ModuleCheckpoint(entries[key], entries, path)
    raise UserError(f"{path} holds modules, but none as `model` or `ema`. Save the model's state dict instead.")


@contextmanager
def _own_allow_list() -> Iterator[None]:
    """Set aside the classes that the program has allowed, which would be built in place of our records."""
    with _ALLOW_LIST:
        allowed = serialization.get_safe_globals()
        serialization.clear_safe_globals()
        try:
            yield
        finally:
            serialization.add_safe_globals(allowed)


@contextmanager
def inspecting(path: Path) -> Iterator[None]:
    """Refuse a file whose records lack what is read from them, or hold values of another type."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is damaged, or its model was changed in a way that is not known ({error!r})."
        ) from error
