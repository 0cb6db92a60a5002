"""The rule for every output: a command replaces only an earlier result of its own kind.

A file that the user names goes through `check_outputs` before the work starts. An image or a video that we name takes
its place from `free_path`, and so replaces nothing.
"""

import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from openvocab.errors import UserError
from openvocab.files import PathLike, is_stream, numbered

_UNPORTABLE = re.compile(r'[\x00-\x1f<>:"/\\|?*]|\A[. ]|[. ]\Z')
_WINDOWS_DEVICE = re.compile(r"\A(?=(con|prn|aux|nul|com\d|lpt\d) *(\.|\Z))", re.IGNORECASE)
_MAX_NAME_BYTES = 120


class Kind(NamedTuple):
    """A kind of result, and how an earlier one is recognised.

    description: completes "is not ...".
    signature: a regular expression that the file's bytes contain, in what this and earlier releases write.
    """

    description: str
    signature: bytes

    def describes(self, path: Path) -> bool:
        """Tell whether a file that is not empty is of this kind."""
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            find = re.match if self.signature.startswith(rb"\A") else re.search  # a search would read all of it
            return bool(find(self.signature, content, re.DOTALL))


PREDICTIONS = Kind(
    "a result of `predict`",  # JSON Lines or CSV
    rb'\A(\{"source":"[^\n]*?","frame":\d+,"width":|(\xef\xbb\xbf)?"source","frame","width","height","label",)',
)
METRICS = Kind("a file of metrics", rb'\A\{\s*"A[PR][^"]*": [^"\[{]+("[^"]+": [^"\[{]+)*\}\s*\Z')
CLASS_METRICS = Kind("a file of metrics by class", rb'\A\[(\]\s*\Z|\s*\{\s*"name": [^\n]*\s*"(mask_)?AP": )')
REGISTERED_METRICS = Kind("a file of metrics", rb'\A\{(\}\s*\Z|\n ")')  # any names: only beside CLASS_METRICS
FINETUNING_CONFIG = Kind("a config that `finetune` wrote", rb'fileDirname \}\}"""  # the folder that this file is in')
FINETUNING_REQUEST = Kind("a record of `finetune`", rb'\A\{\s*"model": .*"data": .*"mode": .*"check_images": ')
RESULTS = Kind("a results file of ours", rb'\A\[(\]\s*\Z|\{"image_id":[^{]*?,"category_id":[^{,]*,"score":)')
INSPECTION = Kind("a result of `inspect`", rb'\A\{\s*"splits": \{.*\n "problems": \[')
SUMMARY = Kind("a result of `info`", rb'\A\{\s*"conditions": .*\n "missing": \[')
GROUNDING = Kind("a result of `label`", rb'\A\{\s*"info": ?\{[^{}]*"model_labelled": ?true')
EXPORT = Kind("an export of ours", rb'openvocab(\x12.{1,5}\{"| value="\{&quot;)format_version')  # ONNX or OpenVINO
EXPORT_PART = Kind("a text or fold graph of an export of ours", EXPORT.signature + rb"(?![^{}]*info)")
OPENVINO_WEIGHTS = Kind("part of an export of ours", rb"\A(?!)")  # never recognised without their graph
SAVED_PROMPTS = Kind("a file of saved prompts", rb'\A.{8}\{"__metadata__":\{"openvocab_prompts":')


def check_outputs(
    *outputs: tuple[PathLike | None, Kind], folder: PathLike | None = None, inputs: Iterable[PathLike | None] = ()
) -> None:
    """Refuse outputs that can't be written, or that would replace an input, each other, or a file of another kind.

    An empty file may be replaced, and a stream such as /dev/stdout is always accepted. Any path may be None.

    outputs: each file that the command writes, with its kind.
    folder: where the command saves images or videos.
    inputs: the files that it reads.
    """
    files = [(Path(path), kind) for path, kind in outputs if path and not is_stream(Path(path))]
    places = [path.resolve() for path, _ in files]
    if folder:
        _check_writable(Path(folder))
        places.append(Path(folder).resolve())
    read = [Path(each) for each in inputs if each]
    for path, kind in files:
        if sum(place.is_relative_to(path.resolve()) for place in places) > 1 and not path.is_dir():
            raise UserError(f"{path} is named for two outputs. Give each its own name.")
        _check_writable(path.resolve().parent)
        _check_replaceable(path, kind, read)


def _check_writable(folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise UserError(f"{nearest} is a file, and a folder is needed there. Write the results elsewhere.")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"There is no permission to write in {nearest}. Write the results elsewhere.")


def _check_replaceable(path: Path, kind: Kind, inputs: list[Path]) -> None:
    if not path.exists():
        return
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")
    if any(each.exists() and path.samefile(each) for each in inputs):
        raise UserError(f"{path} is one of the inputs. Write the results elsewhere.")
    if path.stat().st_size and not kind.describes(path):
        raise UserError(f"{path} exists, and is not {kind.description}. Choose another name, or delete it first.")


def portable_name(text: str) -> str:
    """Turn any text into the name of one file or folder that is not hidden, and that Windows takes too."""
    short = text.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
    return _WINDOWS_DEVICE.sub("_", _UNPORTABLE.sub("_", short)) or "_"


def free_path(path: Path) -> Path:
    """Give `path` if nothing has that name, or else the first free one of NAME-2, NAME-3 and so on."""
    return next(each for each in map(path.with_stem, numbered(path.stem)) if not os.path.lexists(each))
