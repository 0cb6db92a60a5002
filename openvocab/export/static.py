"""A folded detector as an ONNX graph in which every shape is fixed."""

import tempfile
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import onnx
import torch
from onnx import helper
from onnx.numpy_helper import from_array, to_array
from torch import Tensor

from openvocab.errors import UserError
from openvocab.export.tensorrt import MAX_TOP_K, infer_tensor_types
from openvocab.export.tracing import baked_vocabulary, trace
from openvocab.extras import import_quietly
from openvocab.inference.candidates import DenseCandidates
from openvocab.inference.info import StaticLayout
from openvocab.inference.static_graph import RawOutputs
from openvocab.models.base import FoldedDetector
from openvocab.models.prompt_scan import unrolled_scans


@runtime_checkable
class HasRawOutputs(Protocol):
    """A folded detector that can be exported with `--raw`."""

    def forward_raw(self, pixels: Tensor, vocabulary: dict[str, Tensor]) -> RawOutputs:
        """Score every place for every prompt, with no top-k and no integer tensor.

        pixels: (B, H, W, 3) float32 BGR from 0 to 255.
        vocabulary: from `fold`.
        """


def check_static(network: FoldedDetector, layout: StaticLayout) -> None:
    """Refuse a layout that the network can't be traced in."""
    if layout.raw and not isinstance(network, HasRawOutputs):
        raise UserError("This model has no raw outputs (`forward_raw`). Use --static without --raw.")
    if not layout.raw and not network.has_dense_path:
        raise UserError("This model has no path with fixed shapes (`forward_dense`). Leave out --static.")


@torch.no_grad()
def trace_static(
    network: FoldedDetector, embeddings: Tensor, classes: Tensor | None, size: int, masks: bool, layout: StaticLayout
) -> onnx.ModelProto:
    """Trace the graph from a batch of squares to `DenseCandidates`, or to `RawOutputs`. It has no threshold.

    embeddings: (P, width) of the prompts, which are baked in.
    classes: (P,) each prompt's class.
    size: the side of the input.
    masks: whether the coefficients and the prototypes are outputs too.
    layout: one that `check_static` accepts.
    """
    vocabulary = baked_vocabulary(network, embeddings, classes)
    fields = RawOutputs._fields if layout.raw else DenseCandidates._fields
    outputs = fields if masks else fields[:-2]

    def detect(pixels: Tensor) -> tuple[Tensor, ...]:
        if not layout.raw:
            return network.forward_dense(pixels, vocabulary, torch.tensor(0.0), MAX_TOP_K)[: len(outputs)]
        assert isinstance(network, HasRawOutputs)
        return network.forward_raw(pixels.permute(0, 2, 3, 1), vocabulary)[: len(outputs)]

    if layout.raw:
        pixels = torch.zeros(layout.batch, 3, size, size)
    else:
        pixels = torch.zeros(layout.batch, size, size, 3, dtype=torch.uint8)
    with unrolled_scans():
        graph = _fold_constants(trace(detect, network, {"pixels": pixels}, outputs, {}))
    return _sums_as_means(graph) if layout.raw else graph


def _fold_constants(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Compute all that does not depend on the pixels, shapes included. Small runtimes lack the operators for that."""
    runtime = import_quietly("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # keeps to ONNX's own operators
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        session = runtime.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
        folded = onnx.load(options.optimized_model_filepath)
    del folded.opset_import[:]  # it lists all that ONNX Runtime knows
    folded.opset_import.extend(graph.opset_import)
    for output, known in zip(folded.graph.output, session.get_outputs(), strict=True):
        output.CopyFrom(helper.make_tensor_value_info(known.name, output.type.tensor_type.elem_type, known.shape))
    return folded


def _sums_as_means(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace each ReduceSum with a mean times the count. pnnx drops a sum's axis, and ncnn then sums nothing."""
    graph, nodes = model.graph, []
    constants = {each.name: each for each in graph.initializer}
    shapes = {name: tensor.shape.dim for name, tensor in infer_tensor_types(model).items()}
    for node in graph.node:
        nodes.append(node)
        if node.op_type != "ReduceSum" or len(node.input) < 2:
            continue
        (terms, axes_name), (total,) = node.input, node.output
        axes = to_array(constants[axes_name]).tolist()
        count, mean = np.prod([shapes[terms][axis].dim_value for axis in axes], dtype=np.float32), f"{total}/mean"
        graph.initializer.append(from_array(np.asarray(count), f"{total}/count"))
        keepdims = helper.get_node_attr_value(node, "keepdims")
        nodes[-1] = helper.make_node("ReduceMean", [terms], [mean], node.name, axes=axes, keepdims=keepdims)
        nodes.append(helper.make_node("Mul", [mean, f"{total}/count"], [total], f"{node.name}/Mul"))
    used = {name for node in nodes for name in node.input}
    for name in constants.keys() - used:
        graph.initializer.remove(constants[name])
    del graph.node[:]
    graph.node.extend(nodes)
    return model
