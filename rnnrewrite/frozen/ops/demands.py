"""What TensorFlow's ops demand of their operands, where a runtime would answer all the same.

Each function yields tensors of flags, which are set where TensorFlow raises, or where the runtime cannot give
its answer. It yields none for a demand that the graph shows to be met.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from rnnrewrite.frozen.ops.site import Runtime, Site
from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, Operation, expr, op
from rnnrewrite.graph.values import BOOL, DOUBLE, FLOAT, INT32, INT64, attribute
from rnnrewrite.recurrence.marker import MARKER_OP, describe

Demand: TypeAlias = Callable[[Site], Iterator[Expr]]

FIRST_ROUNDED_INTEGER = 2**24
_BELOW_ROUNDING = 0.99
"""A total in float32 may come out this much too small."""


def _less(left: ops.Size, right: ops.Size) -> Iterator[Expr]:
    if not (isinstance(left, int) and isinstance(right, int)) or left < right:
        yield op("Less", left, right)


def _negative(site: Site, position: int) -> Iterator[Expr]:
    if min(site.integers(position) or [-1]) < 0:
        yield op("Less", site.operands[position], 0)


def _at_least(site: Site, position: int, limit: ops.Size) -> Iterator[Expr]:
    if known := site.integers(position):
        yield from _less(limit, max(known) + 1)
    else:
        yield op("GreaterEqual", site.operands[position], ops.cast(expr(limit), site.dtype(position)))


def _outside(site: Site, position: int, limit: ops.Size) -> Iterator[Expr]:
    yield from _negative(site, position)
    yield from _at_least(site, position, limit)


def _gather(site: Site) -> Iterator[Expr]:
    axes = [0] if site.node.op == "Gather" else site.integers(2)
    if site.producer(0, "Shape") is None:
        sizes = op("Shape", site.operands[0])
        yield from _outside(site, 1, site.size(axes[0]) if axes else ops.gather(sizes, site.operands[2]))


def _coordinates(site: Site) -> Iterator[Expr]:
    """The last axis of the indices holds coordinates, each within the size of its own axis."""
    is_new = site.node.op in ("ScatterNd", "SparseToDense")
    at = 0 if is_new else 1
    sizes = (
        site.operands[2 if site.node.op == "ScatterNd" else 1] if is_new else op("Shape", site.operands[0])
    )
    indices = site.operands[at]
    if site.node.op != "SparseToDense":
        sizes = ops.part(sizes, 0, 0, site.size(-1, at), rank=1)
    yield from _negative(site, at)
    yield op("GreaterEqual", indices, ops.cast(sizes, site.dtype(at)))


def _distinct_places(site: Site) -> Iterator[Expr]:
    """TensorFlow leaves open which of two updates to one place wins. TFLite mixes them."""
    _, indices, updates = site.operands
    ones = op("Fill", op("Shape", updates), 1)
    sizes = ops.cast(op("Shape", site.operands[0]), site.dtype(1))
    yield op("Greater", op("ScatterNd", indices, ones, sizes), 1)


def _slice(site: Site) -> Iterator[Expr]:
    value, begin, extent = site.operands
    starts, lengths = site.integers(1), site.integers(2)
    yield from _negative(site, 1)
    if starts and lengths:
        for axis, (start, length) in enumerate(zip(starts, lengths)):
            if end := start + max(length, 0):
                yield from _less(site.size(axis), end)
    else:
        yield op("Less", ops.cast(op("Shape", value), site.dtype(1)), begin + op("Maximum", extent, 0))


def _single_indices(site: Site) -> Iterator[Expr]:
    """The `i` of `x[i]` lies within its axis. Bounds, as in `x[:i]`, need not."""
    # Reading the size of a layer's sequence would have it collected, and it has a last step anyway.
    if site.producer(0, "Shape", MARKER_OP) is not None:
        return
    shrunk, new, ellipsis = (
        site.attribute(f"{kind}_mask", 0) for kind in ("shrink_axis", "new_axis", "ellipsis")
    )
    starts = site.integers(1)
    count = len(starts) if starts else site.known_size(0, 1) or shrunk.bit_length()
    entries = [at for at in range(count) if not new >> at & 1]
    for place, at in enumerate(entries):
        if shrunk >> at & 1 and not ellipsis >> at & 1:
            follows_ellipsis = 0 < ellipsis < 1 << at
            size = site.size(place - len(entries) if follows_ellipsis else place)
            if starts:
                yield from _less(size, starts[at] + 1 if starts[at] >= 0 else -starts[at])
            else:
                index = ops.cast(ops.gather(site.operands[1], at), INT32)
                yield from (op("GreaterEqual", index, size), op("Less", index + size, 0))


def _full_window(site: Site) -> Iterator[Expr]:
    """Runtimes pool over a part of a window. TensorFlow raises, or leaves no step for the next layer."""
    if site.attribute("padding") == "VALID":
        windows = site.integers(1) if site.node.op == "MaxPoolV2" else site.listed("ksize")
        for axis, window in enumerate(windows or ()):
            if window > 1:
                yield from _less(site.size(axis), window)


def _something_to_average(site: Site) -> Iterator[Expr]:
    """The mean of nothing is NaN, and not the 0 of the runtimes."""
    if site.is_float:
        for axis in site.integers(1) or ():
            yield from _less(site.size(axis), 1)


def _a_step(site: Site) -> Iterator[Expr]:
    """TensorFlow cannot stack the outputs of no steps. A runtime would hand out the initial state."""
    if description := describe(site.attribute("token", "")):
        yield from _less(site.size(0, description["operands"].index("inputs")), 1)


def _sequence_lengths(site: Site) -> Iterator[Expr]:
    return _outside(site, 1, site.size(site.attribute("seq_dim", 0)) + 1)


def _sorted_segments(site: Site) -> Iterator[Expr]:
    is_sparse = site.node.op.startswith("Sparse")
    ids = site.operands[1 + is_sparse]
    yield from _outside(site, 1, site.size(0)) if is_sparse else ()
    yield from (op("Less", ids, 0), op("Less", ops.rows(ids, 1, None), ops.rows(ids, None, -1)))


def _stitched_places(site: Site) -> Iterator[Expr]:
    for position in range(len(site.operands) // 2):
        yield from _negative(site, position)


def _permutation(site: Site) -> Iterator[Expr]:
    (order,) = site.operands
    places = ops.cast(ops.indices(site.size(0)), site.dtype())
    yield op("LogicalNot", op("Any", op("Equal", ops.expand(order, 1), places), 0))


def _room_to_mirror(site: Site) -> Iterator[Expr]:
    skipped = int(site.attribute("mode") == "REFLECT")
    for at, width in enumerate(site.integers(1) or ()):
        if width:
            yield from _less(site.size(at // 2), width + skipped)


def _whole_blocks(site: Site) -> Iterator[Expr]:
    """Paddings that are not constant were computed to fit."""
    paddings = site.integers(2)
    for at, block in enumerate(site.integers(1) or ()):
        if paddings and site.known_size(at + 1) is None:
            padded = site.size(at + 1) + sum(paddings[2 * at : 2 * at + 2])
            yield op("NotEqual", op("FloorMod", padded, block), 0)


def _one_way_broadcast(site: Site) -> Iterator[Expr]:
    """ONNX's Expand also broadcasts the sizes that it is given."""
    for axis in range(-len(site.shape() or ()), 0):
        if site.known_size(axis) != 1:
            wanted = op("StridedSlice", site.operands[1], [axis], [axis + 1], [1], shrink_axis_mask=1)
            yield op("LogicalAnd", op("Equal", wanted, 1), op("NotEqual", site.size(axis), 1))


def _sizes_that_broadcast(site: Site) -> Iterator[Expr]:
    shared = op("Minimum", site.size(0, 0), site.size(0, 1))
    left, right = (ops.part(site.operands[at], 0, site.size(0, at) - shared, -1, rank=1) for at in (0, 1))
    yield op("NotEqual", op("Sign", left - right) * op("Sign", left - 1) * op("Sign", right - 1), 0)


def _enough_to_transform(site: Site) -> Iterator[Expr]:
    """A real transform crops a longer signal, and never pads a shorter one."""
    lengths = site.integers(1) or []
    if lengths and site.node.op.startswith("I"):
        lengths[-1] = lengths[-1] // 2 + 1
    for axis, length in enumerate(lengths, -len(lengths)):
        yield from _less(site.size(axis), length)


def _whole_power(site: Site) -> Iterator[Expr]:
    return _negative(site, 1) if site.dtype() in (INT32, INT64) else iter(())


def _whole_divisor(site: Site) -> Iterator[Expr]:
    if site.dtype() in (INT32, INT64) and 0 in (site.integers(1) or [0]):
        yield op("Equal", site.operands[1], 0)


def _exact_in_float32(site: Site) -> Iterator[Expr]:
    """OpenVINO divides, reduces and multiplies matrices of integers in float32. Failing beats rounding."""
    if site.dtype() not in (INT32, INT64) or site.attribute("DstT", DOUBLE) != DOUBLE:
        return
    result = [] if site.node.op == "Cast" else [site.again()]
    for value in (*site.operands, *result):
        yield op("GreaterEqual", op("Abs", ops.cast(value, FLOAT)), FIRST_ROUNDED_INTEGER)


def _exact_in_float64(site: Site) -> Iterator[Expr]:
    """onnxruntime reduces integers in float64, which rounds an int64, and never wraps as TensorFlow does."""
    limit = {INT32: 2.0**31, INT64: 2.0**53}.get(site.dtype())
    graph, whole = site.graph, site.graph.inputs(site.node)[0]
    are_sizes = graph.producer(graph.behind(whole, "GatherV2", "StridedSlice"), "Shape") is not None
    are_flags = (cast := site.producer(0, "Cast")) is not None and attribute(cast, "SrcT") == BOOL
    if limit and not (are_sizes or are_flags):
        total = site.again(op("Abs", ops.cast(site.operands[0], FLOAT)))
        estimate = Operation(total.op.replace("Mean", "Sum"), total.inputs, total.attrs)
        yield op("GreaterEqual", estimate, limit * _BELOW_ROUNDING)


def _something_to_choose(site: Site) -> Iterator[Expr]:
    for axis in site.integers(1) or ():
        yield from _less(site.size(axis), 1)


def _step_towards_the_limit(site: Site) -> Iterator[Expr]:
    start, limit, step = site.operands
    yield op("Less", op("Sign", limit - start) * op("Sign", step), 0)


_DEMANDS: list[tuple[str, Runtime, Demand]] = [
    ("ArgMax ArgMin", Runtime.OPENVINO, _something_to_choose),
    ("AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2", Runtime.ALL, _full_window),
    ("Bincount DenseBincount", Runtime.ALL, lambda site: _negative(site, 0)),
    (
        "BatchMatMul BatchMatMulV2 BatchMatMulV3 Cast Div FloorDiv FloorMod MatMul Max Mean Min Mod Prod Sum "
        "TruncateDiv TruncateMod",
        Runtime.OPENVINO,
        _exact_in_float32,
    ),
    ("BroadcastArgs", Runtime.ALL, _sizes_that_broadcast),
    ("BroadcastTo", Runtime.ONNX, _one_way_broadcast),
    ("CTCGreedyDecoder ReverseSequence", Runtime.ALL, _sequence_lengths),
    ("Div FloorDiv FloorMod Mod TruncateDiv TruncateMod", Runtime.OPENVINO | Runtime.MICRO, _whole_divisor),
    ("DynamicPartition", Runtime.ONNX, lambda site: _outside(site, 1, site.attribute("num_partitions"))),
    ("DynamicStitch ParallelDynamicStitch", Runtime.ONNX, _stitched_places),
    ("IRFFT IRFFT2D IRFFT3D RFFT RFFT2D RFFT3D", Runtime.ALL, _enough_to_transform),
    ("Gather GatherV2", Runtime.ONNX | Runtime.MICRO, _gather),
    ("GatherNd ScatterNd SparseToDense", Runtime.ALL, _coordinates),
    ("InvertPermutation", Runtime.ALL, _permutation),
    (MARKER_OP, Runtime.ALL, _a_step),
    ("Mean", Runtime.ONNX | Runtime.LITERT, _something_to_average),
    (
        "Mean Prod SegmentMean SegmentProd SegmentSum Sum UnsortedSegmentProd UnsortedSegmentSum",
        Runtime.ONNX,
        _exact_in_float64,
    ),
    ("MirrorPad", Runtime.ALL, _room_to_mirror),
    ("Pow", Runtime.ONNX, _whole_power),
    ("Range", Runtime.OPENVINO, _step_towards_the_limit),
    ("SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum", Runtime.ALL, _sorted_segments),
    ("Slice", Runtime.ALL, _slice),
    ("SpaceToBatchND", Runtime.ONNX, _whole_blocks),
    ("SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum", Runtime.ALL, _sorted_segments),
    ("SparseSoftmaxCrossEntropyWithLogits", Runtime.ALL, lambda site: _outside(site, 1, site.size(1))),
    ("StridedSlice", Runtime.ALL, _single_indices),
    ("TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub", Runtime.ALL, _coordinates),
    ("TensorScatterUpdate", Runtime.ALL, _coordinates),
    ("TensorScatterUpdate", Runtime.LITERT, _distinct_places),
    (
        "UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum",
        Runtime.ONNX,
        lambda site: _at_least(site, 1, site.operands[2]),
    ),
]


def broken_demands(site: Site, runtime: Runtime) -> Iterator[Expr]:
    for names, runtimes, demand in _DEMANDS:
        if runtime & runtimes and site.node.op in names.split():
            yield from demand(site)
