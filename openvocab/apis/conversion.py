"""The cache of models that were converted to ONNX, for the backends that are faster than PyTorch on a CPU."""

import importlib.util
import logging
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from openvocab.errors import UserError
from openvocab.files import PathLike, atomic_path, cache_path, digest, file_stamp
from openvocab.inference.graph_backend import GraphBackend
from openvocab.inference.runtimes import METADATA_KEY, Graph, UnusableDevice
from openvocab.plugins import named_model, plugin_packages

if TYPE_CHECKING:
    from openvocab.models.torch_backend import TorchBackend

logger = logging.getLogger(__name__)

# Held to build or trace a model: MMEngine's default scope and PyTorch's exporter each have one state for a process.
BUILDING = threading.RLock()


class NotConverted(UserError):
    """The model has no graph in the cache, and can't or may not be given one. It still runs in PyTorch."""


def open_converted(
    model: PathLike,
    original: Callable[[], "TorchBackend"],
    runtime: type[Graph],
    precision: str,
    device: str | None,
    convert: bool,
) -> GraphBackend:
    """Open a model's cached graph, or raise `NotConverted`.

    original: gives the model in fp32 on the CPU. It is called only to convert it, or to embed new prompts.
    runtime, precision, device: as for `GraphBackend`.
    convert: whether to make the graph if it is missing, outdated or damaged.
    """
    source = (str(model),) if named_model(model) else file_stamp(Path(model))
    path = cache_path("graphs", digest(source[0]), digest(source, _code_stamp()), "model.onnx")

    def open_graph() -> GraphBackend:
        return GraphBackend(
            path,
            runtime,
            precision,
            device,
            original,
            write_large=lambda large, metadata: _convert_large(original(), large, metadata),
        )

    try:
        return open_graph()
    except UnusableDevice:
        raise
    except UserError as error:
        if not convert:
            raise NotConverted(f"{model} has not been converted.") from error
    with BUILDING:
        _convert(model, original(), path)
        return open_graph()


def _convert(model: PathLike, backend: "TorchBackend", path: Path) -> None:
    if not backend.network.takes_any_shape:
        raise NotConverted(f"To run {model} outside PyTorch, export it first: its graph takes only one image size.")
    from openvocab.export.writing import export

    try:
        for outdated in set(path.parents[1].glob("*")) - {path.parent}:
            shutil.rmtree(outdated, ignore_errors=True)
        export(backend, path, standalone=False)
    except OSError as error:
        logger.warning("The converted model can't be cached: %s", error)
        raise NotConverted(f"{model} runs only in PyTorch until OPENVOCAB_CACHE names a writable folder.") from error


def _convert_large(backend: "TorchBackend", path: Path, metadata: str) -> None:
    """Add the graph for large vocabularies, which few users need, beside the one that has this metadata."""
    import onnx

    from openvocab.export.tracing import trace_large_detector

    info, width = backend.info, backend.text_encoder.dim + backend.info.learned_width
    with BUILDING:
        graph = trace_large_detector(backend.network, width, info.settings.input_size, info.masks, any_shape=True)
    if graph is None:
        return
    onnx.helper.set_model_props(graph, {METADATA_KEY: metadata})
    try:
        with atomic_path(path) as partial:
            onnx.save(graph, partial)
    except OSError as error:
        logger.warning("The graph for many prompts can't be cached, so they take more memory: %s", error)


def _code_stamp() -> list[tuple[str, int, int, int]]:
    """A graph is outdated by any change to the code that made it."""
    files: list[Path] = []
    for package in sorted(plugin_packages()):
        spec = importlib.util.find_spec(package)
        if spec and spec.origin:
            origin = Path(spec.origin)
            files += sorted(origin.parent.rglob("*.py")) if origin.stem == "__init__" else [origin]
    return [file_stamp(file) for file in files if file.is_file()]
