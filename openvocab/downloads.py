"""Fetching pretrained weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

from openvocab.errors import UserError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".bin", ".ckpt", ".json", ".onnx", ".pt", ".pth", ".py", ".safetensors", ".xml", ".zip")
_USUAL_FOLDERS = "checkpoints ckpts data downloads exports models outputs pretrained results runs weights work_dirs"


def is_surely_hub_id(name: str) -> bool:
    """Tell whether `name` is OWNER/MODEL, and nothing suggests that it is a mistyped path.

    It is taken for a path if it ends as a file does, if OWNER is like a folder that is here or is usual for models, or
    if a folder here holds something called MODEL.
    """
    owner, _, model = name.partition("/")
    if not (model and _HUB_ID.fullmatch(name)) or name.lower().endswith(_FILE_SUFFIXES):
        return False
    folders = [*_USUAL_FOLDERS.split(), *(path.name.lower() for path in Path().glob("*/"))]
    return not get_close_matches(owner.lower(), folders, cutoff=0.75) and not any(Path().glob(f"*/{model}"))


def folder_or_hub_id(name: str) -> str:
    """Give what `from_pretrained` takes for `name`. What looks like a path is never sent to the Hugging Face hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path)
    if not _HUB_ID.fullmatch(name) or Path(path.parts[0]).exists():
        raise UserError(
            f"{name} looks like a local path, and is no folder. Give a model's folder, or its id on the hub."
        )
    return name


@contextmanager
def fetching(what: str) -> Iterator[None]:
    """Turn a failure to get pretrained weights into one message."""
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Could not load {what}: {reason}\nCheck the name and the network, or use a local copy."
        ) from error
