"""Changing how a quantised ONNX graph stores its activations."""

import numpy as np
import onnx
from onnx import TensorProto
from onnx.numpy_helper import from_array, to_array


def make_activations_unsigned(graph: onnx.ModelProto) -> None:
    """Store the same values in uint8. OpenVINO computes signed activations wrongly, and loses most of the AP."""
    for _, zero in _activation_parameters(graph, TensorProto.INT8):
        _replace(zero, (to_array(zero).astype(int) + 128).astype(np.uint8))
    del graph.graph.value_info[:]  # it has the earlier types


def make_activations_signed(graph: onnx.ModelProto) -> None:
    """Store symmetric activations that are never negative in int8 too. The same range gets half of the levels."""
    for scale, zero in _activation_parameters(graph, TensorProto.UINT8):
        _replace(scale, to_array(scale) * np.float32(255 / 127))
        _replace(zero, to_array(zero).astype(np.int8))
    del graph.graph.value_info[:]


def _activation_parameters(graph: onnx.ModelProto, data_type: int) -> list[tuple[TensorProto, TensorProto]]:
    """Give the scale and the zero point of each activation that is quantised to this type."""
    constants = {each.name: each for each in graph.graph.initializer}
    quantisers = (node for node in graph.graph.node if node.op_type == "QuantizeLinear")
    pairs = ((constants[node.input[1]], constants[node.input[2]]) for node in quantisers)
    return [(scale, zero) for scale, zero in pairs if zero.data_type == data_type]


def _replace(constant: TensorProto, values: np.ndarray) -> None:
    constant.CopyFrom(from_array(np.asarray(values), constant.name))
