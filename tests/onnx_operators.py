"""The operators that exports may use. They are among those that TensorRT 10's ONNX parser supports; Einsum is not here."""

TENSORRT_OPERATORS = frozenset(
    """Abs Add And ArgMax AveragePool BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape Conv Cos CumSum
    Div Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gemm Greater GreaterOrEqual GridSample Identity
    InstanceNormalization IsInf IsNaN LayerNormalization Less LessOrEqual Log LogSoftmax MatMul Max MaxPool Min Mod Mul Neg
    NonMaxSuppression NonZero Not Or Pad Pow Range Reciprocal ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum Relu Reshape Resize Round ScatterElements ScatterND Shape Sigmoid Sin Size Slice Softmax Softplus Split Sqrt
    Squeeze Sub Tile TopK Transpose Unsqueeze Where Xor""".split()
)
