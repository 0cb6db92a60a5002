"""Opening a MODEL in the backend that suits it and the machine."""

import ctypes.util
import importlib.util
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from openvocab.apis.conversion import BUILDING, NotConverted, open_converted
from openvocab.errors import UserError
from openvocab.files import PathLike
from openvocab.inference.backend import Backend
from openvocab.inference.graph_backend import GraphBackend
from openvocab.inference.runtimes import Graph, OnnxGraph, OpenVinoGraph, has_native_bf16
from openvocab.plugins import named_model, named_models

if TYPE_CHECKING:
    from openvocab.models.torch_backend import TorchBackend

_RUNTIMES: dict[str, type[Graph]] = {"onnx": OnnxGraph, "openvino": OpenVinoGraph}


def absolute_model(model: PathLike) -> PathLike:
    """Give a MODEL in a form that means the same from any working folder."""
    if export_file(model) or Path(model).is_file() or (Path(model).exists() and str(model) not in named_models()):
        return Path(model).absolute()
    return model


def export_file(model: PathLike) -> Path | None:
    """Give the main file if `model` is an export, or else None."""
    path = Path(model, "model.xml") if Path(model).is_dir() else Path(model)
    return path if path.suffix.lower() in (".onnx", ".xml") and path.is_file() else None


def open_torch_backend(
    model: PathLike,
    device: str | None = None,
    precision: str = "fp32",
    cuda_graphs: bool = False,
    proposals: bool = False,
) -> "TorchBackend":
    """Load any MODEL but an export into PyTorch. The arguments are as for `open_backend` and `TorchBackend`."""
    named_model(model)  # a wrong name is refused before the slow imports
    from openvocab.hardware import choose_device
    from openvocab.models.loading import load_model
    from openvocab.models.torch_backend import TorchBackend, describe

    with BUILDING:
        saved = load_model(model)
        detector = saved.build().to(choose_device(device))
    info = describe(detector, saved.classes, saved.prompts, saved.class_thresholds)
    return TorchBackend(detector, precision, info, cuda_graphs, proposals)


def open_backend(
    model: PathLike,
    device: str | None = None,
    precision: str = "auto",
    engine: str = "auto",
    convert: bool = True,
    cuda_graphs: bool = False,
    size: int | None = None,
) -> Backend:
    """Open any MODEL for inference.

    device: cpu, cuda or cuda:N; by default a GPU if there is one.
    precision: auto, fp32, fp16 or bf16.
    engine: the backend's name. "auto" is PyTorch on a GPU, and on a CPU the fastest that is installed.
    convert: whether "auto" may spend some seconds on converting a model that is not yet in the cache.
    cuda_graphs: see `TorchBackend`.
    size: the input size that will be used, if it is not the model's own.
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
    if chosen == "torch":
        return open_torch_backend(model, device, precision)
    original = cache(lambda: open_torch_backend(model, "cpu"))
    try:
        return open_converted(model, original, _RUNTIMES[chosen], precision, device, convert or engine != "auto", size)
    except NotConverted:
        if engine != "auto":
            raise
    original().set_precision(precision)
    return original()


def _fastest_backend(device: str | None, precision: str) -> str:
    if device is None and ctypes.util.find_library("cuda"):  # without a driver, torch need not be imported to ask
        from openvocab.hardware import choose_device

        device = choose_device().type
    if device not in (None, "cpu") or precision == "fp16":
        return "torch"
    if precision != "fp32" and importlib.util.find_spec("openvino") and has_native_bf16():
        return "openvino"
    return "torch" if precision == "bf16" else "onnx"
