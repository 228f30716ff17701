"""Rewrites for the ops that a converter or a runtime lacks, or gets wrong. None leaves a node as it is."""

import math
from collections.abc import Iterable

from rnnrewrite.frozen.ops import arrays
from rnnrewrite.frozen.ops.not_a_number import largest
from rnnrewrite.frozen.ops.site import Site
from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, Leaf, expr, op
from rnnrewrite.graph.extents import measured
from rnnrewrite.graph.values import FLOAT, INT32, INT64, attribute

_SLICE_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
_COUNTS_OF_PARTS = {"Split": "num_split", "Unpack": "num"}
_PLAIN_EXPONENTS = {-0.5, 0.5, *range(-8, 9)}


def reverse(site: Site) -> Expr | None:
    """Gathers in reverse order, since LiteRT's own reversal crashes its process on an empty tensor."""
    value, axes = site.operands[0], site.integers(1)
    for axis in axes or ():
        value = op("GatherV2", value, op("Range", ops.size(value, axis) - 1, -1, -1), axis)
    return value if axes else None


def symmetric_padding(site: Site) -> Expr | None:
    """ONNX has no such mode, and tf2onnx's way round takes Compress, which TensorRT lacks."""
    value, widths = site.operands[0], site.integers(1)
    if site.attribute("mode") != "SYMMETRIC" or widths is None:
        return None
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2])):
        if before or after:
            size = expr(site.size(axis))
            places = op("Range", -before, size + after, 1)
            inside = op("Minimum", op("Maximum", places, -1 - places), 2 * size - 1 - places)
            value = op("GatherV2", value, inside, axis)
    return value


def split_by_sizes(site: Site) -> list[Expr] | None:
    """onnxruntime takes two even splits of one tensor for the same node, however many parts each has."""
    graph, is_split = site.graph, site.node.op == "Split"
    readers = graph.readers(graph.source(graph.inputs(site.node)[int(is_split)]))
    counts = {attribute(each, _COUNTS_OF_PARTS[each.op]) for each in readers if each.op in _COUNTS_OF_PARTS}
    if len(counts) < 2:
        return None
    if is_split:
        return arrays.split(site)
    count, axis = site.attribute("num"), site.attribute("axis", 0)
    parts = op("SplitV", *site.operands, [1] * count, axis, num_split=count)
    return [ops.squeeze(parts[at], axis) for at in range(count)]


def plain_exponent(site: Site) -> float | None:
    """Returns a power's one exponent, if a root or a few products do for it."""
    exponents = site.graph.constant(site.graph.inputs(site.node)[1])
    values = set() if exponents is None else set(exponents.ravel().tolist())
    return values.pop() if len(values) == 1 and values <= _PLAIN_EXPONENTS else None


def power_by_products(site: Site) -> Expr | None:
    """TFLite Micro has no kernel for it. The converter itself takes roots, and the powers 0 and 1."""
    exponent, (x, exponents) = plain_exponent(site), site.operands
    if exponent is None or -1 < exponent < 2 or (exponent < 0 and not site.is_float):
        return None
    product = math.prod([x] * int(abs(exponent)), start=op("OnesLike", exponents))
    return product if exponent > 0 else op("RealDiv", 1, product)


def softplus(site: Site) -> Expr:
    """TFLite's converter writes log(1 + exp(x)), which is infinite from x = 89 on."""
    (x,) = site.operands
    return op("Relu", x) + op("Log", op("Exp", op("Neg", op("Abs", x))) + 1)


def softsign(site: Site) -> Expr:
    """Older TFLite converters lack it."""
    (x,) = site.operands
    return op("RealDiv", x, op("Abs", x) + 1)


def reciprocal_root(site: Site) -> Expr:
    """XNNPACK gives NaN for 0."""
    (x,) = site.operands
    return ops.select(op("Equal", x, 0), op("RealDiv", 1, x), site.again())


def times_zero(site: Site) -> Expr | None:
    """TFLite's converter makes a constant of it, which loses a NaN and takes an open size for 0."""
    for position, tensor in enumerate(site.graph.inputs(site.node)):
        if (factor := site.graph.constant(tensor)) is not None and not factor.any():
            other = site.operands[1 - position]
            zero = site.operands[position]
            if not site.is_float:
                return op("ZerosLike", other) + zero
            return ops.select(op("LessEqual", op("Abs", other), largest(site)), zero, math.nan)
    return None


def floored_quotient(site: Site) -> Expr | None:
    """LiteRT's kernel fails on a divisor of 0, even for floats."""
    return op("Floor", op("RealDiv", *site.operands)) if site.is_float else None


def remainder(site: Site) -> Expr | None:
    """tf2onnx's x - floor(x / y) * y is NaN for an infinite y."""
    if not site.is_float or site.producer(1, "Const"):
        return None
    x, y = site.operands
    beyond = ops.select(op("Less", x * y, 0), y, x) + (x - x)
    return ops.select(op("Greater", op("Abs", y), largest(site)), beyond, site.again())


def slice_to_the_end(site: Site) -> Expr | None:
    """tf2onnx adds the largest integer to the start for a size of -1, which overflows."""
    value, begin, sizes = site.operands
    if count := _count_of_first_rows(site):
        return op("StridedSlice", value, [0], ops.vector(count), [1])
    if site.integers(1) is not None or min(site.integers(2) or [-1]) >= 0:
        return None
    rest = ops.cast(op("Shape", value), site.dtype(1)) - begin
    return site.again(value, begin, ops.select(op("Less", sizes, 0), rest, sizes))


def _count_of_first_rows(site: Site) -> Expr | None:
    """Returns n, if a Slice is `value[:n]` and n is read off a shape. tf2onnx would test each size for -1."""
    graph, sizes = site.graph, site.producer(2, "Pack")
    if sizes is None or any(site.integers(1) or [1]):
        return None
    count, *others = graph.inputs(sizes)
    takes_the_rest = all(graph.integers(each) == [-1] for each in others)
    return Leaf(count) if takes_the_rest and measured(graph, count) else None


def select_rows(site: Site) -> Expr:
    """Selects by broadcasting. tf2onnx multiplies by the flags, which lets any NaN through."""
    flags, chosen, otherwise = site.operands
    ranks = [len(shape) for shape in (site.shape(0), site.shape(1) or site.shape(2)) if shape is not None]
    if len(ranks) == 2:
        for _ in range(ranks[1] - ranks[0]):
            flags = ops.expand(flags, -1)
    else:
        missing = op("Size", op("Shape", chosen)) - op("Size", op("Shape", flags))
        flags = op("Reshape", flags, ops.concat([op("Shape", flags), ops.full([missing], 1, INT32)], 0))
    return ops.select(flags, chosen, otherwise)


def band(site: Site) -> Expr | None:
    """tf2onnx multiplies by the band, which lets a NaN through from outside it."""
    x = site.operands[0]
    return ops.select(op("Greater", site.again(op("OnesLike", x)), 0), x, 0) if site.is_float else None


def diagonal(site: Site) -> Expr | None:
    """tf2onnx drops a batch of one."""
    sizes = op("Shape", site.operands[0])
    if len(site.operands) > 1 and [site.integers(at) for at in (1, 2, 3)] != [[0], [-1], [-1]]:
        return None
    return op("Reshape", site.again(), ops.concat([sizes, ops.rows(sizes, -1, None)], 0))


def one_hot(site: Site) -> Expr:
    """ONNX counts a negative index from the end. One past the end gives a row of zeros there too."""
    indices, depth, *_ = site.operands
    wide = ops.cast(indices, INT64)
    return site.again(ops.select(op("Less", wide, 0), ops.cast(depth, INT64), wide))


def one_hot_by_comparing(site: Site) -> Expr | None:
    """TFLite Micro has no kernel for it."""
    indices, depth, on, off = site.operands
    axis, shape = site.attribute("axis", -1), site.shape()
    is_last = axis == -1 or (shape and axis == len(shape))
    if not is_last:
        return None
    # The converter would make a OneHot again of a test for equality.
    gaps = ops.expand(ops.cast(indices, FLOAT), -1) - ops.cast(ops.indices(depth), FLOAT)
    return ops.select(op("Less", op("Abs", gaps), 0.5), on, off)


def gather_within_bounds(site: Site) -> Expr | None:
    axes = [0] if site.node.op == "Gather" else site.integers(2)
    if not axes or site.producer(1, "Const"):
        return None
    return site.again(site.operands[0], _within_bounds(site.operands[1], site.size(axes[0]), site.dtype(1)))


def _within_bounds(indices: Expr, size: ops.Size, dtype: int) -> Expr:
    """Makes a stray index 0. TFLite Micro would abort before the broken demand could make the call fail."""
    limit = ops.cast(expr(size), dtype)
    inside = op("LogicalAnd", op("GreaterEqual", indices, 0), op("Less", indices, limit))
    return indices * ops.cast(inside, dtype)


def unsorted_segments(site: Site) -> Expr:
    """TensorFlow drops the rows whose id is negative. Here they go to one more segment, which is cut off."""
    x, ids, count = site.operands
    spare = ops.select(op("Less", ids, 0), ops.cast(count, site.dtype(1)), ids)
    kept = op("StridedSlice", site.again(x, spare, count + 1), [0], ops.vector(ops.cast(count, INT32)), [1])
    # An extreme starts from the largest float, where tf2onnx starts from infinity.
    if site.is_float and site.node.op == "UnsortedSegmentMax":
        return op("Maximum", kept, -largest(site))
    return (
        op("Minimum", kept, largest(site)) if site.is_float and site.node.op == "UnsortedSegmentMin" else kept
    )


def segments_with_gaps(site: Site) -> Expr:
    """A segment without rows is 0 in TensorFlow."""
    x, *ids = site.operands
    counts = op("SparseSegmentSum" if len(ids) == 2 else "SegmentSum", op("OnesLike", x), *ids)
    return ops.select(op("Greater", counts, 0), site.again(), 0)


def segment_sum(site: Site) -> Expr:
    """LiteRT's kernel fails on a segment without rows."""
    x, ids = site.operands
    return op("UnsortedSegmentSum", x, ids, op("Max", ids, 0) + 1)


def scatter(site: Site) -> Expr | None:
    """TensorFlow adds up the updates to one place, where ONNX keeps the last."""
    indices, updates, sizes = site.operands
    if not (depth := site.known_size(-1)):
        return None
    places, count = ops.constant(0, site.dtype()), ops.constant(1, site.dtype())
    for axis in range(depth):
        size = ops.gather(sizes, axis)
        places, count = places * size + op("GatherV2", indices, axis, -1), count * size
    rows = op(
        "Reshape", updates, ops.concat([ops.constant([-1], site.dtype()), ops.rows(sizes, depth, None)], 0)
    )
    return op("Reshape", op("UnsortedSegmentSum", rows, ops.reshape(places, -1), count), sizes)


def cross_entropy(site: Site) -> list[Expr]:
    """tf2onnx takes the logarithm of a softmax, which underflows. TFLite's form needs fixed sizes."""
    logits, labels = site.operands
    chosen = op("Equal", ops.expand(ops.cast(labels, INT32), 1), ops.indices(site.size(1)))
    loss = op("Sum", ops.select(chosen, op("Neg", op("LogSoftmax", logits)), 0), 1)
    return [loss, op("Softmax", logits) - ops.cast(chosen, site.dtype())]


def dilated_convolution(site: Site) -> Expr | None:
    """Pads by itself, since onnxruntime cannot combine its own padding with a dilation."""
    rates, kernel = site.listed("dilations"), site.shape(1)
    if site.attribute("padding") != "SAME" or max(rates or [1]) == 1 or max(site.listed("strides")) > 1:
        return None
    if kernel is None or None in kernel:
        return None
    sizes = [size or 1 for size in kernel[:-2]]
    channels_first = site.attribute("data_format", "NHWC").startswith("NC")
    windows = [1, 1, *sizes] if channels_first else [1, *sizes, 1]
    totals = [(window - 1) * rate for window, rate in zip(windows, rates)]
    paddings = ops.constant([[total // 2, total - total // 2] for total in totals], INT32)
    return site.again(op("Pad", site.operands[0], paddings), padding="VALID")


def resize(site: Site) -> Expr:
    """Gathers along each axis. tf2onnx passes a rounded scale, with which 5 columns become 6 instead of 7."""
    image, sizes = site.operands
    aligns, centre = site.attribute("align_corners", False), 0.5 * site.attribute("half_pixel_centers", False)
    for axis in (2, 1):
        last, count = ops.cast(expr(site.size(axis) - 1), FLOAT), ops.gather(sizes, axis - 1)
        wanted = ops.cast(count, FLOAT)
        scale = (
            op("RealDiv", last, op("Maximum", wanted - 1, 1)) if aligns else op("RealDiv", last + 1, wanted)
        )
        places = (ops.cast(ops.indices(count), FLOAT) + centre) * scale
        if site.node.op == "ResizeNearestNeighbor":
            image = _at(image, axis, op("Floor", places + 0.5 * aligns), last)
        else:
            places = places - centre
            below, above = (
                _at(ops.cast(image, FLOAT), axis, op(end, places), last) for end in ("Floor", "Ceil")
            )
            image = below + (above - below) * ops.reshape(places - op("Floor", places), -1, *[1] * (3 - axis))
    return image


def _at(image: Expr, axis: int, places: Expr, last: Expr) -> Expr:
    return op("GatherV2", image, ops.cast(op("Minimum", op("Maximum", places, 0), last), INT32), axis)


def broadcast_sizes(site: Site) -> Expr | None:
    """LiteRT's kernel aborts on sizes that do not fit. An addition's shape is the same."""
    total = op("AddV2", *(op("Fill", sizes, 0) for sizes in site.operands))
    return ops.cast(op("Shape", total), site.dtype())


def fill(site: Site) -> Expr | None:
    """OpenVINO broadcasts a value to a size of 1 where 0 is asked for."""
    sizes, rank = site.operands[0], site.known_size(0)
    if not rank or site.integers(0) is not None:
        return None
    return op("StridedSlice", site.again(), [0] * rank, ops.cast(sizes, INT32), [1] * rank)


def tile(site: Site) -> Expr | None:
    """TFLite's converter takes an open size for 1, and drops a Tile before any op that broadcasts."""
    value, counts = site.operands[0], site.integers(1) or []
    if all(count == 1 or site.known_size(axis) for axis, count in enumerate(counts)):
        return None
    for axis, count in enumerate(counts):
        if count != 1:
            size = site.size(axis)
            value = op(
                "GatherV2", value, op("FloorMod", ops.indices(size * count), op("Maximum", size, 1)), axis
            )
    return value


def tile_by_broadcasting(site: Site) -> Expr | None:
    """TFLite Micro has no kernel for it. Counts that are computed from sizes become constants later."""
    value, counts = site.operands[0], site.integers(1)
    rank = len(counts or site.shape() or ())
    for axis in range(rank):
        if counts is None or counts[axis] != 1:
            sizes, count = op("Shape", value), ops.gather(ops.cast(site.operands[1], INT32), axis)
            before, rest = (op("Prod", ops.rows(sizes, *ends), 0) for ends in ((0, axis), (axis, None)))
            copies = op("BroadcastTo", ops.reshape(value, before, 1, rest), ops.vector(before, count, rest))
            factors = ops.vector(*(count if at == axis else 1 for at in range(rank)))
            value = op("Reshape", copies, sizes * factors)
    return value if rank else None


def squeeze(site: Site) -> Expr | None:
    """TFLite's converter swaps a Squeeze with a Transpose before it, and then rejects its own work."""
    axes = site.listed("squeeze_dims")
    return (
        op("GatherV2", site.operands[0], 0, axes[0])
        if len(axes) == 1 and site.producer(0, "Transpose")
        else None
    )


def new_axes(site: Site) -> Expr | None:
    """Adds the axes of `x[:, None]` after the slice. TFLite's converter reshapes, which takes known sizes."""
    value, *bounds = site.operands
    masks = {kind: site.attribute(f"{kind}_mask", 0) for kind in _SLICE_MASKS}
    count = site.known_size(0, 1)
    if not masks["new_axis"] or count is None or None not in (site.shape() or [None]):
        return None

    def marked(kind: str, entries: Iterable[int]) -> list[int]:
        return [at for at in entries if masks[kind] >> at & 1]

    new = marked("new_axis", range(count))
    if old := [at for at in range(count) if at not in new]:
        kept = {f"{kind}_mask": sum(1 << old.index(at) for at in marked(kind, old)) for kind in masks}
        value = op("StridedSlice", value, *(op("GatherV2", each, old, 0) for each in bounds), **kept)
    # An axis that follows an ellipsis is counted from the end.
    axes = [at for at in range(count) if at in new or not marked("shrink_axis", [at])]
    (ellipsis,) = marked("ellipsis", old) or [count]
    places = [axes.index(at) for at in new if at < ellipsis]
    for place in places + [axes.index(at) - len(axes) for at in reversed(new) if at > ellipsis]:
        value = ops.expand(value, place)
    return value


def slice_at_fixed_sizes(site: Site) -> Expr | None:
    """Gathers `x[:, t]` for a computed t. TFLite Micro slices only by constants."""
    count, shrunk = site.known_size(0, 1), site.attribute("shrink_axis_mask", 0)
    whole = site.attribute("begin_mask", 0) & site.attribute("end_mask", 0)
    is_plain = not (site.attribute("new_axis_mask") or site.attribute("ellipsis_mask"))
    takes_one = count and shrunk.bit_count() == 1 and shrunk | whole == (1 << count) - 1
    if not (is_plain and takes_one and set(site.integers(3) or ()) == {1}) or site.producer(1, "Const"):
        return new_axes(site)
    axis = shrunk.bit_length() - 1
    size, index = site.size(axis), ops.gather(site.operands[1], axis)
    if (bounds := site.producer(1, "Pack")) is not None:
        index = Leaf(site.graph.inputs(bounds)[axis])
    index = index + ops.cast(op("Less", index, 0), INT32) * size
    return op("GatherV2", site.operands[0], _within_bounds(index, size, INT32), axis)


def ragged_to_dense(site: Site) -> Expr | None:
    """Pads rows that are given by their splits to the longest. Any other use of the op is left."""
    _, flat, default, *partitions = site.operands
    wanted_sizes = site.integers(0) or [0]
    by_splits = list(site.node.attr["row_partition_types"].list.s) == [b"ROW_SPLITS"]
    if not by_splits or set(wanted_sizes[:2]) != {-1} or site.shape(2) != ():
        return None
    item = (site.shape(1) or (None, None))[1:]
    if not all(wanted in (-1, size) for wanted, size in zip(wanted_sizes[2:], item)):
        return None
    splits = ops.cast(partitions[0], INT32)
    starts, ends = ops.expand(ops.rows(splits, None, -1), 1), ops.expand(ops.rows(splits, 1, None), 1)
    places = starts + ops.indices(op("Maximum", op("Max", ends - starts, [0, 1]), 0))
    blank = op("Fill", ops.concat([ops.vector(1), ops.rows(op("Shape", flat), 1, None)], 0), default)
    rows = ops.select(op("Less", places, ends), places, ops.size(flat, 0))
    return ops.gather(ops.concat([flat, blank], 0), rows)


def greedy_decoder(site: Site) -> list[Expr]:
    """Takes the best class of each step, and drops repeats and blanks. The result is a sparse tensor."""
    scores, lengths = site.operands
    steps, batch = ops.size(scores, 0), ops.size(scores, 1)
    valid = op("Less", ops.indices(steps), ops.expand(lengths, 1))
    best = ops.transpose(op("ArgMax", scores, 2, output_type=INT32), 1, 0)
    index = site.attribute("blank_index", -1)
    kept = op("LogicalAnd", valid, op("NotEqual", best, ops.size(scores, 2) + index if index < 0 else index))
    if site.attribute("merge_repeated"):
        previous = ops.part(ops.concat([ops.full([batch, 1], -1, INT32), best], 1), 1, 0, steps, rank=2)
        kept = op("LogicalAnd", kept, op("NotEqual", best, previous))
    counts = op("Cumsum", ops.cast(kept, INT32), 1)
    places = ops.cast(op("Where", kept), INT32)
    rows = ops.part(places, 1, 0, 1, rank=2)
    indices = ops.concat([rows, ops.expand(op("GatherNd", counts, places) - 1, 1)], 1)
    sizes = ops.vector(batch, op("Max", counts, [0, 1]))
    total = op("Sum", ops.select(valid, ops.transpose(op("Max", scores, 2), 1, 0), 0), 1, keep_dims=True)
    sparse = [ops.cast(part, INT64) for part in (indices, op("GatherNd", best, places), sizes)]
    return [*sparse, op("Neg", total)]
