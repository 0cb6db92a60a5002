"""Reading `torch.save` files without running anything from them."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from openvocab.errors import UserError


class _Ignored:
    """Stands for the logs and arrays in MMEngine's checkpoints, which we never use."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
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


def read_pickle(path: Path) -> Any:
    """Tensors and plain containers, on the CPU."""
    try:
        with torch.serialization.safe_globals([(_Ignored, name) for name in _IGNORED_NAMES]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except OSError as error:
        raise UserError(f"{path} could not be read: {error.strerror}.") from error
    except Exception as error:  # a damaged pickle raises nearly anything
        called = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
        if called:
            raise UserError(f"{path} was refused: loading it would run {called[1]}.") from error
        raise UserError(f"{path} is damaged, or is not a model file or a checkpoint. Get the file again.") from error
