"""Quantising a detector's ONNX graph to INT8, with NNCF."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx

from openvocab.extras import import_quietly
from openvocab.inference.int8 import make_activations_signed, make_activations_unsigned


def quantise_graph(
    graph: onnx.ModelProto,
    batches: Sequence[Sequence[int]],
    read_inputs: Callable[[Sequence[int]], Mapping[str, np.ndarray]],
    symmetric: bool,
) -> onnx.ModelProto:
    """Give a copy of the graph whose convolutions run in INT8.

    batches: of calibration images, from which the ranges of the activations are taken.
    read_inputs: from one of those to the graph's inputs by name. Further names are left out.
    symmetric: whether activations are signed with a zero point of 0, as TensorRT needs.
    """
    nncf = import_quietly("nncf")
    nncf.set_log_level(logging.ERROR)
    names = {each.name for each in graph.graph.input}

    def own_inputs(batch: Sequence[int]) -> dict[str, np.ndarray]:
        return {name: value for name, value in read_inputs(batch).items() if name in names}

    quantised = nncf.quantize(
        graph,
        nncf.Dataset(batches, own_inputs),
        preset=nncf.QuantizationPreset.PERFORMANCE if symmetric else nncf.QuantizationPreset.MIXED,
        subset_size=len(batches),
        ignored_scope=nncf.IgnoredScope(names=_kept_in_float(graph), validate=False),
        # 7-bit weights, whose products don't saturate on CPUs without VNNI.
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE),
    )
    if symmetric:
        make_activations_signed(quantised)
    else:
        make_activations_unsigned(quantised)
    return quantised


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
