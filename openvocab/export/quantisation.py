"""Quantising a detector's ONNX graph to INT8, with NNCF."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx

from openvocab.extras import import_quietly


def quantise_graph(
    graph: onnx.ModelProto,
    batches: Sequence[Sequence[int]],
    read_inputs: Callable[[Sequence[int]], Mapping[str, np.ndarray]],
    symmetric: bool,
) -> onnx.ModelProto:
    """Give a copy of the graph whose convolutions run in INT8.

    batches: of calibration images, from which the ranges of the activations are taken.
    read_inputs: from one of those to the graph's inputs by name. Further names are left out.
    symmetric: whether activations are signed with a zero point of 0, as TensorRT needs. That wastes a bit after SiLU.
    """
    nncf = import_quietly("nncf")
    nncf.set_log_level(logging.ERROR)
    names = {each.name for each in graph.graph.input}

    def own_inputs(batch: Sequence[int]) -> dict[str, np.ndarray]:
        return {name: value for name, value in read_inputs(batch).items() if name in names}

    # 7-bit weights, whose products don't saturate on CPUs without VNNI.
    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
    if symmetric:
        parameters = import_quietly("nncf.quantization.advanced_parameters")
        advanced.activations_quantization_params = parameters.QuantizationParameters(
            mode=parameters.QuantizationMode.SYMMETRIC, signedness_to_force=True
        )
    quantised = nncf.quantize(
        graph,
        nncf.Dataset(batches, own_inputs),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(batches),
        ignored_scope=nncf.IgnoredScope(names=_kept_in_float(graph), validate=False),
        advanced_parameters=advanced,
    )
    return quantised if symmetric else _with_unsigned_activations(quantised)


def _with_unsigned_activations(graph: onnx.ModelProto) -> onnx.ModelProto:
    """The same values. With signed ones and a zero point, OpenVINO's results are wrong enough to halve the AP."""
    constants = {each.name: each for each in graph.graph.initializer}
    for node in graph.graph.node:
        if node.op_type == "QuantizeLinear" and (zero := constants[node.input[2]]).data_type == onnx.TensorProto.INT8:
            shifted = onnx.numpy_helper.to_array(zero).astype(int) + 128
            zero.CopyFrom(onnx.numpy_helper.from_array(shifted.astype(np.uint8), zero.name))
    del graph.graph.value_info[:]
    return graph


def _kept_in_float(graph: onnx.ModelProto) -> list[str]:
    """All but the convolutions and what joins them: scores, boxes and the products with the text need precision."""
    wanted: set[str] = set()
    names = []
    for node in reversed(graph.graph.node):
        leads_to_convolution = node.op_type == "Conv" or not wanted.isdisjoint(node.output)
        if leads_to_convolution:
            wanted.update(node.input)
        if not leads_to_convolution or node.op_type in ("MatMul", "Gemm", "ReduceMax", "Softmax"):
            names.append(node.name)
    return names
