"""How a `While` walks through time: its clocks, its length, and the sequences that it reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from rnnrewrite.graph import walk
from rnnrewrite.graph.extents import Extent, extent, uncast, value_as_extent
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.layers import layer_of
from rnnrewrite.graph.module import CALLS
from rnnrewrite.graph.raising.arrays import STATED_LENGTH
from rnnrewrite.graph.trace import body_of, is_invariant
from rnnrewrite.graph.values import BOOL, FLOAT_TYPES, RESOURCE, VARIANT, Node, attribute

_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv2D", "Conv3D")


@dataclass(frozen=True)
class Sequence:
    """A tensor that the loop reads one step at a time."""

    position: int
    tensor: Tensor
    """Steps first, in the order in which they are read."""
    unstacker: Node
    is_mask: bool


@dataclass(frozen=True)
class Collected:
    """A list that only gets one item a step, in order, and is only stacked afterwards."""

    position: int
    reserve: Node
    item: Tensor
    """In the body."""
    stacks: list[Node]


@dataclass(frozen=True)
class AtLeast:
    """A number of steps that is no less than a size, or than any of the rows' lengths."""

    bound: Extent | Tensor


Limit: TypeAlias = Extent | AtLeast | None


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
        clocks = {
            at for at, start in enumerate(inputs) if graph.integers(start) == [0] and _counts(graph, node, at)
        }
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

    def collected(self) -> Iterator[Collected]:
        graph, body = self.graph, self.body
        condition = graph.module.functions[self.node.attr["cond"].func.name]
        variables = zip(graph.inputs(self.node), body.results, body.arguments, condition.arguments)
        for at, (start, result, own, tested) in enumerate(variables):
            reserve = graph.producer(start, "TensorListReserve")
            write = body.producer(result, "TensorListSetItem")
            if reserve is None or write is None or condition.readers(Tensor(tested)):
                continue
            _, index, item = body.inputs(write)
            output = graph.output(self.node, at)
            stacks = graph.readers(output)
            if (
                body.arguments.get(body.source(index).node) in self.clocks
                and [reader.name for reader in body.readers(Tensor(own))] == [write.name]
                and not body.readers(body.output(write))
                and all(stack.op == "TensorListStack" for stack in stacks)
                and output not in map(graph.source, graph.exposed())
            ):
                yield Collected(at, reserve, item, stacks)

    def growing_lists(self) -> set[int]:
        """Returns the variables that it appends to. A recurrent layer has none: it may yet be lifted."""
        writes = (self.body.producer(result, "TensorListSetItem") for result in self.body.results)
        growing = {
            at
            for at, write in enumerate(writes)
            if write is not None and attribute(write, "resize_if_index_out_of_bounds")
            # A vectorised loop prepares lists of lists, which it may never use.
            if attribute(write, "element_dtype") != VARIANT
        }
        return set() if growing and self.looks_recurrent() else growing

    def lengths_of(self, sequence: Sequence) -> set[Extent]:
        """The ways in which the graph states how many steps a sequence has."""
        measured = extent(self.graph, sequence.tensor, 0)
        return {measured, attribute(sequence.unstacker, STATED_LENGTH, measured)}

    def limits(self) -> set[Limit]:
        """Returns all that the condition holds a clock below. None stands for any other test."""
        condition = self.graph.module.functions[self.node.attr["cond"].func.name]

        def joined_tests(test: Tensor) -> list[Tensor]:
            both = condition.producer(test, "LogicalAnd")
            return [] if both is None else condition.inputs(both)

        limits: set[Limit] = set()
        for test in walk.reachable(condition.results, joined_tests):
            if (less := condition.producer(test, "Less")) is not None:
                limits |= self._limits(condition, *condition.inputs(less))
            elif not joined_tests(test):
                limits.add(None)
        return limits - {AtLeast(limit) for limit in limits if isinstance(limit, int | tuple)}

    def _limits(self, condition: Graph, clock: Tensor, bound: Tensor) -> set[Limit]:
        clock_at, bound_at = (condition.arguments.get(condition.source(t).node) for t in (clock, bound))
        if clock_at not in self.clocks:
            return {None}
        if bound_at is None:
            return {value_as_extent(condition, bound) if condition.integers(bound) else None}
        fixed = is_invariant(self.body, bound_at)
        return _bounds(self.graph, self.graph.inputs(self.node)[bound_at]) if fixed else {None}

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


def _bounds(graph: Graph, scalar: Tensor) -> set[Limit]:
    """The numbers of which a scalar is the least. dynamic_rnn stops at min(steps, max(1, max(lengths)))."""
    if (known := value_as_extent(graph, scalar)) is not None:
        return {known}
    if (least := graph.producer(scalar, "Minimum")) is not None:
        return {bound for operand in graph.inputs(least) for bound in _bounds(graph, operand)}
    raised = graph.producer(scalar, "Maximum")
    for operand in [scalar] if raised is None else graph.inputs(raised)[::-1]:
        if (longest := graph.producer(operand, "Max")) is not None:
            return {AtLeast(uncast(graph, graph.inputs(longest)[0]))}
        if raised is not None and (known := value_as_extent(graph, operand)) is not None:
            return {AtLeast(known)}
    return {None}


def _counts(graph: Graph, loop: Node, position: int) -> bool:
    """Whether each step adds 1 to a loop variable."""
    body = body_of(graph, loop)
    signature = body.function.signature
    result = Tensor.parse(body.function.ret[signature.output_arg[position].name])
    if (addition := body.producer(result, "Add", "AddV2")) is None:
        return False

    def is_one(tensor: Tensor) -> bool:
        at = body.arguments.get(tensor.node)
        if at is not None and is_invariant(body, at):
            return graph.integers(graph.inputs(loop)[at]) == [1]
        return body.integers(tensor) == [1]

    operands = [body.source(tensor) for tensor in body.inputs(addition)]
    own = Tensor(signature.input_arg[position].name)
    return any(left == own and is_one(right) for left, right in (operands, operands[::-1]))
