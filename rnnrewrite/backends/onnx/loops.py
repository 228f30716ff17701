"""Prepares the loops that are no recurrent layer for tf2onnx.

tf2onnx makes a scan output of every list that a loop fills, whatever the index of the writes and however
long the list was. So it gets only the lists for which that is right, and all others as tensors.
"""

from rnnrewrite.frozen.lists import lists_to_tensors
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.graph import ops
from rnnrewrite.graph.emit import emitter_at, replace
from rnnrewrite.graph.expr import Block, ControlFlow, Expr, Leaf, Parameter, expr, op
from rnnrewrite.graph.extents import value_as_extent
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.inline import inline_calls
from rnnrewrite.graph.module import LOOPS
from rnnrewrite.graph.trace import body_of, is_invariant
from rnnrewrite.graph.values import BOOL, INT32, Node, plain_node
from rnnrewrite.recurrence.lift.stepping import Collected, Stepping


def prepare_loops(frozen: Frozen) -> None:
    _lead_with_counters(frozen)
    scans = set()
    for graph, node in list(frozen.module.find(*LOOPS)):
        stepping = Stepping.of(graph, node)
        for collected in stepping.collected():
            scans.add((graph.name, _as_scan_output(stepping, collected).node))
    frozen.commit()
    lists_to_tensors(frozen, _write_row, kept=scans)
    _narrow_counters(frozen)
    frozen.commit()


def has_no_planned_end(stepping: Stepping) -> bool:
    """Whether a list grows to a length that TensorRT would not know before the loop runs."""
    graph, limits = stepping.graph, stepping.limits()
    long_enough = {
        collected.position
        for collected in stepping.collected()
        if value_as_extent(graph, graph.inputs(collected.reserve)[1]) in limits - {None}
    }
    has_trip_count = graph.integers(graph.inputs(stepping.node)[1]) != [-1]
    return bool(stepping.growing_lists() - long_enough) and (not has_trip_count or None in limits)


def _lead_with_counters(frozen: Frozen) -> None:
    """Adds a counter and its limit to each bare `While`. tf2onnx takes any first two variables for those."""
    bare = [each for each in frozen.module.find(*LOOPS) if not _leads_with_counter(*each)]
    for graph, node in bare:
        operands, types = graph.inputs(node), list(node.attr["T"].list.type)
        variables = [Parameter(graph.shape(graph.output(node, at))) for at in range(len(operands))]
        test, step = (
            op("PartitionedCall", *variables, f=node.attr[role], Tout=results)
            for role, results in (("cond", [BOOL]), ("body", types))
        )
        own = (counter := Parameter(()), limit := Parameter(()), *variables)
        blocks = {
            "cond": Block(own, (test,)),
            "body": Block(own, (counter + 1, limit, *(step[at] for at in range(len(types))))),
        }
        counted = ControlFlow(node.op, (expr(0), expr(-1), *map(Leaf, operands)), {}, blocks)
        replace(graph, node, {at: counted[2 + at] for at in range(len(types))})
    if bare:
        frozen.module.settle()
        inline_calls(frozen.module)
        frozen.commit()


def _leads_with_counter(graph: Graph, node: Node) -> bool:
    """Whether the first two variables only count the steps and limit them, as those of `tf.while_loop` do."""
    operands, stepping = graph.inputs(node), Stepping.of(graph, node)
    if len(operands) < 3 or 0 not in stepping.clocks or not is_invariant(stepping.body, 1):
        return False
    condition = graph.module.functions[node.attr["cond"].func.name]
    counter, limit, *_ = map(Tensor, condition.arguments)
    tests = [(each.op, *map(condition.source, condition.inputs(each))) for each in condition.readers(counter)]
    is_limited = tests == [("Less", counter, limit)] if tests else graph.integers(operands[1]) == [-1]
    results, exposed = (graph.output(node, at) for at in (0, 1)), set(map(graph.source, graph.exposed()))
    return is_limited and not any(each in exposed or graph.readers(each) for each in results)


def _narrow_counters(frozen: Frozen) -> None:
    """Casts a body's counter and its limit back to their type, since tf2onnx makes them int64."""
    for body in dict.fromkeys(body_of(graph, node) for graph, node in frozen.module.find(*LOOPS)):
        for counter in body.function.signature.input_arg[:2]:
            old = Tensor(counter.name)
            if counter.type == INT32 and (readers := body.consumers(old)):
                cast = plain_node("Cast", old, SrcT=INT32, DstT=INT32)
                cast.name = body.fresh_name(f"{counter.name}/narrowed")
                new = body.output(body.add(cast))
                for reader in readers:
                    body.set_inputs(reader, [new if each == old else each for each in body.inputs(reader)])


def _write_row(rows: Expr, index: Expr, row: Expr, _rank: int) -> Expr:
    return op("TensorScatterUpdate", rows, ops.reshape(index, 1, 1), ops.expand(row, 0))


def _as_scan_output(stepping: Stepping, collected: Collected) -> Tensor:
    """Gives the loop a list of its own, which is returned, and pads the stacks if the loop may stop early."""
    graph, node, reserve = stepping.graph, stepping.node, collected.reserve
    shape: Expr = Leaf(graph.inputs(reserve)[0])
    length = Leaf(graph.inputs(reserve)[1])
    if item := stepping.body.shape(collected.item):
        shape = ops.vector(*(-1 if size is None else size for size in item))
    own = emitter_at(graph, node)(op(reserve.op, shape, length, element_dtype=reserve.attr["element_dtype"]))
    graph.set_inputs(node, [*node.input[: collected.position], own, *node.input[collected.position + 1 :]])
    reserved = value_as_extent(graph, length.tensor)
    if reserved is not None and reserved in stepping.limits():
        _state_trip_count(stepping, length.tensor)
    if reserved is None or (reserved != 0 and stepping.limits() != {reserved}):
        for stack in collected.stacks:
            replace(graph, stack, {0: _padded(graph, stack, length)})
    return own


def _state_trip_count(stepping: Stepping, limit: Tensor) -> None:
    """Makes a limit that the loop keeps anyway its `maximum_iterations`. TensorRT needs one."""
    graph, node = stepping.graph, stepping.node
    if graph.integers(graph.inputs(node)[1]) == [-1]:
        graph.set_input(node, 1, limit)


def _padded(graph: Graph, stack: Node, length: Expr) -> Expr:
    dtype = stack.attr["element_dtype"].type
    written = op(stack.op, *map(Leaf, graph.inputs(stack)), element_dtype=dtype)
    missing = op("Maximum", ops.cast(length, INT32) - ops.size(written, 0), 0)
    sizes = ops.concat([ops.vector(missing), ops.rows(op("Shape", written), 1, None)], 0)
    return ops.concat([written, op("Fill", sizes, ops.constant(0, dtype))], 0)
