"""Choosing the backend for a model, and caching its converted graph."""

import ctypes.util
import importlib.util
import logging
import shutil
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from openvocab.errors import UserError
from openvocab.files import PathLike, cache_path, digest, file_stamp
from openvocab.inference.backend import Backend
from openvocab.inference.graph_backend import GraphBackend
from openvocab.inference.runtimes import OnnxGraph, OpenVinoGraph, UnusableDevice, has_native_bf16
from openvocab.plugins import named_model, plugin_packages

if TYPE_CHECKING:
    from openvocab.models.torch_backend import TorchBackend

logger = logging.getLogger(__name__)

_RUNTIMES: dict[str, type[OnnxGraph | OpenVinoGraph]] = {"onnx": OnnxGraph, "openvino": OpenVinoGraph}


def export_file(model: PathLike) -> Path | None:
    """The main file, if `model` is an export."""
    path = Path(model, "model.xml") if Path(model).is_dir() else Path(model)
    return path if path.suffix.lower() in (".onnx", ".xml") and path.is_file() else None


def open_torch_backend(
    model: PathLike, device: str | None = None, precision: str = "fp32", cuda_graphs: bool = False
) -> "TorchBackend":
    named_model(model)  # a wrong name is refused before the slow imports
    from openvocab.hardware import choose_device
    from openvocab.models.loading import load_model
    from openvocab.models.torch_backend import TorchBackend, describe

    saved = load_model(model)
    detector = saved.build().to(choose_device(device))
    return TorchBackend(detector, precision, describe(detector, saved.classes, saved.prompts), cuda_graphs)


def open_backend(
    model: PathLike,
    device: str | None = None,
    precision: str = "auto",
    engine: str = "auto",
    convert: bool = True,
    cuda_graphs: bool = False,
) -> Backend:
    """engine: "auto" is PyTorch on a GPU, and on a CPU the fastest that is installed.
    convert: whether "auto" may spend some seconds on converting a model that is not yet in the cache.
    cuda_graphs: see `TorchBackend`.
    """
    if precision not in ("auto", "fp32", "fp16", "bf16") or engine not in ("auto", "torch", *_RUNTIMES):
        raise UserError(f"There is no precision {precision!r} or no engine {engine!r}. See `openvocab predict --help`.")
    device = None if device is None else str(device)
    if cuda_graphs:
        if engine in _RUNTIMES or export_file(model):
            raise UserError("CUDA graphs need PyTorch, and not an export or another engine. Leave out --cuda-graphs.")
        return open_torch_backend(model, device, precision, cuda_graphs)
    if engine != "torch" and (path := export_file(model)):
        needs_openvino = path.suffix.lower() == ".xml" or (engine == "auto" and precision in ("fp16", "bf16"))
        runtime = OpenVinoGraph if needs_openvino else _RUNTIMES.get(engine, OnnxGraph)
        return GraphBackend(path, runtime, precision, device)
    chosen = _fastest_backend(device, precision) if engine == "auto" else engine
    if chosen != "torch" and (cached := _open_converted(model, chosen, device, precision, convert or engine != "auto")):
        if engine != "auto" and not isinstance(cached, GraphBackend):
            raise UserError(f"To run {model} in {engine}, export it first: its graph takes only one image size.")
        return cached
    return open_torch_backend(model, device, precision)


def _fastest_backend(device: str | None, precision: str) -> str:
    if device is None and ctypes.util.find_library("cuda"):  # without a driver, torch need not be imported to ask
        from openvocab.hardware import choose_device

        device = choose_device().type
    if device not in (None, "cpu") or precision == "fp16":
        return "torch"
    if precision != "fp32" and importlib.util.find_spec("openvino") and has_native_bf16():
        return "openvino"
    return "torch" if precision == "bf16" else "onnx"


def _open_converted(model: PathLike, runtime: str, device: str | None, precision: str, convert: bool) -> Backend | None:
    source = (str(model),) if named_model(model) else file_stamp(Path(model))
    path = cache_path("graphs", digest(source[0]), digest(source, _code_stamp()), "model.onnx")
    original = cache(lambda: open_torch_backend(model, "cpu"))

    def opened() -> Backend:
        return GraphBackend(path, _RUNTIMES[runtime], precision, device, lambda prompts: original().encode(prompts))

    try:
        return opened()
    except UnusableDevice:
        raise
    except UserError:  # missing or damaged
        if not convert:
            return None
    backend = original()
    if not backend.network.takes_any_shape:
        backend.set_precision(precision)
        return backend
    from openvocab.export.writing import export

    try:
        for outdated in set(path.parents[1].glob("*")) - {path.parent}:
            shutil.rmtree(outdated, ignore_errors=True)
        export(backend, path, standalone=False)
    except OSError as error:
        logger.warning("Going on in PyTorch, since the converted model can't be cached: %s", error)
        return None
    return opened()


def _code_stamp() -> list[tuple[str, int, int, int]]:
    """A graph is outdated by any change to the code that made it."""
    origins = [Path(str(getattr(importlib.util.find_spec(name), "origin", ""))) for name in sorted(plugin_packages())]
    files = (sorted(each.parent.rglob("*.py")) if each.stem == "__init__" else [each] for each in origins)
    return [file_stamp(file) for group in files for file in group if file.is_file()]
