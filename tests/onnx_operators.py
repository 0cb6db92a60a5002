"""The operators that exports may use: common ones, and no Einsum. No export has been run in TensorRT itself."""

TENSORRT_OPERATORS = set(
    """
Abs Add And ArgMax AveragePool BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape Conv Cos CumSum
Div Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gemm Greater GreaterOrEqual GridSample
Identity InstanceNormalization IsInf IsNaN LayerNormalization Less LessOrEqual Log LogSoftmax MatMul Max MaxPool
Min Mod Mul Neg NonMaxSuppression NonZero Not Or Pad Pow Range Reciprocal ReduceL2 ReduceLogSumExp ReduceMax
ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize Round ScatterElements ScatterND Shape Sigmoid Sin
Size Slice Softmax Softplus Split Sqrt Squeeze Sub Tile TopK Transpose Unsqueeze Where Xor
""".split()
)
