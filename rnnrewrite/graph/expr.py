"""Computations that are not in a graph yet.

Lifters and lowerings describe tensors as expressions. Building one is free and needs no TensorFlow;
`emit` turns into nodes only those that end up being used.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rnnrewrite.graph.graph import Tensor
from rnnrewrite.graph.values import Shape

Operand: TypeAlias = "Expr | int | float | Sequence[int]"


class Expr:
    """A tensor that can be computed. Expressions are compared by identity."""

    parameters: frozenset["Parameter"] = frozenset()
    """The parameters of enclosing loops and branches that this depends on."""

    def __add__(self, other: Operand) -> "Expr":
        return op("AddV2", self, other)

    def __radd__(self, other: Operand) -> "Expr":
        return op("AddV2", other, self)

    def __sub__(self, other: Operand) -> "Expr":
        return op("Sub", self, other)

    def __rsub__(self, other: Operand) -> "Expr":
        return op("Sub", other, self)

    def __mul__(self, other: Operand) -> "Expr":
        return op("Mul", self, other)

    def __rmul__(self, other: Operand) -> "Expr":
        return op("Mul", other, self)

    def __matmul__(self, other: "Expr") -> "Expr":
        return op("MatMul", self, other)


@dataclass(eq=False)
class Leaf(Expr):
    """A tensor that the graph already has."""

    tensor: Tensor
    dtype: int | None = None
    """Looked up if not given, which fails for the outputs of custom ops."""


@dataclass(eq=False)
class Constant(Expr):
    value: NDArray[Any]
    adaptable: bool = False
    """A Python number, which takes the type of the operands beside it."""


@dataclass(eq=False)
class Parameter(Expr):
    shape: Shape | None = None

    def __post_init__(self) -> None:
        self.parameters = frozenset({self})


@dataclass(eq=False)
class Operation(Expr):
    """One node. It stands for its first output; index it for the others."""

    op: str
    inputs: tuple[Expr, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Those that follow from the inputs (`T`, `N`) are filled in. A value may be an AttrValue."""

    def __post_init__(self) -> None:
        self.parameters = frozenset().union(*(item.parameters for item in self.inputs))

    def __getitem__(self, position: int) -> Expr:
        return Output(self, position)


@dataclass(eq=False)
class Output(Expr):
    operation: Operation
    position: int

    def __post_init__(self) -> None:
        self.parameters = self.operation.parameters


@dataclass(frozen=True)
class Block:
    """The body of a loop or a branch. Whatever depends on none of its parameters is computed outside."""

    own: tuple[Parameter, ...]
    results: tuple[Expr, ...]

    @property
    def parameters(self) -> frozenset[Parameter]:
        return frozenset().union(*(result.parameters for result in self.results)) - set(self.own)


@dataclass(eq=False)
class ControlFlow(Operation):
    blocks: Mapping[str, Block] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parameters = self.parameters.union(*(block.parameters for block in self.blocks.values()))


def expr(operand: Operand) -> Expr:
    if isinstance(operand, Expr):
        return operand
    value = np.asarray(operand)
    return Constant(value.astype(np.int32) if value.dtype.kind == "i" else value, adaptable=True)


def op(name: str, *inputs: Operand, **attrs: Any) -> Operation:
    return Operation(name, tuple(map(expr, inputs)), attrs)


def loop(
    steps: Expr,
    initial: Sequence[tuple[Expr, Shape | None]],
    step: Callable[[Expr, list[Expr]], Sequence[Expr]],
    **attrs: Any,
) -> list[Expr]:
    """Runs `step(index, carried)` `steps` times from the initial values, each given with its shape."""
    # TensorFlow's gradient expects a counter and the most iterations in the first two places.
    counter, limit = Parameter(()), Parameter(())
    carried = [Parameter(shape) for _, shape in initial]
    own = (counter, limit, *carried)
    blocks = {
        "cond": Block(own, (op("Less", counter, limit),)),
        "body": Block(own, (counter + 1, limit, *step(counter, list(carried)))),
    }
    node = ControlFlow("StatelessWhile", (expr(0), steps, *(value for value, _ in initial)), attrs, blocks)
    return [node[2 + position] for position in range(len(carried))]


def branch(
    condition: Expr,
    operands: Sequence[tuple[Expr, Shape | None]],
    then: Callable[..., Sequence[Expr]],
    otherwise: Callable[..., Sequence[Expr]],
    **attrs: Any,
) -> list[Expr]:
    """Calls `then` or `otherwise` on the operands, each given with its shape."""
    own = tuple(Parameter(shape) for _, shape in operands)
    blocks = {"then_branch": Block(own, tuple(then(*own))), "else_branch": Block(own, tuple(otherwise(*own)))}
    node = ControlFlow("StatelessIf", (condition, *(value for value, _ in operands)), attrs, blocks)
    return [node[position] for position in range(len(blocks["then_branch"].results))]
