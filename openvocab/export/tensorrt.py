"""Rewriting a traced graph to keep TensorRT's rules, without changing what it computes."""

import math

import onnx
from onnx import NodeProto, TensorProto, helper

MAX_TOP_K = 3840
_MOST_SHAPE_VALUES = 64  # a larger constant is a weight, on whose values no shape depends


def conform_to_tensorrt(model: onnx.ModelProto) -> onnx.ModelProto:
    """Cast bytes before anything reads them, sort each TopK, and do each CumSum in floats. It changes the model."""
    integers = {name for name, tensor in infer_tensor_types(model).items() if tensor.elem_type == TensorProto.INT64}
    as_floats = {
        each.name: f"{each.name}/float"
        for each in model.graph.input
        if each.type.tensor_type.elem_type == TensorProto.UINT8
    }
    nodes = [_cast(name, cast, TensorProto.FLOAT) for name, cast in as_floats.items()]
    for node in model.graph.node:
        node.input[:] = [as_floats.get(name, name) for name in node.input]
        for attribute in node.attribute:
            if node.op_type == "TopK" and attribute.name == "sorted":
                attribute.i = 1
        nodes += _cumsum_in_floats(node) if node.op_type == "CumSum" and node.input[0] in integers else [node]
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(nodes)
    return model


def infer_tensor_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    """Give the type and the shape of each inner tensor, without the copies of the weights that ONNX would make."""
    graph = model.graph
    inputs, small = list(graph.input), []
    for each in graph.initializer:
        if math.prod(each.dims) <= _MOST_SHAPE_VALUES:
            small.append(each)
        else:
            inputs.append(helper.make_tensor_value_info(each.name, each.data_type, each.dims))
    light = helper.make_graph(graph.node, graph.name, inputs, graph.output, small)
    inferred = onnx.shape_inference.infer_shapes(helper.make_model(light, opset_imports=model.opset_import))
    return {each.name: each.type.tensor_type for each in inferred.graph.value_info}


def _cast(source: str, target: str, to: int) -> NodeProto:
    return helper.make_node("Cast", [source], [target], f"{target}/Cast", to=to)


def _cumsum_in_floats(node: NodeProto) -> list[NodeProto]:
    """Put casts around a CumSum of int64. Its counts stay exact up to 16 million."""
    source, target = node.input[0], node.output[0]
    node.input[0], node.output[0] = f"{target}/terms", f"{target}/sums"
    return [_cast(source, node.input[0], TensorProto.FLOAT), node, _cast(node.output[0], target, TensorProto.INT64)]
