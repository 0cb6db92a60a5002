"""Fetching pretrained weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from openvocab.errors import UserError

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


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
            f"Could not load {what}: {reason}\nCheck the name and the network, or use a local copy. "
            "`openvocab models` lists other models."
        ) from error
