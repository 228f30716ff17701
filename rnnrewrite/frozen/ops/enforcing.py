"""Has a result fail where its source does, in formats that have no Assert.

Every broken demand is counted. Loops and branches hand their count out, and at the end the total indexes a
table of one entry. That raises unless it is 0. The outputs depend on the entry, so no optimiser drops it.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from operator import add
from typing import TypeAlias

from rnnrewrite.errors import RefusedError
from rnnrewrite.frozen.ops.demands import broken_demands
from rnnrewrite.frozen.ops.site import Runtime, Site, live_nodes
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.graph import ops
from rnnrewrite.graph.emit import Emitter, dtype_of
from rnnrewrite.graph.expr import Expr, Leaf, op
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.module import BRANCHES, LOOPS
from rnnrewrite.graph.protos import messages
from rnnrewrite.graph.simplify import simplify
from rnnrewrite.graph.values import BOOL, FLOAT, FLOAT_TYPES, INT32, INT64, Node, plain_node
from rnnrewrite.recurrence import Recurrence
from rnnrewrite.recurrence.marker import markers

_Flags: TypeAlias = Callable[[Site], Iterable[Expr]]
"""Gives the tensors of flags that are set where a node would raise."""

_IFS = ("If", "StatelessIf")
_COUNT = "broken_demands"


def enforce_demands(
    frozen: Frozen, runtime: Runtime, guards_itself: Callable[[Recurrence], bool] = lambda _: False
) -> None:
    """Also drops the control edges, and all that only they kept alive.

    A recurrent layer that `guards_itself` will be lowered to nodes that fail on inputs of no steps.
    """
    _Enforcer(runtime, _failed_checks, lambda graph: list(graph.nodes.values())).run(frozen)
    simplify(frozen.module, fold=False)
    frozen.commit()
    guarded = {(graph, node.name) for graph, node, layer in markers(frozen.module) if guards_itself(layer)}

    def unguarded_nodes(graph: Graph) -> Iterator[Node]:
        return (node for node in live_nodes(graph) if (graph, node.name) not in guarded)

    _Enforcer(runtime, lambda site: broken_demands(site, runtime), unguarded_nodes).run(frozen)


def enforce(frozen: Frozen, runtime: Runtime, flags: _Flags) -> None:
    """Has a call fail where one of these flags is set."""
    _Enforcer(runtime, flags, live_nodes).run(frozen)


def _failed_checks(site: Site) -> Iterator[Expr]:
    """Takes the author's checks out of the graph, and yields their failures."""
    graph, node = site.graph, site.node
    if node.op not in ("Assert", "CheckNumerics", "CheckNumericsV2", "EnsureShape", *_IFS):
        return
    value = site.operands[0]
    if node.op in _IFS:
        # tf.Assert puts itself in a branch, so that its message is computed only on failure.
        otherwise = graph.module.functions[node.attr["else_branch"].func.name]
        passed = dict(zip(otherwise.arguments, map(graph.source, graph.inputs(node)[1:])))
        for assertion in otherwise.find("Assert"):
            condition = otherwise.source(otherwise.inputs(assertion)[0])
            if passed.get(condition.node) == graph.source(graph.inputs(node)[0]):
                otherwise.overwrite(assertion, messages.NodeDef(op="NoOp"))
                yield op("LogicalNot", value)
    elif node.op == "Assert":
        if graph.find("Switch") and any(each.op == "Switch" for each in graph.ancestors([node.name])):
            raise RefusedError(
                f"the Assert {node.name!r} lies in TensorFlow 1 control flow, which only a SavedModel keeps"
            )
        graph.overwrite(node, messages.NodeDef(op="NoOp", input=graph.controls(node)))
        yield op("LogicalNot", value)
    else:
        if node.op == "EnsureShape":
            for axis, wanted in enumerate(node.attr["shape"].shape.dim):
                if wanted.size not in (-1, site.known_size(axis)):
                    yield op("NotEqual", ops.size(value, axis), wanted.size)
        else:
            yield op("NotEqual", value - value, 0)
        graph.overwrite(node, plain_node("Identity", *node.input, T=site.dtype()))


class _Enforcer:
    def __init__(self, runtime: Runtime, flags: _Flags, nodes: Callable[[Graph], Iterable[Node]]) -> None:
        self.runtime, self.flags, self.nodes = runtime, flags, nodes

    def run(self, frozen: Frozen) -> None:
        top = frozen.module.top
        if (count := self._count(top)) is None:
            return
        types = {name: dtype_of(top, tensor) for name, tensor in frozen.outputs.items()}
        floats = [name for name, dtype in types.items() if dtype in FLOAT_TYPES]
        emit, zero = Emitter(top, "checked"), self._zero_unless(count)
        for name in floats or types:
            tensor = frozen.outputs[name]
            value = _depending_on(zero, Leaf(tensor), types[name])
            shape = top.shape(tensor)
            frozen.outputs[name] = emit(value if shape is None else ops.shaped(value, *shape))
        frozen.commit()

    def _zero_unless(self, count: Expr) -> Expr:
        """Returns 0 for a count of 0, and otherwise raises. A GPU's gather finds 0, which gives NaN."""
        table, index = ops.constant([1], FLOAT), ops.cast(count, INT32)
        if Runtime.OPENVINO in self.runtime:  # Its gather finds 0 too, but its scatter raises.
            return ops.reshape(op("TensorScatterUpdate", table, ops.reshape(index, 1, 1), [0]))
        if self.runtime is Runtime.MICRO:  # Its GATHER aborts the process, where its GATHER_ND fails.
            return op("RealDiv", 0, op("GatherNd", table, ops.reshape(index, 1)))
        return op("RealDiv", 0, ops.gather(table, index))

    def _count(self, graph: Graph) -> Expr | None:
        """Returns how many demands a run of the graph breaks, as a float. None if it makes none."""
        counts: list[Expr | None] = []
        for node in list(self.nodes(graph)):
            for flags in self.flags(Site(graph, node)):
                counts.append(op("Sum", ops.reshape(ops.cast(flags, FLOAT), -1), 0))
            if node.op in BRANCHES:
                counts.append(self._count_in_branches(graph, node))
            elif node.op in LOOPS:
                counts.append(self._count_in_loop(graph, node))
        found = [count for count in counts if count is not None]
        return reduce(add, found) if found else None

    def _count_in_branches(self, graph: Graph, node: Node) -> Expr | None:
        branches = [graph.module.functions[name] for name in graph.module.callees_of(node)]
        counts = [self._count(branch) for branch in branches]
        if not any(counts):
            return None
        for branch, count in zip(branches, counts):
            _add_result(branch, count or ops.constant(0, FLOAT))
        return _add_output(graph, node, "Tout")

    def _count_in_loop(self, graph: Graph, node: Node) -> Expr | None:
        cond, body = (graph.module.functions[node.attr[role].func.name] for role in ("cond", "body"))
        if count := self._count(cond):
            goes_on = _depending_on(self._zero_unless(count), Leaf(cond.results[0]), BOOL)
            (result,) = cond.function.signature.output_arg
            cond.function.ret[result.name] = str(Emitter(cond, "checked")(goes_on))
        if (count := self._count(body)) is None:
            return None
        _add_argument(cond)
        _add_result(body, _add_argument(body) + count)
        start = Emitter(graph, node.name)(ops.constant(0, FLOAT))
        graph.set_inputs(node, [*graph.inputs(node), start, *graph.controls(node)])
        return _add_output(graph, node, "T")


def _depending_on(zero: Expr, value: Expr, dtype: int) -> Expr:
    if dtype == BOOL:
        return op("LogicalAnd", value, op("Equal", zero, 0))
    if dtype in (*FLOAT_TYPES, INT32, INT64):
        return value - ops.cast(zero, dtype)
    return ops.gather(ops.expand(value, 0), ops.cast(zero, INT32))


def _add_argument(graph: Graph) -> Expr:
    function, name = graph.function, graph.fresh_name(_COUNT)
    graph.arguments[name] = len(function.signature.input_arg)
    function.signature.input_arg.add(name=name, type=FLOAT)
    _append_scalar(function, "_input_shapes")
    return Leaf(Tensor(name), FLOAT)


def _add_result(graph: Graph, value: Expr) -> None:
    function = graph.function
    name = f"{_COUNT}_out_{len(function.ret)}"
    function.signature.output_arg.add(name=name, type=FLOAT)
    function.ret[name] = str(Emitter(graph, _COUNT)(op("Identity", value)))


def _add_output(graph: Graph, node: Node, types_attribute: str) -> Expr:
    types = node.attr[types_attribute].list.type
    types.append(FLOAT)
    node.ClearField("experimental_type")
    for name in ("output_shapes", "_output_shapes"):
        _append_scalar(node, name)
    return Leaf(graph.output(node, len(types) - 1), FLOAT)


def _append_scalar(holder: Node, shapes_attribute: str) -> None:
    if shapes_attribute in holder.attr and holder.attr[shapes_attribute].list.shape:
        holder.attr[shapes_attribute].list.shape.add()
