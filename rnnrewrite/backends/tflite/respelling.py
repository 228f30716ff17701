"""The ops that TensorFlow's TFLite converter translates wrongly, or fails on."""

from functools import cache

from rnnrewrite.backends.frozen.signature import Frozen
from rnnrewrite.graph import ops
from rnnrewrite.graph.emit import emitter_at, replace
from rnnrewrite.graph.expr import Expr, Leaf, Operation, op
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.module import LOOPS
from rnnrewrite.graph.ports import output_types
from rnnrewrite.graph.trace import body_of
from rnnrewrite.graph.values import Node


def respell_ops(frozen: Frozen) -> None:
    respellings = {"ReverseV2": _reverse, "Softplus": _softplus, "Softsign": _softsign, "Squeeze": _squeeze}
    respellings |= dict.fromkeys(LOOPS, _shape_lists)
    for graph, node in list(frozen.module.find(*respellings)):
        respellings[node.op](graph, node)
    frozen.commit()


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


def _shape_lists(graph: Graph, node: Node) -> None:
    """The converter needs the shape of a list's items before the loop that fills it. The first shows it."""
    for position, start in enumerate(graph.inputs(node)):
        reserve = graph.producer(start, "TensorListReserve")
        if reserve is None or -1 not in (graph.integers(graph.inputs(reserve)[0]) or ()):
            continue
        if (item := _first_item(graph, node, position)) is None:
            continue
        # A new list, since other loops may start from the old one.
        emitter, shape, length = emitter_at(graph, node), op("Shape", item), Leaf(graph.inputs(reserve)[1])
        shaped = emitter(op(reserve.op, shape, length, element_dtype=reserve.attr["element_dtype"]))
        graph.set_inputs(node, [*node.input[:position], shaped, *node.input[position + 1 :]])
        for stack in graph.find("TensorListStack"):
            if graph.source(graph.inputs(stack)[0]) == graph.output(node, position):
                graph.set_inputs(stack, [stack.input[0], emitter(shape), *stack.input[2:]])


def _first_item(graph: Graph, loop: Node, position: int) -> Expr | None:
    """What the loop's first iteration writes to one of its lists, unless that depends on such a list."""
    body, starts = body_of(graph, loop), graph.inputs(loop)
    if (write := body.producer(body.results[position], "TensorListSetItem")) is None:
        return None
    item = body.inputs(write)[2]
    read = [item, *(tensor for node in body.ancestors([item.node]) for tensor in body.inputs(node))]
    needed = [starts[body.arguments[tensor.node]] for tensor in read if tensor.node in body.arguments]
    if any(graph.producer(start, "TensorListReserve") is not None for start in needed):
        return None

    @cache
    def outside(tensor: Tensor) -> Expr:
        if tensor.node in body.arguments:
            return Leaf(starts[body.arguments[tensor.node]])
        node = body.nodes[tensor.node]
        attrs = {name: node.attr[name] for name in node.attr if not name.startswith("_")}
        ports = [(port, slot) for port, slot, _ in output_types(node)]
        outputs = Operation(node.op, tuple(map(outside, body.inputs(node))), attrs)
        return outputs[ports.index((tensor.port, tensor.slot))]

    return outside(item)
