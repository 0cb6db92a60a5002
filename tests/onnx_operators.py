"""TensorRT's documented rules for an ONNX graph, at 10.1. No export has been run in TensorRT itself."""

import onnx
from onnx import TensorProto, numpy_helper

TENSORRT_OPERATORS = set(
    """
Abs Add And ArgMax AveragePool BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos
CumSum DequantizeLinear Div Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gemm Greater
GreaterOrEqual GridSample Identity InstanceNormalization IsInf IsNaN LayerNormalization Less LessOrEqual Log LogSoftmax
MatMul Max MaxPool Min Mod Mul Neg NonMaxSuppression NonZero Not Or Pad Pow QuantizeLinear Range Reciprocal ReduceL2
ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize Round ScatterElements ScatterND
Shape Sigmoid Sin Size Slice Softmax Softplus Split Sqrt Squeeze Sub Tanh Tile TopK Transpose Unsqueeze Where Xor
""".split()
)
_TYPES = {TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL, TensorProto.INT8}
_MOST_K, _MOST_AXES = 3840, 8


def broken_rules(path, static=False):
    """Name each rule that the file's graph breaks. With `static`, every tensor must also have a fixed shape."""
    model = onnx.load(path)
    onnx.checker.check_model(model)
    del model.graph.value_info[:]  # ONNX's own inference is the judge
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    constants = {each.name: each for each in graph.initializer}
    tensors = {each.name: each.type.tensor_type for each in (*graph.input, *graph.value_info, *graph.output)}
    types = {name: each.elem_type for name, each in tensors.items()}
    types |= {name: each.data_type for name, each in constants.items()}
    inputs, broken = {each.name for each in graph.input}, set()
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        broken.update(_broken_by_node(node, types, constants))
        for name in filter(None, (*node.input, *node.output)):
            is_cast_input = types.get(name) == TensorProto.UINT8 and name in inputs and node.op_type == "Cast"
            if name not in types:
                broken.add(f"{node.op_type} has a tensor of unknown type")
            elif types[name] not in _TYPES and not is_cast_input:
                broken.add(f"{node.op_type} has a tensor of {TensorProto.DataType.Name(types[name])}")
        for each in (tensors[name] for name in node.output if name in tensors):
            if len(each.shape.dim) > _MOST_AXES:
                broken.add(f"{node.op_type} has too many axes")
            if static and not (each.HasField("shape") and all(axis.HasField("dim_value") for axis in each.shape.dim)):
                broken.add(f"{node.op_type} has no fixed shape")
    return broken


def _broken_by_node(node, types, constants):
    kind = node.op_type
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}

    def constant(at):
        name = node.input[at] if at < len(node.input) else None
        return numpy_helper.to_array(constants[name]) if name in constants else None

    if node.domain or kind not in TENSORRT_OPERATORS:
        yield f"{kind} is not supported"
    if kind == "TopK" and not attributes.get("sorted", 1):
        yield "TopK is not sorted"
    if kind == "TopK" and (constant(1) is None or constant(1).item() > _MOST_K):
        yield f"TopK's K is not a constant of at most {_MOST_K}"
    if kind == "CumSum" and types.get(node.input[0]) != TensorProto.FLOAT:
        yield "CumSum is not of floats"
    if kind == "CumSum" and constant(1) is None:
        yield "CumSum's axis is not a constant"
    if kind in ("QuantizeLinear", "DequantizeLinear"):
        if constant(1) is None or not (constant(1) > 0).all():
            yield f"{kind}'s scale is not a positive constant"
        if constant(2) is None or constant(2).any():
            yield f"{kind}'s zero point is not 0"
