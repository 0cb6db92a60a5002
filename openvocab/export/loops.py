"""Turning the steps that `scan_prompts` marked in a trace into ONNX Loops."""

import onnx
from onnx import NodeProto, TensorProto, helper

from openvocab.models.prompt_scan import BEGIN, END, MARKER_DOMAIN


def roll_loops(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace each pair of markers, and what depends on the first, with a Loop. The model is changed in place."""
    if not any(node.domain == MARKER_DOMAIN for node in model.graph.node):
        return model
    types = {each.name: each.type for each in model.graph.value_info}
    outer: list[NodeProto] = []
    body_of: dict[str, list[NodeProto]] = {}  # for each value that is made in a step, that step's nodes
    for node in model.graph.node:
        body = next((body_of[name] for name in node.input if name in body_of), None)
        if node.op_type == BEGIN:
            body = []
        if body is None:
            outer.append(node)
        elif node.op_type == END:
            outer.append(_loop(body[0], body[1:], node, types))
        else:
            body.append(node)
            body_of.update(dict.fromkeys(node.output, body))
    opsets = [each for each in model.opset_import if each.domain != MARKER_DOMAIN]
    del model.graph.node[:], model.graph.value_info[:], model.opset_import[:]
    model.graph.node.extend(outer)
    model.opset_import.extend(opsets)
    return model


def _loop(begin: NodeProto, step: list[NodeProto], end: NodeProto, types: dict[str, onnx.TypeProto]) -> NodeProto:
    """Build the Loop, whose body reads all but the state straight from the outer graph."""
    index, *state = begin.output
    going_on, still_going_on = f"{index}/condition", f"{index}/next_condition"
    inputs = [
        helper.make_tensor_value_info(index, TensorProto.INT64, []),
        helper.make_tensor_value_info(going_on, TensorProto.BOOL, []),
    ]
    outputs = [helper.make_tensor_value_info(still_going_on, TensorProto.BOOL, [])]
    for before, after in zip(state, end.input[1:], strict=True):
        tensor = types[before].tensor_type
        any_shape = [None] * len(tensor.shape.dim)
        inputs.append(helper.make_tensor_value_info(before, tensor.elem_type, any_shape))
        outputs.append(helper.make_tensor_value_info(after, tensor.elem_type, any_shape))
    nodes = [*step, helper.make_node("Identity", [going_on], [still_going_on])]
    body = helper.make_graph(nodes, f"{end.name}/body", inputs, outputs)
    steps, *first_state = begin.input
    return helper.make_node("Loop", [steps, "", *first_state], end.output[1:], end.name, body=body)
