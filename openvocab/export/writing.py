"""Writing a model as ONNX or OpenVINO files that carry all that is needed to run them."""

import io
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import onnx
import torch
from msgspec.structs import replace

from openvocab.errors import UserError
from openvocab.export.static import trace_static
from openvocab.export.tensorrt import conform_to_tensorrt
from openvocab.export.tracing import suppress_in_graph, trace_detector, trace_features, trace_fold, trace_text
from openvocab.extras import import_quietly
from openvocab.files import PathLike, atomic_path
from openvocab.inference.graph_backend import FORMAT_VERSION, TEXT_ROLES, companion
from openvocab.inference.info import StaticLayout
from openvocab.inference.predictor import embed, unreadable_prompts
from openvocab.inference.runtimes import FP32_KEY, METADATA_KEY
from openvocab.inference.thresholds import stored_thresholds
from openvocab.models.torch_backend import TorchBackend
from openvocab.outputs import EXPORT, EXPORT_PART, OPENVINO_WEIGHTS, check_outputs
from openvocab.text.scripts import warn_of_unknown_script
from openvocab.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    import openvino


def check_export_path(path: Path, baked: bool, inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuse a path at which any file of an export would replace something that is no earlier export.

    baked: whether the vocabulary is baked in, so that there are no graphs beside the main one.
    inputs: the files that the export reads.
    """
    graphs = {path: EXPORT} | dict.fromkeys([] if baked else _parts(path), EXPORT_PART)
    # Weights have no signature. They are ours if the graph beside them is.
    lone_weights = [each.with_suffix(".bin") for each in graphs if each.suffix == ".xml" and not each.exists()]
    check_outputs(*graphs.items(), *((each, OPENVINO_WEIGHTS) for each in lone_weights), inputs=inputs)


def _parts(path: Path) -> list[Path]:
    """List the graphs that an export may have beside its main one."""
    return [companion(path, role) for role in ("fold", *TEXT_ROLES)]


def export(
    backend: TorchBackend,
    path: Path,
    vocabulary: Vocabulary | None = None,
    size: int | None = None,
    nms: bool = False,
    standalone: bool = True,
    quantise: Callable[[onnx.ModelProto], onnx.ModelProto] | None = None,
    static: StaticLayout | None = None,
) -> list[Path]:
    """Trace a model and write its graphs. Gives the files written, the main one last.

    backend: in fp32 on the CPU.
    path: ends in .onnx, or in .xml for OpenVINO.
    vocabulary: is baked in. Without one, the vocabulary is an input, and the graphs that make it are written too.
    size: the input's long side; the model's own by default.
    nms: whether the graph does the NMS.
    standalone: False is for the cache of converted graphs. It leaves out the text encoder, and where the network
        allows it, scores the features in a graph of its own.
    quantise: applied to the detector's graph.
    static: fixes all shapes. It needs a vocabulary and no `nms`, and must pass `check_static`.
    """
    any_shape = static is None and backend.network.takes_any_shape
    is_split = not standalone and backend.has_feature_split
    info = replace(backend.info, fixed_size=not any_shape, fixed_vocabulary=vocabulary is not None, static=static)
    info.settings = replace(info.settings, input_size=size or info.settings.input_size)
    size, width = info.settings.input_size, backend.text_encoder.dim + info.learned_width
    embeddings, classes = torch.ones(2, width) / width, None
    if vocabulary:
        info.classes, info.prompts = vocabulary.names, vocabulary.synonyms
        info.class_thresholds = stored_thresholds(backend, vocabulary)
        tokenizer = backend.tokenizer()
        info.ignores_case = tokenizer is not None and tokenizer.ignores_case
        info.in_unknown_script = unreadable_prompts(backend, vocabulary.prompts, info.learned)
        warn_of_unknown_script(info.in_unknown_script)
        embeddings = torch.from_numpy(embed(backend, vocabulary.prompts, info.learned))
        classes = torch.from_numpy(vocabulary.labels)
        info.stored_embeddings = {}  # the graph has those that it needs
    elif standalone and not backend.text_encoder.templates:
        raise UserError("This model has no text encoder, so its prompts can't change. Name them with --prompts.")
    suppress = partial(suppress_in_graph, classes=classes, iou=info.settings.nms_iou) if nms else None

    shared = {"format_version": FORMAT_VERSION, "export": uuid.uuid4().hex}
    if static:
        network = trace_static(backend.network, embeddings, classes, size, info.masks, static)
    else:
        network = trace_detector(
            backend.network, embeddings, size, info.masks, bool(vocabulary), any_shape, suppress, classes, is_split
        )
    if standalone:
        network = conform_to_tensorrt(network)
    # What scores features must stay in float32, and in bf16 OpenVINO rounds the boxes that a top-k gathers.
    if (backend.has_feature_split and not is_split) or (static and not static.raw):
        network.metadata_props.add(key=FP32_KEY, value="true")
    if is_split:
        features = trace_features(backend.network, size, any_shape)
        graphs = {path: _finished(features, shared | {"info": info, "has_feature_split": True}, path)}
        graphs[companion(path, "score")] = _finished(network, shared, path)
    else:
        graphs = {path: _finished(quantise(network) if quantise else network, shared | {"info": info}, path)}
    if not vocabulary:
        graphs[companion(path, "fold")] = _finished(trace_fold(backend.network, width), shared, path)
    if not vocabulary and standalone:
        encoders = backend.text_encoder.parts()
        for role, encoder in zip(TEXT_ROLES, encoders, strict=False):
            text: dict[str, Any] = {"tokenizer": encoder.loaded_tower().tokenizer, "templates": encoder.templates}
            text["text_graphs"] = len(encoders)
            graphs[companion(path, role)] = _finished(trace_text(encoder), shared | text, path)
    files = [file for target in reversed(graphs) for file in _save(graphs[target], target)]  # the main file last
    _remove_earlier_parts(each for each in _parts(path) if each not in graphs)
    return files


def _remove_earlier_parts(paths: Iterable[Path]) -> None:
    """Delete the graphs of an export that was replaced, which nothing can run. Other files of those names stay."""
    for path in paths:
        if path.is_file() and path.stat().st_size and EXPORT_PART.describes(path):
            if path.suffix == ".xml":
                path.with_suffix(".bin").unlink(missing_ok=True)
            path.unlink()


def _finished(graph: onnx.ModelProto, metadata: dict[str, Any], path: Path) -> "onnx.ModelProto | openvino.Model":
    graph.metadata_props.add(key=METADATA_KEY, value=msgspec.json.encode(metadata).decode())
    if path.suffix == ".onnx":
        return graph
    return import_quietly("openvino").Core().read_model(io.BytesIO(graph.SerializeToString()))


def _save(graph: "onnx.ModelProto | openvino.Model", path: Path) -> list[Path]:
    if path.suffix == ".onnx":
        with atomic_path(path) as partial_path:
            onnx.save(graph, partial_path)
        return [path]
    with atomic_path(path) as structure, atomic_path(path.with_suffix(".bin")) as weights:
        try:
            import_quietly("openvino").serialize(graph, structure, weights)
        except RuntimeError as error:
            raise UserError(f"{path} could not be written. Check that the disk has room.") from error
    return [path.with_suffix(".bin"), path]
