"""The one value that every recurrent layer is lifted to, and that every target lowers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from enum import Enum
from functools import cached_property
from typing import Any, TypeAlias

from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr
from rnnrewrite.graph.values import BOOL, Node
from rnnrewrite.recurrence.activations import SIGMOID, TANH, Activation


class Kind(str, Enum):
    """The family of a cell. With a = x·W + b and q = h·R, gates in the order in which the weights hold them:

    LSTM  i f g o   c' = f c + i g,  h' = o squash(c')
    GRU   z r n     h' = z h + (1 - z) n,  n = candidate(a + r (q + recurrent bias)) if `reset_after`,
                    and otherwise candidate(a + (r h)·R)
    RNN   h         h' = candidate(a + q)
    """

    LSTM = "LSTM"
    GRU = "GRU"
    RNN = "RNN"

    @property
    def gates(self) -> int:
        return {Kind.LSTM: 4, Kind.GRU: 3, Kind.RNN: 1}[self]


@dataclass(frozen=True)
class Cell:
    kind: Kind
    units: int
    gate: Activation = SIGMOID
    candidate: Activation = TANH
    squash: Activation = TANH
    reset_after: bool = False
    projected_units: int | None = None
    peepholes: bool = False
    """An LSTM's i and f also see c, and its o sees c'."""
    clip: float | None = None
    """An LSTM's c' is held within this distance of zero."""

    @property
    def width(self) -> int:
        """The width of all gates side by side."""
        return self.kind.gates * self.units

    @property
    def state_widths(self) -> tuple[int, ...]:
        """The width of h, which is also the output, and for an LSTM of c."""
        return (self.projected_units or self.units, self.units) if self.kind is Kind.LSTM else (self.units,)

    @property
    def activations(self) -> tuple[Activation, ...]:
        if self.kind is Kind.RNN:
            return (self.candidate,)
        return (self.gate, self.candidate, *([self.squash] if self.kind is Kind.LSTM else []))


@dataclass(frozen=True)
class Weights:
    kernel: Expr
    """[features, width]"""
    recurrent_kernel: Expr
    """[width of h, width]"""
    bias: Expr
    """[width]"""
    recurrent_bias: Expr | None = None
    """[units], inside the product with r. Only a GRU with `reset_after` has it."""
    projection: Expr | None = None
    """[units, projected units]"""
    peepholes: Expr | None = None
    """[3 * units], for i, f and o"""


@dataclass(frozen=True)
class Recurrence:
    layer: str
    cell: Cell
    weights: Weights
    dtype: int
    inputs: Expr
    """[steps, batch, features]"""
    initial: tuple[Expr, ...]
    """[batch, width] each"""
    mask: Expr | None = None
    """[any number of steps, batch]. A masked step leaves the state as it is."""
    backward: bool = False
    """Runs from the last step to the first. Outputs stay in the order of the inputs."""
    emits_state: bool = False
    """A masked step emits the state that it holds, instead of zeros."""
    right_padded: bool = False
    """The graph proves that in each row the masked steps come last."""
    starts_from_constants: bool = False
    """The graph proves that no input reaches the initial states."""
    starts_from_zeros: bool = False
    """The graph proves that the initial states are zeros."""
    final_c_is_read: bool = True
    """False where the graph proves that nothing reads a final c, which may then be anything."""
    features: int | None = None
    """The width of the inputs, where the graph shows it."""
    length: int | None = None
    """The number of steps, where the graph shows it. Only the choice among lowerings rests on it."""
    first_inputs: Expr | None = None
    """The inputs of the lowest layer in its stack. Layers that measure those share their work on the mask."""

    @cached_property
    def steps(self) -> Expr:
        return ops.size(self.inputs, 0)

    @cached_property
    def batch(self) -> Expr:
        return ops.size(self.inputs, 1)

    @cached_property
    def valid(self) -> Expr:
        """The mask, with as many steps as the inputs."""
        assert self.mask is not None
        return fit_mask(self.mask, self.steps, self.batch)

    @property
    def operands(self) -> dict[str, Expr]:
        """All its tensors by name. The initial states, h and c, come last."""
        named = (
            vars(self.weights) | {"inputs": self.inputs, "mask": self.mask} | dict(zip("hc", self.initial))
        )
        return {name: value for name, value in named.items() if value is not None}

    def on(self, operands: Mapping[str, Expr]) -> "Recurrence":
        """The same recurrence on other tensors."""
        return replace(self, **tensor_fields(operands))


def tensor_fields(operands: Mapping[str, Expr]) -> dict[str, Any]:
    """The fields of a `Recurrence` that has these `operands`."""
    return {
        "weights": Weights(**{f.name: operands[f.name] for f in fields(Weights) if f.name in operands}),
        "inputs": operands["inputs"],
        "initial": tuple(operands[name] for name in "hc" if name in operands),
        "mask": operands.get("mask"),
    }


FITS_MASK = "_rnnrewrite_fits_mask"
"""An attribute of the Slice with which `fit_mask` ends."""


def fit_mask(mask: Expr, steps: Expr, *other_sizes: ops.Size) -> Expr:
    """Cuts a time-major mask to `steps`, or extends it with masked steps."""
    extended = ops.concat([mask, ops.full([steps, *other_sizes], False, BOOL)], 0)
    return ops.part(extended, 0, 0, steps, rank=1 + len(other_sizes), **{FITS_MASK: True})


@dataclass(frozen=True)
class Result:
    outputs: Expr
    """[steps, batch, width of h]"""
    final: tuple[Expr, ...]

    @property
    def tensors(self) -> list[Expr]:
        return [self.outputs, *self.final]


Lowering: TypeAlias = Callable[[Recurrence], Result]

Rewiring: TypeAlias = list[tuple[Node, Mapping[int, Expr]]]
"""New definitions for outputs of nodes, by position."""


@dataclass(frozen=True)
class Lifted:
    """A piece of a graph, understood as one or more recurrences."""

    cell: Cell
    dtype: int
    features: int | None
    length: int | None
    rewire: Callable[[Lowering], Rewiring]
    is_plain_loop: bool = False
    """It is one cell in a loop already, so lowering it to another loop would gain nothing."""


class NotLiftable(Exception):
    """A piece of a graph is no recurrence that can be lifted. The message says why, in the user's terms."""


class UnknownSizes(NotLiftable):
    """It may be liftable, but the graph does not show the sizes that this depends on."""
