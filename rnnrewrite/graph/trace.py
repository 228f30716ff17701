"""Follows a tensor back through calls, branches and loops."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.module import BRANCHES, CALLS, LOOPS
from rnnrewrite.graph.values import Node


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
    return Value(caller, Tensor.parse(node.input[position + (node.op in BRANCHES)]))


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
    """Everything that may compute the value, over all callers of the functions in between."""
    pending, seen = [value], set()
    while pending:
        graph, tensor = pending.pop()
        if (value := Value(graph, graph.source(tensor))) not in seen:
            seen.add(value)
            pending += reversed(definitions := _definitions(value))
            python_may_pass_it = value.node is None and graph.name in graph.module.concrete_functions
            if python_may_pass_it or not definitions:
                yield value


def upstream(value: Value) -> Iterator[Value]:
    """The origins of the value and of all that it is computed from, first inputs first."""
    pending, seen = [value], set()
    while pending:
        for origin in origins(pending.pop()):
            if origin not in seen:
                seen.add(origin)
                yield origin
                pending += reversed(origin.inputs)


class InputTracer:
    """Finds the model's inputs that a value depends on, visiting each node once over all questions."""

    def __init__(self, is_input: Callable[[Node], bool] = lambda node: node.op == "Placeholder") -> None:
        self._is_input = is_input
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
            behind[node.name] = own.union(*(behind.get(tensor.node, ()) for tensor in graph.inputs(node)))
        return behind
