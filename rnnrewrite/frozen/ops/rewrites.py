"""The table of rewrites, and the pass that applies it. Each turns a TensorFlow op into others."""

from collections.abc import Callable
from typing import NamedTuple

from rnnrewrite.frozen.ops import not_a_number as nan
from rnnrewrite.frozen.ops import respellings as respell
from rnnrewrite.frozen.ops.site import Runtime, Site, live_nodes
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.graph.emit import replace
from rnnrewrite.graph.expr import Expr


class Row(NamedTuple):
    ops: str
    runtimes: Runtime
    rewrite: Callable[[Site], Expr | list[Expr] | None]
    keeps_nan: bool = False
    """All that it does is to carry a NaN through, so it applies to floats only."""


_ONNX, _LITERT, _MICRO, _TFLITE, _ALL = (
    Runtime.ONNX,
    Runtime.LITERT,
    Runtime.MICRO,
    Runtime.TFLITE,
    Runtime.ALL,
)

REWRITES = [
    Row("BroadcastArgs", _ONNX | _LITERT, respell.broadcast_sizes),
    Row("Conv2D Conv3D DepthwiseConv2dNative", _ONNX, respell.dilated_convolution),
    Row("CTCGreedyDecoder", _ALL, respell.greedy_decoder),
    Row("Fill", Runtime.OPENVINO, respell.fill),
    Row("FloorDiv", _TFLITE, respell.floored_quotient),
    Row("FloorMod", _ONNX, respell.remainder),
    Row("Gather GatherV2", _MICRO, respell.gather_within_bounds),
    Row("MatrixBandPart", _ONNX, respell.band),
    Row("MatrixDiag MatrixDiagV3", _ONNX, respell.diagonal),
    Row("MirrorPad", _ONNX, respell.symmetric_padding),
    Row("Mul", _TFLITE, respell.times_zero),
    Row("OneHot", _ONNX, respell.one_hot),
    Row("OneHot", _MICRO, respell.one_hot_by_comparing),
    Row("Pow", _MICRO, respell.power_by_products),
    Row("RaggedTensorToTensor", _TFLITE, respell.ragged_to_dense),
    Row("ResizeBilinear ResizeNearestNeighbor", _ONNX, respell.resize),
    Row("ReverseV2", _TFLITE, respell.reverse),
    Row("Rsqrt", _LITERT, respell.reciprocal_root),
    Row("ScatterNd", _ONNX, respell.scatter),
    Row(
        "SegmentMax SegmentMean SegmentMin SparseSegmentMean SparseSegmentSqrtN",
        _ONNX,
        respell.segments_with_gaps,
    ),
    Row("SegmentSum", _LITERT, respell.segment_sum),
    Row("Select", _ONNX | _MICRO, respell.select_rows),
    Row("Slice", _ONNX, respell.slice_to_the_end),
    Row("Softplus", _TFLITE, respell.softplus),
    Row("Softsign", _TFLITE, respell.softsign),
    Row("SparseSoftmaxCrossEntropyWithLogits", _ALL, respell.cross_entropy),
    Row("Split Unpack", _ONNX, respell.split_by_sizes),
    Row("Squeeze", _TFLITE, respell.squeeze),
    Row("StridedSlice", _LITERT, respell.new_axes),
    Row("StridedSlice", _MICRO, respell.slice_at_fixed_sizes),
    Row(
        "UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum",
        _ONNX,
        respell.unsorted_segments,
    ),
    Row("Tile", _LITERT, respell.tile),
    Row("Tile", _MICRO, respell.tile_by_broadcasting),
    Row("ArgMax ArgMin", _ALL, nan.place_of_extreme, keeps_nan=True),
    Row("AvgPool", _TFLITE, nan.pooled, keeps_nan=True),
    Row("Cast", Runtime.OPENVINO, nan.as_flag, keeps_nan=True),
    Row("ClipByValue Relu Relu6", Runtime.OPENVINO, nan.pointwise, keeps_nan=True),
    Row("Conv2D DepthwiseConv2dNative", _MICRO, nan.clamped, keeps_nan=True),
    Row("Conv3D", _LITERT, nan.clamped, keeps_nan=True),
    Row("Exp", Runtime.OPENVINO, nan.unbounded, keeps_nan=True),
    Row("Exp Log Selu", _LITERT, nan.unbounded, keeps_nan=True),
    Row("FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars", _ALL, nan.pointwise, keeps_nan=True),
    Row("LogSoftmax Softmax", Runtime.OPENVINO, nan.whole_row, keeps_nan=True),
    Row("LRN", _ALL, nan.along_last_axis, keeps_nan=True),
    Row("Max Min", _ALL, nan.extreme, keeps_nan=True),
    Row("Maximum Minimum", _TFLITE | Runtime.OPENVINO, nan.larger_or_smaller, keeps_nan=True),
    Row("MaxPool MaxPool3D MaxPoolV2", _ALL, nan.pooled, keeps_nan=True),
    Row("Softmax", _TFLITE, nan.softmax, keeps_nan=True),
    Row("TopKV2", _ALL, nan.along_last_axis, keeps_nan=True),
    Row("UnsortedSegmentMax UnsortedSegmentMin", _LITERT, nan.extreme_of_segments, keeps_nan=True),
]


def rewrite_ops(frozen: Frozen, runtime: Runtime, *, in_integers: bool = False) -> None:
    """Rewrites each node of a lowered signature once. A model `in_integers` has no NaN to keep."""
    rows = {name: row for row in REWRITES if runtime in row.runtimes for name in row.ops.split()}
    for graph in frozen.module.graphs:
        for node in [node for node in live_nodes(graph) if node.op in rows]:
            row, site = rows[node.op], Site(graph, node)
            if row.keeps_nan and (in_integers or not site.is_float):
                continue
            if (result := row.rewrite(site)) is not None:
                replace(graph, node, dict(enumerate(result if isinstance(result, list) else [result])))
    frozen.commit()
