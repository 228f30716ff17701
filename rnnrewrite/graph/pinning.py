"""Carries fixed input sizes through a whole module, into its loops and branches and out of them again.

TensorFlow takes a loop's shapes from what was recorded when it was traced, so they stay as open as they were.
"""

import itertools
import math
from typing import Any, TypeAlias

from rnnrewrite.graph import ops
from rnnrewrite.graph.emit import dtype_of, replace
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.module import BRANCHES, LOOPS, Module
from rnnrewrite.graph.ports import output_types
from rnnrewrite.graph.protos import serialize
from rnnrewrite.graph.trace import body_of
from rnnrewrite.graph.values import INT32, Node, Shape, attribute, set_shapes

_Shapes: TypeAlias = list[Shape | None]


def pin_sizes(module: Module) -> bool:
    """Records all shapes that can be inferred, and makes constants of the sizes that nodes read.

    Returns whether it learnt anything. Folding the new constants may then show more.
    """
    import tensorflow as tf

    # The sizes around a branch come first, since they may show that it is never taken.
    for depth in itertools.count():
        inference = _Inference(depth)
        with tf.Graph().as_default():
            inference.through(module.top, [])
        if inference.is_complete:
            break
        if _make_sizes_constant(inference.shapes):
            return True
    is_news = False
    for graph, shapes in inference.shapes.items():
        is_news |= any(shape != graph.shape(tensor) for tensor, shape in shapes.items())
        _record(graph, shapes)
    return _make_sizes_constant(inference.shapes) or is_news


def _make_sizes_constant(inferred: dict[Graph, dict[Tensor, Shape | None]]) -> bool:
    is_news = False
    for graph, shapes in inferred.items():
        for node in graph.find("Shape", "Size"):
            shape = shapes.get(graph.inputs(node)[0])
            if shape is not None and len(sizes := [size for size in shape if size is not None]) == len(shape):
                known = sizes if node.op == "Shape" else math.prod(sizes)
                replace(graph, node, {0: ops.constant(known, attribute(node, "out_type", INT32))})
                is_news = True
    return is_news


class _Inference:
    """Builds each node in TensorFlow's default graph, which infers its shapes."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        """How many more branches it enters, one within the other."""
        self.is_complete = True
        self.shapes: dict[Graph, dict[Tensor, Shape | None]] = {}

    def through(self, graph: Graph, arguments: _Shapes) -> _Shapes:
        """Returns the shapes of the graph's results."""
        built = {
            tensor: _blank(graph, tensor, shape)
            for tensor, shape in zip(map(Tensor, graph.arguments), arguments)
        }
        for node in graph.ancestors((tensor.node for tensor in graph.exposed()), control=False):
            results = [graph.output(node, at) for at in range(len(output_types(node)))]
            operands = [built[tensor] for tensor in graph.inputs(node)]
            if node.op in (*LOOPS, *BRANCHES):
                onward = self._through_loop if node.op in LOOPS else self._through_branches
                shapes = onward(graph, node, list(map(_shape_of, operands)))
                built |= {tensor: _blank(graph, tensor, shape) for tensor, shape in zip(results, shapes)}
            else:
                outputs = _build(node, operands) or [_blank(graph, tensor, None) for tensor in results]
                built |= zip(results, outputs)
            for tensor in results:
                if built[tensor].shape.is_compatible_with(graph.shape(tensor)):
                    built[tensor].set_shape(graph.shape(tensor))
        self.shapes[graph] = {tensor: _shape_of(value) for tensor, value in built.items()}
        return [self.shapes[graph][tensor] for tensor in graph.exposed()]

    def _through_loop(self, graph: Graph, node: Node, assumed: _Shapes) -> _Shapes:
        """Takes each variable to keep its first shape, and loosens that until a step bears it out."""
        body = body_of(graph, node)
        while (looser := list(map(_common, assumed, self.through(body, assumed)))) != assumed:
            assumed = looser
        self.through(graph.module.functions[node.attr["cond"].func.name], assumed)
        return assumed

    def _through_branches(self, graph: Graph, node: Node, operands: _Shapes) -> _Shapes:
        if not self.depth:
            self.is_complete = False
            return [None] * len(output_types(node))
        branches = (graph.module.functions[name] for name in graph.module.callees_of(node))
        self.depth -= 1
        first, *others = (self.through(branch, operands[1:]) for branch in branches)
        self.depth += 1
        for other in others:
            first = list(map(_common, first, other))
        return first


def _build(node: Node, operands: list[Any]) -> list[Any] | None:
    """Returns None if the sizes do not fit the op, as they may not in a branch that is never taken."""
    import tensorflow as tf

    public = (name for name in node.attr if not name.startswith("_"))
    attrs = {name: tf.compat.v1.AttrValue.FromString(serialize(node.attr[name])) for name in public}
    try:
        return list(tf.compat.v1.get_default_graph().create_op(node.op, operands, attrs=attrs).outputs)
    except ValueError:
        return None


def _blank(graph: Graph, like: Tensor, shape: Shape | None) -> Any:
    import tensorflow as tf

    return tf.compat.v1.placeholder(tf.as_dtype(dtype_of(graph, like)), shape)


def _shape_of(value: Any) -> Shape | None:
    return None if value.shape.rank is None else tuple(value.shape)


def _common(one: Shape | None, other: Shape | None) -> Shape | None:
    """Returns what holds for both."""
    if one is None or other is None or len(one) != len(other):
        return None
    return tuple(size if size == same else None for size, same in zip(one, other))


def _record(graph: Graph, shapes: dict[Tensor, Shape | None]) -> None:
    graph.inferred_shapes.clear()
    if graph.function:
        graph.function.ClearField("arg_attr")
        set_shapes(graph.function, [shapes[Tensor(name)] for name in graph.arguments], "_input_shapes")
    for node in (graph.nodes[name] for name in {tensor.node for tensor in shapes} - graph.arguments.keys()):
        outputs = [shapes[graph.output(node, at)] for at in range(len(output_types(node)))]
        set_shapes(node, outputs)
        if node.op in (*LOOPS, *BRANCHES):
            set_shapes(node, outputs, "output_shapes")
