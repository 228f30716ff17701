"""A normal form for the arithmetic of one step, in which equal cells look equal.

A value is a polynomial. Its atoms are the step's input, the carried states, products with a matrix,
bias vectors and activations. So operand order, grouping, and whether gates are split before or after a
product all vanish.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TypeAlias

from rnnrewrite.graph.expr import Expr
from rnnrewrite.recurrence import NotLiftable, UnknownSizes
from rnnrewrite.recurrence.activations import LINEAR, Activation


@dataclass(frozen=True)
class Columns:
    """A range of the last axis of something that is the same at every step."""

    source: Expr
    source_width: int
    start: int
    stop: int
    serial: int = 0
    """Numbers the sources in the order in which they are met."""
    half: int | None = None
    """Only the rows that meet the first (0) or the second (1) of two values which lie side by side."""

    @property
    def order(self) -> tuple[int, int]:
        return self.serial, self.start


@dataclass(frozen=True)
class Carried:
    position: int


@dataclass(frozen=True)
class Item:
    """This step's entry of a sequence: all of it, or a range of its columns."""

    position: int
    width: int | None
    start: int = 0
    whole: bool = True


@dataclass(frozen=True)
class Projection:
    operand: "Polynomial"
    matrix: Columns


@dataclass(frozen=True)
class Bias:
    vector: Columns


@dataclass(frozen=True)
class Activated:
    activation: Activation
    argument: "Polynomial"


Atom: TypeAlias = Carried | Item | Projection | Bias | Activated
Monomial: TypeAlias = frozenset[Atom]

_MAX_TERMS = 64


@dataclass(frozen=True)
class Polynomial:
    terms: frozenset[tuple[Monomial, float]]

    @staticmethod
    def sum(terms: Iterable[tuple[Monomial, float]]) -> "Polynomial":
        total: dict[Monomial, float] = defaultdict(float)
        for monomial, coefficient in terms:
            total[monomial] += coefficient
        if len(total) > _MAX_TERMS:
            raise NotLiftable("its arithmetic is not that of an LSTM, GRU or SimpleRNN")
        return Polynomial(frozenset(term for term in total.items() if term[1]))

    @staticmethod
    def of(*atoms: Atom) -> "Polynomial":
        """The product of the atoms. Of none, it is 1."""
        return Polynomial.sum([(frozenset(atoms), 1.0)])

    @staticmethod
    def number(value: float) -> "Polynomial":
        return Polynomial.sum([(frozenset(), value)])

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.sum([*self.terms, *other.terms])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + Polynomial.sum((monomial, -coefficient) for monomial, coefficient in other.terms)

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        pairs = [(left, right) for left in self.as_factor().terms for right in other.as_factor().terms]
        if any(left[0] & right[0] for left, right in pairs):
            raise NotLiftable("it squares a value")
        return Polynomial.sum((left[0] | right[0], left[1] * right[1]) for left, right in pairs)

    def as_factor(self) -> "Polynomial":
        """Wraps a gate without an activation, so that it stays whole in a product as other gates do."""
        is_gate = any(isinstance(atom, Projection | Bias) for atom in self.atoms())
        return Polynomial.of(Activated(LINEAR, self)) if is_gate else self

    def atoms(self) -> Iterator[Atom]:
        return (atom for monomial, _ in self.terms for atom in monomial)

    @cached_property
    def carried(self) -> frozenset[int]:
        """The loop variables that this depends on."""
        positions: set[int] = set()
        for atom in self.atoms():
            match atom:
                case Carried(position):
                    positions.add(position)
                case Projection(inner, _) | Activated(_, inner):
                    positions |= inner.carried
        return frozenset(positions)

    def width(self) -> int:
        """Its number of columns."""
        for atom in sorted(self.atoms(), key=lambda atom: isinstance(atom, Item)):
            match atom:
                case Projection(_, columns) | Bias(columns):
                    return columns.stop - columns.start
                case Activated(_, argument):
                    return argument.width()
                case Item(_, int(width)):
                    return width
                case Item():
                    raise UnknownSizes("the graph does not show how wide its input is")
        raise NotLiftable("it splits its state")

    def only_atom(self) -> Atom | None:
        atom = next(self.atoms(), None)
        return atom if atom is not None and self == Polynomial.of(atom) else None

    def columns(self, start: int, stop: int) -> "Polynomial":
        if len({Polynomial.of(atom).width() for atom in self.atoms()}) != 1:
            raise NotLiftable("it splits a value that is partly broadcast")
        return Polynomial.sum(
            (frozenset(_columns(atom, start, stop) for atom in monomial), coefficient)
            for monomial, coefficient in self.terms
        )


def substitution(old: Polynomial, new: Polynomial) -> Callable[[Polynomial], Polynomial]:
    """A function that puts `new` wherever `old` is multiplied by a matrix."""

    def in_atom(atom: Atom) -> Atom:
        if isinstance(atom, Projection):
            return Projection(new if atom.operand == old else in_polynomial(atom.operand), atom.matrix)
        return (
            Activated(atom.activation, in_polynomial(atom.argument)) if isinstance(atom, Activated) else atom
        )

    @cache
    def in_polynomial(value: Polynomial) -> Polynomial:
        return Polynomial.sum((frozenset(map(in_atom, monomial)), factor) for monomial, factor in value.terms)

    return in_polynomial


def _columns(atom: Atom, start: int, stop: int) -> Atom:
    def narrowed(columns: Columns) -> Columns:
        return replace(columns, start=columns.start + start, stop=columns.start + stop)

    match atom:
        case Projection(operand, matrix):
            return Projection(operand, narrowed(matrix))
        case Bias(vector):
            return Bias(narrowed(vector))
        case Activated(activation, argument):
            return Activated(activation, argument.columns(start, stop))
        case Item(position, _, offset):
            return Item(position, stop - start, offset + start, whole=False)
    raise NotLiftable("it splits its state")
