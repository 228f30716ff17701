"""The table of the ops that a runtime lacks, each with its spelling in other ops.

A spelling may use ops that have rows themselves. Reading the table imports no TensorFlow.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple, TypeAlias

from rnnrewrite.frozen.ops import arrays, functions, integers, linear_algebra, searching, speech
from rnnrewrite.frozen.ops.functions import over, unless_zero
from rnnrewrite.frozen.ops.site import Runtime, Site
from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, op
from rnnrewrite.graph.values import BFLOAT16, FLOAT, HALF, INT8, INT32, INT64, STRING, Node, attribute

Spelling: TypeAlias = Callable[[Site], Expr | list[Expr]]


class Expansion(NamedTuple):
    ops: str
    runtimes: Runtime
    spelling: Spelling
    types: Collection[int] | None = None
    """The only types of operand that the row is for."""


def _of(function: Callable[..., Expr]) -> Spelling:
    """Makes a spelling of a function that needs only the operands."""
    return lambda site: function(*site.operands)


def _in_float32(function: Callable[[Expr], Expr]) -> Spelling:
    return lambda site: ops.cast(function(ops.cast(site.operands[0], FLOAT)), site.dtype())


def _sign(x: Expr) -> Expr:
    return ops.select(op("Less", x, 0), -1, ops.select(op("Less", 0, x), 1, x))


def _bessel(order: int, x: Expr) -> Expr:
    return functions.scaled_bessel(order, x) * op("Exp", op("Abs", x))


_ONNX, _MICRO, _TFLITE, _ALL = Runtime.ONNX, Runtime.MICRO, Runtime.TFLITE, Runtime.ALL
_FLOATS, _INTEGERS = (FLOAT, HALF, BFLOAT16), (INT32, INT64)
_NARROW_INTEGERS = (4, 5, INT8, 17)
"""uint8, int16, int8 and uint16."""
_ON_NARROW_INTEGERS = """
    Abs AddV2 ArgMax ArgMin BitwiseAnd BitwiseOr BitwiseXor Cumsum Equal FloorDiv FloorMod Greater
    GreaterEqual Less LessEqual Max Maximum Min Minimum Mul NotEqual Pad SelectV2 Sub Sum
"""

EXPANSIONS = [
    Expansion("Acos", _TFLITE, _in_float32(functions.acos), _FLOATS),
    Expansion("Acosh", _TFLITE, _in_float32(functions.acosh), _FLOATS),
    Expansion("Asin", _TFLITE, _in_float32(functions.asin), _FLOATS),
    Expansion("Asinh", _TFLITE, _in_float32(functions.asinh), _FLOATS),
    Expansion("Atan", _TFLITE, _in_float32(lambda x: op("Atan2", x, op("OnesLike", x))), _FLOATS),
    Expansion("Atan2", _ONNX, _of(functions.atan2)),
    Expansion("Atanh", _TFLITE, _in_float32(functions.atanh), _FLOATS),
    Expansion("BesselI0", _ALL, _in_float32(partial(_bessel, 0)), _FLOATS),
    Expansion("BesselI0e", _ALL, _in_float32(partial(functions.scaled_bessel, 0)), _FLOATS),
    Expansion("BesselI1", _ALL, _in_float32(partial(_bessel, 1)), _FLOATS),
    Expansion("BesselI1e", _ALL, _in_float32(partial(functions.scaled_bessel, 1)), _FLOATS),
    Expansion("Cosh", _TFLITE, _in_float32(functions.cosh), _FLOATS),
    Expansion("Digamma", _ALL, _in_float32(functions.digamma), _FLOATS),
    Expansion("Erf", _TFLITE, _in_float32(functions.erf), _FLOATS),
    Expansion("Erfc", _ONNX, _of(lambda x: 1 - op("Erf", x))),
    Expansion("Erfc", _TFLITE, _in_float32(functions.erfc), _FLOATS),
    Expansion("Erfinv", _ALL, _in_float32(functions.erfinv), _FLOATS),
    Expansion("Expm1", _ALL, _of(functions.expm1)),
    Expansion("Lgamma", _ALL, _in_float32(functions.lgamma), _FLOATS),
    Expansion("Log1p", _ALL, _of(functions.log1p)),
    Expansion("Ndtri", _ALL, _in_float32(functions.ndtri), _FLOATS),
    Expansion("Sinh", _TFLITE, _in_float32(lambda x: op("Tanh", x) * functions.cosh(x)), _FLOATS),
    Expansion("Tan", _TFLITE, _in_float32(lambda x: over(op("Sin", x), op("Cos", x))), _FLOATS),
    # Arithmetic
    Expansion("ClipByValue", _TFLITE, _of(lambda x, low, high: op("Maximum", op("Minimum", x, high), low))),
    Expansion("Cross", _ALL, arrays.cross),
    Expansion("EuclideanNorm", _ALL, arrays.euclidean_norm),
    Expansion("L2Loss", _ONNX, _of(lambda x: op("Sum", ops.reshape(x * x, -1), 0) * 0.5)),
    Expansion("Mod TruncateMod", _ALL, integers.truncated_remainder),
    Expansion("MulNoNan", _ONNX, _of(lambda x, y: unless_zero(y, x * y))),
    Expansion("Sign", _MICRO, _of(_sign), (*_FLOATS, INT32)),
    Expansion("Xdivy", _ONNX, _of(lambda x, y: unless_zero(x, over(x, y)))),
    Expansion("Xlog1py", _ALL, _of(lambda x, y: unless_zero(x, x * op("Log1p", y)))),
    Expansion("Xlogy", _ALL, _of(lambda x, y: unless_zero(x, x * op("Log", y)))),
    # Whole numbers
    Expansion("Abs", _TFLITE, integers.magnitude, [INT64]),
    Expansion("ArgMax ArgMin", _TFLITE, integers.place_of_extreme, [INT64]),
    Expansion("BiasAdd", _TFLITE, _of(Expr.__add__), _INTEGERS),
    Expansion("MatMul", _TFLITE, integers.matrix_product, _INTEGERS),
    Expansion("Relu", _ONNX, _of(lambda x: op("Maximum", x, 0)), [INT64]),
    Expansion("Relu6", _ALL, _of(lambda x: op("Minimum", op("Maximum", x, 0), 6)), _INTEGERS),
    Expansion("Round", _ALL, _of(lambda x: x), _INTEGERS),
    Expansion("Split", _TFLITE, arrays.split, [INT64]),
    Expansion("Unpack", _TFLITE, arrays.unpacked, [INT64]),
    Expansion(_ON_NARROW_INTEGERS, _ALL, integers.in_int32, _NARROW_INTEGERS),
    Expansion("BitwiseAnd BitwiseOr BitwiseXor", _ALL, integers.bitwise, _INTEGERS),
    Expansion("Div TruncateDiv", _TFLITE, integers.truncated_quotient, [INT64]),
    Expansion("FloorDiv", _ONNX, integers.floored_quotient, _INTEGERS),
    Expansion("FloorDiv", _TFLITE, integers.long_division, [INT64]),
    Expansion("Invert", _ALL, _of(lambda x: -1 - x), _INTEGERS),
    Expansion("LeftShift RightShift", _ALL, integers.shifted, _INTEGERS),
    Expansion("Sign", _TFLITE, integers.sign, [INT64]),
    Expansion("Square", _ALL, _of(lambda x: x * x), [INT64]),
    # Searching
    Expansion("Bucketize", _ONNX | _MICRO, searching.bucket),
    Expansion("Equal NotEqual", _ONNX, searching.same_word, [STRING]),
    Expansion("InTopKV2", _ALL, searching.among_the_best),
    Expansion("LookupTableFindV2", _ALL, searching.lookup, _INTEGERS),
    Expansion("LookupTableSizeV2", _ALL, searching.table_size),
    Expansion("LowerBound UpperBound", _ALL, searching.place_among_sorted),
    # Arrays
    Expansion("Bincount DenseBincount", _ALL, arrays.counts),
    Expansion("Cumprod", _ALL, arrays.running_product),
    Expansion("CumulativeLogsumexp", _ALL, arrays.running_log_of_sum),
    Expansion("InvertPermutation", _ONNX, arrays.inverse_permutation),
    Expansion("Rank", _ONNX, _of(lambda x: op("Size", op("Shape", x)))),
    Expansion("Roll", _TFLITE, arrays.roll),
    Expansion("SegmentMax SegmentMean SegmentMin SegmentProd", _TFLITE, arrays.sorted_segments),
    Expansion("Snapshot", _ONNX, _of(lambda x: x)),
    Expansion("SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum", _TFLITE, arrays.sparse_segments),
    Expansion("TensorScatterAdd TensorScatterSub", _ALL, arrays.scattered_into),
    Expansion("AvgPool3D MaxPool3D", _TFLITE, arrays.pooled_volume),
    Expansion(
        "Empty", _ALL, lambda site: op("Fill", *site.operands, ops.constant(0, site.attribute("dtype")))
    ),
    Expansion("XlaDynamicUpdateSlice", _ONNX, arrays.with_slice_replaced),
    # Linear algebra
    Expansion("Cholesky", _ALL, linear_algebra.cholesky),
    Expansion("LogMatrixDeterminant", _ALL, linear_algebra.log_determinant),
    Expansion("MatrixDeterminant", _TFLITE, linear_algebra.determinant),
    Expansion("MatrixDiagPartV3", _TFLITE, linear_algebra.diagonal_part),
    Expansion("MatrixInverse", _ALL, linear_algebra.inverse),
    Expansion("MatrixSetDiagV3", _ALL, linear_algebra.with_diagonal),
    Expansion("MatrixSolve MatrixTriangularSolve", _ALL, linear_algebra.solution),
    # Speech
    Expansion("AudioSpectrogram", _ALL, speech.spectrogram),
    Expansion("Mfcc", _ALL, speech.cepstrum),
]

_IDIOMS: list[tuple[str, Runtime, Callable[[Site], Expr | None]]] = [
    ("BitwiseAnd", _ALL, integers.sign_bit),
    ("Cast", _TFLITE, integers.quotient_through_doubles),
    ("Cast GatherV2 OneHot", _MICRO, integers.without_widening),
]
"""Several ops that mean something simple together, by the last of them. These need no TensorFlow."""

_ROWS: dict[str, list[Expansion]] = {}
for _row in EXPANSIONS:
    for _name in _row.ops.split():
        _ROWS.setdefault(_name, []).append(_row)


def idiom_at(site: Site, runtime: Runtime) -> Expr | None:
    """Returns what stands for a node and some of those before it, if they are an idiom."""
    for names, runtimes, recognise in _IDIOMS:
        if runtime in runtimes and site.node.op in names.split() and (idiom := recognise(site)) is not None:
            return idiom
    return None


def expansion_of(node: Node, runtime: Runtime) -> Expansion | None:
    for row in _ROWS.get(node.op, ()):
        if runtime in row.runtimes and (row.types is None or operand_type(node) in row.types):
            return row
    return None


def operand_type(node: Node) -> int | None:
    """Returns the type that a node computes in. A table counts as one of text if either side is."""
    if node.op == "LookupTableFindV2":
        return STRING if attribute(node, "Tout") == STRING else attribute(node, "Tin")
    return attribute(node, "T", attribute(node, "Tparams"))
