"""Choosing a fine-tuning's work folder: a new one, or that of the run to resume."""

import logging
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from openvocab.errors import UserError
from openvocab.files import numbered, read_json, write_json
from openvocab.outputs import FINETUNING_CONFIG, FINETUNING_REQUEST, check_outputs

logger = logging.getLogger(__name__)

_REQUEST_FILE = "finetune.json"
_RESULTS = ("*.safetensors", "*.pth", "metrics.json", "report.html")
_FIXED_FOR_A_RUN = {"model": "MODEL", "data": "DATA", "mode": "--mode", "images": "--images", "size": "--size"}


class Request(msgspec.Struct, frozen=True):
    """The arguments of `finetune` that a resumed run needs, with absolute paths."""

    model: str
    data: str
    mode: str
    images: str | None
    size: int | None
    epochs: int | None
    check: str | None
    check_images: str | None

    def write(self, folder: Path) -> None:
        """Record it in a work folder."""
        write_json(folder / _REQUEST_FILE, asdict(self))

    def continuing(self, earlier: "Request", folder: Path) -> "Request":
        """Take what was left out from the request that started the run in `folder`, and refuse another run's."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if self.check:
            given["check_images"] = self.check_images
        for name, option in _FIXED_FOR_A_RUN.items():
            if name in given and given[name] != (before := getattr(earlier, name)):
                raise UserError(
                    f"The run in {folder} cannot change {option} from {before or 'the default'} to {given[name]}. "
                    "Undo that, or start a new run in another folder, without --resume."
                )
        return replace(earlier, **given)


def read_request(folder: Path) -> Request | None:
    """Read the request that a folder's fine-tuning runs with, or give None if it has none."""
    path = folder / _REQUEST_FILE
    try:
        return msgspec.convert(read_json(path), Request) if path.exists() else None
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is damaged. Start a new run in another --work-dir.") from error


def choose_folder(work_dir: Path | None, request: Request, resume: bool) -> tuple[Path, Request | None]:
    """Give the work folder, and the request of the run in it if that is to be resumed.

    work_dir: the user's choice. By default it is a new folder, or the latest run of this model, data and mode.
    """
    data = Path(request.data)
    folder = work_dir or _default_folder(request, resume)
    if data.is_dir() and folder.resolve().is_relative_to(data.resolve()):
        raise UserError(f"{folder} is inside the dataset, which is never written to. Choose another --work-dir.")
    earlier = read_request(folder) if resume else None
    if not earlier and any(any(folder.glob(pattern)) for pattern in _RESULTS):
        command = "--resume" if (folder / _REQUEST_FILE).exists() else "`openvocab train` on its config, with --resume"
        raise UserError(
            f"{folder} holds the results of an earlier run. Choose another --work-dir, or continue it by {command}."
        )
    config = folder / "config.py"
    if not earlier:  # a run's own config may have been edited
        check_outputs((config, FINETUNING_CONFIG), (folder / _REQUEST_FILE, FINETUNING_REQUEST), inputs=[request.model])
    if resume and not earlier:
        logger.warning("There is no such run to resume, so a new one starts in %s.", folder)
    return folder, earlier


def _default_folder(request: Request, resume: bool) -> Path:
    name = f"{Path(request.data).resolve().stem}-{request.mode}"
    if resume:
        records = [path for path in Path("work_dirs").glob(f"*/{_REQUEST_FILE}") if path.parent.name.startswith(name)]
        for path in sorted(records, key=lambda path: path.stat().st_mtime_ns, reverse=True):
            earlier = read_request(path.parent)
            if earlier and (earlier.model, earlier.data, earlier.mode) == (request.model, request.data, request.mode):
                return path.parent
    return next(path for each in numbered(name) if not (path := Path("work_dirs", each)).exists())
