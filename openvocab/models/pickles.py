"""Reading `torch.save` files without running anything from them."""

import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from openvocab.errors import UserError


class _Ignored:
    """Stands for the logs and arrays in MMEngine's checkpoints, which we never use."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return dict, ()


_IGNORED_NAMES = [
    "builtins.getattr",
    "mmengine.logging.history_buffer.HistoryBuffer",
    *(f"mmengine.logging.history_buffer.HistoryBuffer.{name}" for name in ("min", "max", "mean", "current")),
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
]


def is_safetensors(path: Path) -> bool:
    """Tell a safetensors file from a pickle by its content: a length of 8 bytes, and then JSON."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    """Read the named tensors of a safetensors file, a saved state dict, or another project's training checkpoint."""
    try:
        content = safetensors.torch.load_file(path) if is_safetensors(path) else read_pickle(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} could not be read ({error}). Check the path, or get the file again.") from error
    if isinstance(content, dict):
        content = content.get("state_dict", content.get("model", content))
    if not isinstance(content, dict) or not any(map(torch.is_tensor, content.values())):
        raise UserError(f"{path} holds no weights. Name a state dict, or a checkpoint that has one.")
    return {str(key).removeprefix("module."): value for key, value in content.items() if torch.is_tensor(value)}


def read_pickle(path: Path, stand_ins: Mapping[str, Callable[..., object]] | None = None) -> Any:
    """Read a file of tensors and plain containers to the CPU. One that would run code is refused.

    stand_ins: by dotted name, what is called in place of other classes and functions that the file names.
    """
    allowed = {**dict.fromkeys(_IGNORED_NAMES, _Ignored), **(stand_ins or {})}
    with reading(path), torch.serialization.safe_globals([(value, name) for name, value in allowed.items()]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading a pickle into a message."""
    try:
        yield
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"{path} could not be read: {error.strerror}.") from error
    except Exception as error:  # a damaged pickle raises nearly anything
        called = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
        if called:
            raise UserError(f"{path} was refused: loading it would run {called[1]}.") from error
        raise UserError(f"{path} is damaged, or is not a model file or a checkpoint. Get the file again.") from error
