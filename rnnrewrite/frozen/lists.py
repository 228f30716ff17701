"""Holds lists as plain tensors, for the formats that have no lists.

A list of n items is one tensor of n rows. A size of its items that is not known beforehand is 0 until the
first write shows it.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.graph import ops, walk
from rnnrewrite.graph.emit import replace
from rnnrewrite.graph.expr import Expr, Leaf, op
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.module import BRANCHES, LOOPS, first_passed
from rnnrewrite.graph.retyping import retype_input, retype_result
from rnnrewrite.graph.values import INT32, STRING, Node, Shape, attribute, numpy_type

RowWriter: TypeAlias = Callable[[Expr, Expr, Expr, int], Expr]
"""Given a tensor, an index, a row and the row's rank, the tensor with that row in its place."""

_SOURCES = ("TensorListFromTensor", "TensorListReserve")
_CHANGES = ("TensorListResize", "TensorListSetItem")
_READS = ("TensorListGather", "TensorListGetItem", "TensorListLength", "TensorListStack")


@dataclass
class _List:
    """All that happens to a list, from the node that makes it on."""

    graph: Graph
    source: Node
    dtype: int
    uses: list[tuple[Graph, Node, int]] = field(default_factory=list)
    """Each node that takes it, with the input at which it does."""
    results: list[tuple[Graph, Node, int]] = field(default_factory=list)
    """Each loop or branch that hands it out, with the output at which it does."""

    def follow(self) -> bool:
        """Finds its uses. False if one of them has no equal on a tensor."""
        for graph, tensor in walk.reachable([(self.graph, self.graph.output(self.source))], _next_places):
            self.results += _handed_out(graph, tensor)
            for user, position in graph.uses(tensor):
                if user.op not in ("Identity", "IdentityN", *LOOPS, *BRANCHES, *_CHANGES, *_READS):
                    return False
                self.uses.append((graph, user, position))
        return self.dtype != STRING and numpy_type(self.dtype) is not None

    def item_shape(self) -> Shape | None:
        """As far as the graph shows it. None also if the items may differ in shape."""
        graph, (first, second) = self.graph, self.graph.inputs(self.source)
        is_reserved = self.source.op == "TensorListReserve"
        shapes = [_stated_shape(graph, first if is_reserved else second)]
        shapes += [] if is_reserved else [_row_shape(graph.shape(first))]
        for graph, node, _ in self.uses:
            if node.op == "TensorListSetItem":
                shapes.append(graph.shape(graph.inputs(node)[2]))
            elif node.op == "TensorListStack":
                shapes += [
                    _stated_shape(graph, graph.inputs(node)[1]),
                    _row_shape(graph.shape(graph.output(node))),
                ]
        known, used = [shape for shape in shapes if shape is not None], {node.op for _, node, _ in self.uses}
        if len(set(map(len, known))) != 1:
            return None
        shape = tuple(next((size for size in sizes if size is not None), None) for sizes in zip(*known))
        is_uniform = (
            "TensorListSetItem" not in used
            or "TensorListStack" in used
            or (shape in shapes[:1] and None not in shape)
        )
        return shape if is_uniform else None


def _row_shape(shape: Shape | None) -> Shape | None:
    return shape[1:] if shape else None


def _stated_shape(graph: Graph, tensor: Tensor) -> Shape | None:
    """Reads the shape that list ops take: a vector with -1 for an unknown size, or a lone -1."""
    sizes = graph.constant(tensor)
    return (
        None if sizes is None or not sizes.ndim else tuple(None if size < 0 else int(size) for size in sizes)
    )


def _next_places(place: tuple[Graph, Tensor]) -> Iterator[tuple[Graph, Tensor]]:
    """Yields where a list goes from here: out of its function, and through the nodes that take it."""
    graph, tensor = place
    for outer, node, position in _handed_out(graph, tensor):
        yield outer, outer.output(node, position)
    for node, position in graph.uses(tensor):
        for name in graph.module.callees_of(node):
            callee = graph.module.functions[name]
            yield callee, Tensor(list(callee.arguments)[position - first_passed(node)])
        if node.op not in (*_READS, *BRANCHES):
            yield graph, graph.output(node, position)


def _handed_out(graph: Graph, tensor: Tensor) -> list[tuple[Graph, Node, int]]:
    """Where a list goes as a result of its function."""
    positions = [at for at, result in enumerate(graph.results) if result == tensor] if graph.function else []
    return [(outer, node, at) for at in positions for outer, node in graph.module.callers[graph.name]]


def lists_to_tensors(frozen: Frozen, write_row: RowWriter, kept: Collection[tuple[str, str]] = ()) -> None:
    """Converts every list but those `kept`, named by graph and source, or none if one cannot be."""
    sources = [
        (graph, node) for graph, node in frozen.module.find(*_SOURCES) if (graph.name, node.name) not in kept
    ]
    lists = [_List(graph, node, node.attr["element_dtype"].type) for graph, node in sources]
    if not lists or not all(each.follow() for each in lists):
        return
    shapes = [each.item_shape() for each in lists]
    if any(shape is None and _is_changed(each) for each, shape in zip(lists, shapes)):
        return
    for each, shape in zip(lists, shapes):
        loose = None if shape is None else (None,) * (1 + len(shape))
        for graph, node, position in each.uses:
            if node.op not in (*_CHANGES, *_READS):
                retype_input(graph, node, position, each.dtype, loose)
        for graph, node, position in each.results:
            retype_result(graph, node, position, each.dtype, loose)
    for each, shape in zip(lists, shapes):
        for graph, node, _ in [(each.graph, each.source, 0), *each.uses]:
            if node.op in (*_SOURCES, *_CHANGES, *_READS):
                # As a list, it was a scalar.
                if node.op not in _READS:
                    node.attr.pop("_output_shapes", None)
                    graph.inferred_shapes.pop(graph.output(node), None)
                replace(graph, node, {0: _on_tensors(graph, node, each.dtype, shape or (), write_row)})
    frozen.commit()


def lists_of_open_sizes(frozen: Frozen) -> set[tuple[str, str]]:
    """Names the lists that are written to, and whose items' sizes the graph does not show."""
    lists = (
        _List(graph, node, node.attr["element_dtype"].type) for graph, node in frozen.module.find(*_SOURCES)
    )
    return {
        (each.graph.name, each.source.name)
        for each in lists
        if each.follow() and _is_changed(each) and ((shape := each.item_shape()) is None or None in shape)
    }


def _is_changed(each: _List) -> bool:
    return each.source.op == "TensorListReserve" or any(node.op in _CHANGES for _, node, _ in each.uses)


def _on_tensors(graph: Graph, node: Node, dtype: int, shape: Shape, write_row: RowWriter) -> Expr:
    tensors = graph.inputs(node)
    rows = Leaf(tensors[0], dtype)
    if node.op in ("TensorListFromTensor", "TensorListStack"):
        return ops.shaped(rows, None, *shape) if shape else rows
    if node.op == "TensorListLength":
        return ops.size(rows, 0)
    number = Leaf(tensors[1], INT32)
    if node.op == "TensorListReserve":
        return ops.full([number, *(size or 0 for size in shape)], 0, dtype)
    if node.op == "TensorListResize":
        return _refitted(rows, number, ops.rows(op("Shape", rows), 1, None), dtype, shape)
    if node.op != "TensorListSetItem":
        read = ops.gather(rows, number)
        return ops.shaped(read, *shape) if shape and node.op == "TensorListGetItem" else read
    item, length = ops.shaped(Leaf(tensors[2], dtype), *shape), ops.size(rows, 0)
    if grows := attribute(node, "resize_if_index_out_of_bounds"):
        length = op("Maximum", length, number + 1)
    room = _refitted(rows, length, op("Shape", item), dtype, shape) if grows or None in shape else rows
    return write_row(room, number, item, len(shape))


def _refitted(rows: Expr, length: Expr, item_sizes: Expr, dtype: int, shape: Shape) -> Expr:
    """Cuts the rows to `length`, or adds rows of zeros. Empty rows become zeros of the item's sizes."""
    flat, wanted = ops.reshape(rows, -1), length * op("Prod", item_sizes, 0)
    missing = op("Maximum", wanted - ops.size(flat, 0), 0)
    fitted = ops.part(ops.concat([flat, ops.full([missing], 0, dtype)], 0), 0, 0, wanted, rank=1)
    sizes = [size or ops.gather(item_sizes, axis) for axis, size in enumerate(shape)]
    return ops.reshape(fitted, length, *sizes)
