"""How a `While` walks through time: its clocks, its length, and the sequences that it reads."""

from dataclasses import dataclass

from rnnrewrite.graph.extents import Extent, value_as_extent
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.layers import layer_of
from rnnrewrite.graph.module import CALLS
from rnnrewrite.graph.trace import body_of, is_invariant
from rnnrewrite.graph.values import BOOL, FLOAT_TYPES, RESOURCE, Node

_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv2D", "Conv3D")


@dataclass(frozen=True)
class Sequence:
    """A tensor that the loop reads one step at a time."""

    position: int
    tensor: Tensor
    """Steps first, in the order in which they are read."""
    unstacker: Node
    is_mask: bool


@dataclass(frozen=True, eq=False)
class Stepping:
    graph: Graph
    node: Node
    body: Graph
    clocks: set[int]
    """The variables that count from 0 in steps of 1."""
    sequences: dict[int, Sequence]

    @staticmethod
    def of(graph: Graph, node: Node) -> "Stepping":
        body, inputs = body_of(graph, node), graph.inputs(node)
        clocks = {at for at, start in enumerate(inputs) if _counts(body, at) and graph.integers(start) == [0]}
        sequences = {}
        for read in body.find("TensorListGetItem"):
            at, index = (body.arguments.get(body.source(tensor).node) for tensor in body.inputs(read)[:2])
            if at is None or index not in clocks or not is_invariant(body, at):
                continue
            if (unstacker := graph.producer(inputs[at], "TensorListFromTensor")) is not None:
                is_mask = unstacker.attr["element_dtype"].type == BOOL
                sequences[at] = Sequence(at, graph.inputs(unstacker)[0], unstacker, is_mask)
        return Stepping(graph, node, body, clocks, sequences)

    def layer(self) -> str:
        body, inputs = self.body, self.graph.inputs(self.node)
        types = self.node.attr["T"].list.type
        weights = [
            inputs[at]
            for at in reversed(range(len(inputs)))
            if types[at] in (*FLOAT_TYPES, RESOURCE)
            and is_invariant(body, at)
            and self.graph.producer(inputs[at], "Fill", "ZerosLike") is None
        ]
        return layer_of(self.graph, self.node, *weights)

    def limits(self) -> set[Extent | None]:
        """All that the condition holds a clock below. None stands for any other test."""
        condition = self.graph.module.functions[self.node.attr["cond"].func.name]
        limits: set[Extent | None] = set()
        pending = condition.results
        while pending:
            test = condition.producer(pending.pop(), "Less", "LogicalAnd")
            if test is not None and test.op == "LogicalAnd":
                pending += condition.inputs(test)
            else:
                limits.add(None if test is None else self._limit(condition, *condition.inputs(test)))
        return limits

    def _limit(self, condition: Graph, clock: Tensor, bound: Tensor) -> Extent | None:
        clock_at, bound_at = (condition.arguments.get(condition.source(t).node) for t in (clock, bound))
        if clock_at not in self.clocks:
            return None
        if bound_at is None:
            return value_as_extent(condition, bound) if condition.integers(bound) else None
        fixed = is_invariant(self.body, bound_at)
        return value_as_extent(self.graph, self.graph.inputs(self.node)[bound_at]) if fixed else None

    def looks_recurrent(self) -> bool:
        """Whether it reads a sequence and feeds some state back through a matrix product."""
        body = self.body
        if all(sequence.is_mask for sequence in self.sequences.values()):
            return False
        varying = {name for name, at in body.arguments.items() if not is_invariant(body, at)}
        states = {
            name
            for name in varying
            if body.function.signature.input_arg[body.arguments[name]].type in FLOAT_TYPES
        }
        products = [node.name for node in body.find(*_PRODUCTS, *CALLS)]
        feeding = body.ancestors(products, control=False)
        return any(tensor.node in states for node in feeding for tensor in body.inputs(node))


def _counts(body: Graph, position: int) -> bool:
    signature = body.function.signature
    result = Tensor.parse(body.function.ret[signature.output_arg[position].name])
    if (addition := body.producer(result, "Add", "AddV2")) is None:
        return False
    operands = [body.source(tensor) for tensor in body.inputs(addition)]
    own = Tensor(signature.input_arg[position].name)
    return any(left == own and body.integers(right) == [1] for left, right in (operands, operands[::-1]))
