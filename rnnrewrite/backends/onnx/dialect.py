"""What each runtime that reads ONNX takes, where runtimes differ. docs/internals/traps.md has sources."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rnnrewrite.frozen.ops.expansions import operand_type
from rnnrewrite.frozen.ops.site import Runtime
from rnnrewrite.graph.values import STRING, Node


@dataclass(frozen=True)
class Dialect:
    """The defaults are those of onnxruntime on a CPU."""

    runtime: str = "onnxruntime"
    ops: frozenset[str] | None = None
    """The only ops that it takes, if it lacks some."""
    recent_ops: Mapping[str, str] = field(default_factory=dict)
    """Those that a release which is still in use lacks, each with that release."""
    lacks_activations: tuple[str, ...] = ()
    coefficients_by_position: bool = False
    """It gives the nth alpha to the nth activation, and not to the nth that takes one."""
    has_peepholes: bool = True
    has_int8_lstm: bool = True
    """It has onnxruntime's own op `DynamicQuantizeLSTM`."""
    has_only_cudnn: bool = False
    """It hands the CPU any recurrent node that cuDNN cannot run."""
    plans_ahead: bool = False
    """It builds an engine: a loop needs a trip count, no size may rest on values, and sums are of floats."""
    own_rows: Runtime = Runtime.NONE
    """The rows of the tables of ops that it needs beside those of ONNX."""
    inexact_ops: frozenset[str] = frozenset()
    """The TensorFlow ops whose ONNX form it cannot read, or gets wrong on ties, NaN or empty inputs."""
    has_strings: bool = True
    needs_ranks: bool = False
    """It must know the rank of every tensor when it compiles."""

    def lacks(self, node: Node) -> bool:
        reads_strings = node.op in ("Equal", "LookupTableFindV2", "NotEqual") and operand_type(node) == STRING
        return node.op in self.inexact_ops or (reads_strings and not self.has_strings)


CUDA = Dialect("onnxruntime's CUDA provider", has_int8_lstm=False, has_only_cudnn=True)
OPENVINO = Dialect(
    "OpenVINO",
    lacks_activations=("elu", "hard_sigmoid", "leaky_relu", "linear", "softsign"),
    has_peepholes=False,
    has_int8_lstm=False,
    has_strings=False,
    needs_ranks=True,
    own_rows=Runtime.OPENVINO,
    inexact_ops=frozenset(
        """
        BitwiseAnd BitwiseOr BitwiseXor CropAndResize DynamicPartition MatrixDeterminant MatrixDiagV3
        RaggedGather RaggedRange RaggedTensorToSparse RaggedTensorToTensor SegmentMax SegmentMin TopKV2 Unique
        UniqueWithCounts UnsortedSegmentMax UnsortedSegmentMin
        """.split()
    ),
)

_ADDED_BY_TENSORRT_10 = (
    "CastLike DeformConv Gelu GroupNormalization Hardmax IsInf LayerNormalization Mish".split()
)
_IN_TENSORRT_8_5 = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil Celu
    Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear
    Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather GatherElements GatherND
    Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample HardSigmoid
    HardSwish Identity If InstanceNormalization IsNaN LRN LSTM LeakyRelu Less LessOrEqual Log LogSoftmax
    Loop LpNormalization LpPool MatMul Max MaxPool Mean MeanVarianceNormalization Min Mod Mul Neg
    NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow QuantizeLinear RNN RandomNormal RandomNormalLike
    RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence
    RoiAlign Round Scan Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice
    Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK
    Transpose Trilu Unsqueeze Upsample Where Xor
    """.split()
TENSORRT = Dialect(
    "TensorRT",
    ops=frozenset(_IN_TENSORRT_8_5 + _ADDED_BY_TENSORRT_10),
    recent_ops=dict.fromkeys(_ADDED_BY_TENSORRT_10, "TensorRT 8.5"),
    lacks_activations=("linear",),
    coefficients_by_position=True,
    has_int8_lstm=False,
    has_strings=False,
    plans_ahead=True,
    # Their ONNX forms hold Compress, Det or Unique.
    inexact_ops=frozenset(
        """
        Bincount DenseBincount DynamicPartition InvertPermutation LogMatrixDeterminant MatrixDeterminant
        RaggedGather RaggedRange RaggedTensorToSparse RaggedTensorToTensor ScatterNd SegmentMax SegmentMean
        SegmentMin SegmentProd SegmentSum SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum
        TensorScatterAdd TensorScatterSub Unique UniqueWithCounts UnsortedSegmentMax UnsortedSegmentMin
        UnsortedSegmentProd UnsortedSegmentSum
        """.split()
    ),
)
