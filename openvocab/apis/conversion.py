"""The cache of models that were converted to ONNX, for the backends that are faster than PyTorch on a CPU."""

import importlib.util
import logging
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from openvocab.errors import UserError
from openvocab.files import PathLike, atomic_path, cache_path, digest, file_stamp
from openvocab.inference.graph_backend import GraphBackend
from openvocab.inference.runtimes import METADATA_KEY, Graph, UnusableDevice
from openvocab.plugins import named_model, named_models, plugin_packages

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
    size: int | None = None,
) -> GraphBackend:
    """Open a model's cached graph, or raise `NotConverted`.

    original: gives the model in fp32 on the CPU. It is called only to convert it, or to embed new prompts.
    runtime, precision, device: as for `GraphBackend`.
    convert: whether to make the graph if it is missing, outdated or damaged.
    size: the input size that will be used; the model's own by default. Some models need a graph for each.
    """
    name, stamps = _source(model)
    usual = cache_path("graphs", digest(name), digest(stamps, _code_stamp()), "model.onnx")
    resized = usual.with_stem(f"model-{size}")

    def open_graph() -> GraphBackend:
        backend = GraphBackend(
            resized if resized.exists() else usual,
            runtime,
            precision,
            device,
            original,
            write_large=lambda large, metadata: _convert_large(original(), large, metadata, size),
        )
        if backend.info.fixed_size and size not in (None, backend.info.settings.input_size):
            raise NotConverted(f"{model} has not been converted for {size} pixels.")
        return backend

    try:
        return open_graph()
    except UnusableDevice:
        raise
    except UserError as error:
        if not convert:
            raise NotConverted(f"{model} has not been converted.") from error
    with BUILDING, _one_process_at_a_time(usual.parents[1].with_suffix(".lock")):
        with suppress(UserError):  # another may have converted it meanwhile
            return open_graph()
        backend = original()
        if backend.network.takes_any_shape or size in (None, backend.info.settings.input_size):
            _convert(model, backend, usual, None)
        else:
            _convert(model, backend, resized, size)
        return open_graph()


def _source(model: PathLike) -> tuple[str, list[tuple[str, int, int, int]]]:
    """Give a name for a model, and the stamps of its files if they are the user's."""
    path = Path(model)
    if not path.is_file() and (str(model) in named_models() or not path.exists()):
        named_model(model)  # refuses a wrong name
        return str(model), []
    files = [path] if path.is_file() else sorted(each for each in path.iterdir() if each.is_file())
    return str(path.resolve()), [file_stamp(each) for each in files]


@contextmanager
def _one_process_at_a_time(lock: Path) -> Iterator[None]:
    """Keep processes that start together from mixing their graphs. A cache that can't be written needs no lock."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(lock))
        yield


def _convert(model: PathLike, backend: "TorchBackend", path: Path, size: int | None) -> None:
    if not backend.network.is_converted_for_cpus:
        raise NotConverted(f"To run {model} outside PyTorch, export it first.")
    if not (backend.network.takes_any_shape or backend.info.settings.is_always_square):
        raise NotConverted(f"To run {model} outside PyTorch, export it first: its graph takes only one image size.")
    from openvocab.export.writing import export

    try:
        for outdated in set(path.parents[1].glob("*")) - {path.parent}:
            shutil.rmtree(outdated, ignore_errors=True)
        export(backend, path, size=size, standalone=False)
    except OSError as error:
        logger.warning("The converted model can't be cached: %s", error)
        raise NotConverted(f"{model} runs only in PyTorch until OPENVOCAB_CACHE names a writable folder.") from error


def _convert_large(backend: "TorchBackend", path: Path, metadata: str, size: int | None) -> None:
    """Add the graph for large vocabularies, which few users need, beside the one that has this metadata."""
    import onnx

    from openvocab.export.tracing import trace_large_detector

    info, width = backend.info, backend.text_encoder.dim + backend.info.learned_width
    network, size = backend.network, size or info.settings.input_size
    with BUILDING:
        graph = trace_large_detector(
            network, width, size, info.masks, network.takes_any_shape, from_features=network.has_feature_split
        )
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
