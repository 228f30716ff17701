"""The ops that TensorFlow's TFLite converter translates wrongly, or fails on."""

from collections.abc import Iterable

from rnnrewrite.backends.frozen.lists import lists_to_tensors
from rnnrewrite.backends.frozen.signature import Frozen
from rnnrewrite.graph import ops
from rnnrewrite.graph.emit import replace
from rnnrewrite.graph.expr import Expr, Leaf, expr, op
from rnnrewrite.graph.graph import Graph
from rnnrewrite.graph.values import INT32, INT64, Node, attribute

_SLICE_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


def respell_ops(frozen: Frozen) -> None:
    respellings = {
        "CTCGreedyDecoder": _greedy_decoder,
        "RaggedTensorToTensor": _ragged_to_dense,
        "ReverseV2": _reverse,
        "Softplus": _softplus,
        "Softsign": _softsign,
        "Squeeze": _squeeze,
        "StridedSlice": _new_axes,
    }
    for graph, node in list(frozen.module.find(*respellings)):
        respellings[node.op](graph, node)
    frozen.commit()
    # The converter needs the shape and the number of a list's items before the loop that fills it.
    lists_to_tensors(frozen, _write_row)


def _write_row(rows: Expr, index: Expr, row: Expr, rank: int) -> Expr:
    return op("XlaDynamicUpdateSlice", rows, ops.expand(row, 0), ops.vector(index, *[0] * rank))


def _reverse(graph: Graph, node: Node) -> None:
    """Gathers in reverse order, since LiteRT's own reversal crashes its process on an empty tensor."""
    value: Expr = Leaf(graph.inputs(node)[0])
    if axes := graph.integers(graph.inputs(node)[1]):
        for axis in axes:
            value = op("GatherV2", value, op("Range", ops.size(value, axis) - 1, -1, -1), axis)
        replace(graph, node, {0: value})


def _softplus(graph: Graph, node: Node) -> None:
    """The converter writes log(1 + exp(x)), which is infinite from x = 89 on."""
    x = Leaf(graph.inputs(node)[0])
    replace(graph, node, {0: op("Relu", x) + op("Log", op("Exp", op("Neg", op("Abs", x))) + 1)})


def _softsign(graph: Graph, node: Node) -> None:
    """Older converters lack it."""
    x = Leaf(graph.inputs(node)[0])
    replace(graph, node, {0: op("RealDiv", x, op("Abs", x) + 1)})


def _squeeze(graph: Graph, node: Node) -> None:
    """The converter swaps a Squeeze with a Transpose before it, and then rejects its own work."""
    operand = graph.inputs(node)[0]
    axes = node.attr["squeeze_dims"].list.i if "squeeze_dims" in node.attr else []
    if len(axes) == 1 and graph.producer(operand, "Transpose") is not None:
        replace(graph, node, {0: op("GatherV2", Leaf(operand), 0, axes[0])})


def _new_axes(graph: Graph, node: Node) -> None:
    """Adds the axes of `x[:, None]` after the slice. The converter reshapes, which takes known sizes."""
    operand, *bounds = graph.inputs(node)
    masks = {kind: attribute(node, f"{kind}_mask", 0) for kind in _SLICE_MASKS}
    (count,) = graph.shape(bounds[0]) or (None,)
    if not masks["new_axis"] or count is None or None not in (graph.shape(operand) or [None]):
        return

    def marked(kind: str, entries: Iterable[int]) -> list[int]:
        return [at for at in entries if masks[kind] >> at & 1]

    new, value = marked("new_axis", range(count)), expr(Leaf(operand))
    if old := [at for at in range(count) if at not in new]:
        kept = {f"{kind}_mask": sum(1 << old.index(at) for at in marked(kind, old)) for kind in masks}
        value = op("StridedSlice", value, *(op("GatherV2", Leaf(each), old, 0) for each in bounds), **kept)
    # An axis that follows an ellipsis is counted from the end.
    axes = [at for at in range(count) if at in new or not marked("shrink_axis", [at])]
    (ellipsis,) = marked("ellipsis", old) or [count]
    places = [axes.index(at) for at in new if at < ellipsis]
    for place in places + [axes.index(at) - len(axes) for at in reversed(new) if at > ellipsis]:
        value = ops.expand(value, place)
    replace(graph, node, {0: value})


def _ragged_to_dense(graph: Graph, node: Node) -> None:
    """Pads rows that are given by their splits to the longest. Any other use of the op is left."""
    shape, values, default, *partitions = graph.inputs(node)
    by_splits = list(node.attr["row_partition_types"].list.s) == [b"ROW_SPLITS"]
    if not by_splits or set((graph.integers(shape) or [0])[:2]) != {-1} or graph.shape(default) != ():
        return
    item = (graph.shape(values) or (None, None))[1:]
    if not all(wanted in (-1, size) for wanted, size in zip((graph.integers(shape) or [])[2:], item)):
        return
    splits, flat = ops.cast(Leaf(partitions[0]), INT32), Leaf(values)
    starts, ends = ops.expand(ops.rows(splits, None, -1), 1), ops.expand(ops.rows(splits, 1, None), 1)
    places = starts + ops.indices(op("Maximum", op("Max", ends - starts, [0, 1]), 0))
    blank = op("Fill", ops.concat([ops.vector(1), ops.rows(op("Shape", flat), 1, None)], 0), Leaf(default))
    rows = ops.select(op("Less", places, ends), places, ops.size(flat, 0))
    replace(graph, node, {0: ops.gather(ops.concat([flat, blank], 0), rows)})


def _greedy_decoder(graph: Graph, node: Node) -> None:
    """Takes the best class of each step, and drops repeats and blanks. The result is a sparse tensor."""
    scores, lengths = map(Leaf, graph.inputs(node))
    steps, batch = ops.size(scores, 0), ops.size(scores, 1)
    valid = op("Less", ops.indices(steps), ops.expand(lengths, 1))
    best = ops.transpose(op("ArgMax", scores, 2, output_type=INT32), 1, 0)
    index = attribute(node, "blank_index", -1)
    kept = op("LogicalAnd", valid, op("NotEqual", best, ops.size(scores, 2) + index if index < 0 else index))
    if attribute(node, "merge_repeated"):
        previous = ops.part(ops.concat([ops.full([batch, 1], -1, INT32), best], 1), 1, 0, steps, rank=2)
        kept = op("LogicalAnd", kept, op("NotEqual", best, previous))
    counts = op("Cumsum", ops.cast(kept, INT32), 1)
    places = ops.cast(op("Where", kept), INT32)
    rows = ops.part(places, 1, 0, 1, rank=2)
    indices = ops.concat([rows, ops.expand(op("GatherNd", counts, places) - 1, 1)], 1)
    sizes = ops.vector(batch, op("Max", counts, [0, 1]))
    total = op("Sum", ops.select(valid, ops.transpose(op("Max", scores, 2), 1, 0), 0), 1, keep_dims=True)
    sparse = [ops.cast(part, INT64) for part in (indices, op("GatherNd", best, places), sizes)]
    replace(graph, node, dict(enumerate([*sparse, op("Neg", total)])))
