"""Importing the libraries that are optional or that report usage, with the reports switched off."""

import importlib
import os
import sys
from types import ModuleType

from openvocab.errors import UserError

_EXTRAS = {"openvino": "openvino", "nncf": "openvino", "starlette": "demo", "uvicorn": "demo", "trackers": "track"}


def import_quietly(module: str) -> ModuleType:
    """Import a module with its usage reports off, for this process only. A missing extra is a UserError."""
    for name, value in {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}.items():
        os.environ.setdefault(name, value)
    # OpenVINO reports its own import, unless importing its reporter fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        raise UserError(f"This needs {error.name}. Run: pip install 'openvocab[{_EXTRAS[error.name]}]'") from error
