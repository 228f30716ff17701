"""Follows a tensor back through calls, branches and loops."""

from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from rnnrewrite.graph import walk
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.module import BRANCHES, CALLS, LOOPS, first_passed
from rnnrewrite.graph.values import Node

READ_ONLY_SIZES = ("OnesLike", "Rank", "Shape", "Size", "ZerosLike")
"""The ops that read the sizes of their operand, and none of its values."""


class Value(NamedTuple):
    graph: Graph
    tensor: Tensor

    @property
    def node(self) -> Node | None:
        """The node that computes it, or None for an argument."""
        return self.graph.nodes.get(self.tensor.node)

    @property
    def op(self) -> str:
        return "" if (node := self.node) is None else node.op

    @property
    def inputs(self) -> list["Value"]:
        node = self.node
        return [] if node is None else [Value(self.graph, tensor) for tensor in self.graph.inputs(node)]


def body_of(graph: Graph, loop: Node) -> Graph:
    return graph.module.functions[loop.attr["body"].func.name]


def is_invariant(body: Graph, position: int) -> bool:
    """Whether a loop's body hands this variable on unchanged."""
    signature = body.function.signature
    result = Tensor.parse(body.function.ret[signature.output_arg[position].name])
    return body.source(result).node == signature.input_arg[position].name


def _passed(caller: Graph, node: Node, position: int) -> Value:
    """What a node passes for an argument of its function."""
    return Value(caller, Tensor.parse(node.input[first_passed(node) + position]))


def _definitions(value: Value) -> list[Value]:
    """What an argument or the result of a call stands for."""
    graph, tensor = value
    module = graph.module
    if tensor.node in graph.arguments:
        position = graph.arguments[tensor.node]
        return [
            _passed(caller, node, position)
            for caller, node in module.callers[graph.name]
            if node.op in (*CALLS, *BRANCHES, graph.name)
            or (node.op in LOOPS and is_invariant(body_of(caller, node), position))
        ]
    node = graph.nodes[tensor.node]
    if node.op not in (*CALLS, *BRANCHES):
        return []
    callees = [module.functions[name] for name in module.callees_of(node)]
    return [Value(callee, callee.results[tensor.slot]) for callee in callees]


def origins(value: Value) -> Iterator[Value]:
    """Yields everything that may compute the value, over all callers of the functions in between."""
    for each in walk.reachable([_source(value)], lambda each: map(_source, _definitions(each))):
        python_may_pass_it = each.node is None and each.graph.name in each.graph.module.concrete_functions
        if python_may_pass_it or not _definitions(each):
            yield each


def _source(value: Value) -> Value:
    return Value(value.graph, value.graph.source(value.tensor))


def upstream(value: Value, through: Container[str] | None = None) -> Iterator[Value]:
    """Yields the origins of the value and of all that it is computed from, first inputs first.

    If `through` names ops, the search goes on past those alone.
    """

    def operands(origin: Value) -> list[Value]:
        if through is not None and origin.op not in through:
            return []
        return [each for operand in origin.inputs for each in origins(operand)]

    return walk.reachable(origins(value), operands)


class InputTracer:
    """Finds the model's inputs that a value depends on, visiting each node once over all questions.

    The search ends at the ops that it is to stop `short_of`.
    """

    def __init__(
        self,
        is_input: Callable[[Node], bool] = lambda node: node.op == "Placeholder",
        short_of: Container[str] = (),
    ) -> None:
        self._is_input, self._short_of = is_input, short_of
        self._behind: dict[Graph, dict[str, frozenset[str]]] = {}

    def inputs_behind(self, value: Value) -> frozenset[str]:
        if value.graph not in self._behind:
            self._behind[value.graph] = self._trace(value.graph)
        return self._behind[value.graph][value.tensor.node]

    def _trace(self, graph: Graph) -> dict[str, frozenset[str]]:
        callers = [at for at in graph.module.callers[graph.name] if at[1].op in (*CALLS, *BRANCHES, *LOOPS)]
        behind = {
            name: frozenset[str]().union(*(self.inputs_behind(_passed(*at, position)) for at in callers))
            for name, position in graph.arguments.items()
        }
        for node in graph.ancestors(graph.nodes, control=False):
            own = frozenset({node.name} if self._is_input(node) else ())
            operands = [] if node.op in self._short_of else graph.inputs(node)
            behind[node.name] = own.union(*(behind.get(tensor.node, ()) for tensor in operands))
        return behind
