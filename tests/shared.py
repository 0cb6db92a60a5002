"""Reference outputs and real data, which lie beside the checkout and are not part of the project."""

import importlib.util
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
_FOLDER = Path(os.environ.get("OPENVOCAB_TEST_DATA") or ROOT.parent / "shared")


def shared(relative):
    path = _FOLDER / relative
    if not path.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{path} is missing")
    return path


def seeded():
    spec = importlib.util.spec_from_file_location("seeded", shared("reference/seeded.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
