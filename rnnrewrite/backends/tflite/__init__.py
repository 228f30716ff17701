"""TFLite flatbuffers, for LiteRT and TFLite Micro."""

from dataclasses import dataclass
from pathlib import Path

from rnnrewrite.backends import Backend, Silent
from rnnrewrite.backends.tflite.inside import open_inside
from rnnrewrite.backends.tflite.running import open_tflite
from rnnrewrite.frozen.noise import keep_draws_apart
from rnnrewrite.frozen.ops.enforcing import enforce_demands
from rnnrewrite.frozen.ops.respellings import plain_exponent
from rnnrewrite.frozen.ops.site import Runtime, Site
from rnnrewrite.frozen.ops.spelling_out import replace_idioms
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.graph.module import LOOPS
from rnnrewrite.graph.trace import Value, upstream
from rnnrewrite.graph.values import DOUBLE, INT64
from rnnrewrite.options import ExportOptions, Format, Precision, ReadOptions
from rnnrewrite.recurrence import Lifted
from rnnrewrite.recurrence.lift.stepping import Stepping
from rnnrewrite.runner import Runner
from rnnrewrite.sources.graph_model import DEFAULT_SIGNATURE

_NO_BUILTIN = "'tf.{}' op is neither a custom op nor a flex op"
_ERRORS: dict[str, str | Silent] = {
    "RR101": _NO_BUILTIN.format("CudnnRNNV3"),
    "RR102": Silent("the converter passes over the twin, and is left with the generic loop"),
    "RR103": _NO_BUILTIN.format("CudnnRNNCanonicalToParams"),
    "RR104": _NO_BUILTIN.format("CudnnRNNV2"),
    "RR105": _NO_BUILTIN.format("CudnnRNNV3"),
    "RR202": _NO_BUILTIN.format("Conv2D"),
    "RR203": _NO_BUILTIN.format("Conv2D"),
    "RR301": "Lowering tensor list ops is failed. Please consider using Select TF ops",
    "RR302": "gather index out of bounds",
    "RR501": _NO_BUILTIN.format("..."),
}
_NOT_IN_MICRO = """
    Acos Angle Asin Atan Atan2 Bincount Bitcast BitwiseAnd BitwiseOr BitwiseXor Cholesky Conv3D
    Conv3DBackpropInputV2 CTCGreedyDecoder DenseBincount IntegerLookup InvertPermutation LeftShift
    LogMatrixDeterminant LRN MatrixDeterminant MatrixDiag MatrixDiagV3 MatrixInverse MatrixSolve
    MatrixTriangularSolve NonMaxSuppressionV3 RaggedTensorToTensor RightShift ScatterNd SegmentMax SegmentMean
    SegmentMin SegmentProd SegmentSum SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum SparseToDense
    TensorScatterAdd TensorScatterSub TopKV2 Unique UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd
    UnsortedSegmentSum
""".split()
"""`IntegerLookup` stands for Keras's layer, whose table is of int64."""
_INDEX_TYPES = {"Cast": "SrcT", "GatherV2": "Tindices", "LookupTableFindV2": "Tin", "OneHot": "TI"}
_INDEX_TYPES |= dict.fromkeys(("ArgMax", "ArgMin"), "output_type")
_INDEX_TYPES |= dict.fromkeys("Abs Div FloorDiv FloorMod Mod Sign TruncateDiv TruncateMod".split(), "T")
"""The attribute that holds the type of an op's whole numbers. Those that may be left out default to int64."""


@dataclass(frozen=True)
class Tflite(Backend):
    formats = (Format.TFLITE,)
    flags = (
        "--input-shape",
        "--tokenizer",
        "--quantize",
    )
    errors = _ERRORS

    micro: bool = False

    @property
    def runtime(self) -> Runtime:
        return Runtime.MICRO if self.micro else Runtime.LITERT

    @property
    def lacking_ops(self) -> frozenset[str]:
        return frozenset(_NOT_IN_MICRO if self.micro else ())

    def lacks(self, site: Site) -> str | None:
        return super().lacks(site) or (_lacking_in_micro(site) if self.micro else None)

    def refusal(self, dtype: int) -> str | None:
        if dtype == DOUBLE:
            return "TFLite has no float64 kernels; write ONNX, or rebuild the model in float32"
        return None

    def form_of(self, layer: Lifted) -> str:
        return "builtin TFLite ops"

    @property
    def precisions(self) -> tuple[Precision, ...]:
        return (Precision.INT8,) if self.micro else tuple(Precision)

    @property
    def has_integer_kernels(self) -> bool:
        return True

    def write(self, frozen: Frozen, path: Path, format: Format, options: ExportOptions) -> None:
        from rnnrewrite.backends.tflite.writing import write_tflite

        keep_draws_apart(frozen)
        replace_idioms(frozen, self.runtime)  # First, or the demands of their parts would keep those.
        enforce_demands(frozen, self.runtime)
        write_tflite(frozen, path, options, for_micro=self.micro)

    def open_inside(self, path: Path) -> Runner:
        return open_inside(path)

    def open(self, path: Path, options: ReadOptions) -> dict[str, Runner]:
        if self.micro:
            from rnnrewrite.backends.tflite.micro import open_micro

            return {DEFAULT_SIGNATURE: open_micro(path)}
        return {DEFAULT_SIGNATURE: open_tflite(path)}


def _lacking_in_micro(site: Site) -> str | None:
    """Judges the ops that only a graph can tell about: a product of sizes, for one, is folded away."""
    kind = site.node.op
    if kind in _INDEX_TYPES and site.attribute(_INDEX_TYPES[kind], INT64) == INT64:
        return f"{kind} on int64"
    if kind == "Where":
        return "Where, whose size depends on values"
    if kind in LOOPS and Stepping.of(site.graph, site.node).growing_lists():
        return "a loop with a list that grows"
    if kind == "Pow" and _stays_a_power(site):
        return "Pow with an exponent that is not a small whole number or a half"
    return kind if kind == "Prod" else None


def _stays_a_power(site: Site) -> bool:
    """Whether no root or product does for it. An exponent from weights is known only once it is folded."""
    exponent = Value(site.graph, site.graph.inputs(site.node)[1])
    if exponent.graph.producer(exponent.tensor, "Const") is not None:
        return plain_exponent(site) is None
    return any(origin.op == "Placeholder" for origin in upstream(exponent))
