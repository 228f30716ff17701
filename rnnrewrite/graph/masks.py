"""Tells a mask that is read off its sequence's own data from one that has an input of its own."""

from collections.abc import Iterator

from rnnrewrite.graph import walk
from rnnrewrite.graph.emit import dtype_of
from rnnrewrite.graph.trace import READ_ONLY_SIZES, Value, origins
from rnnrewrite.graph.values import BOOL


def is_read_off(mask: Value, sequence: Value) -> bool:
    """Whether the values of one input go into both. A mask on an earlier layer is no part of a sequence."""
    behind_the_mask = set(_inputs_behind(mask, through_flags=True))
    return not behind_the_mask.isdisjoint(_inputs_behind(sequence, through_flags=False))


def _inputs_behind(value: Value, *, through_flags: bool) -> Iterator[Value]:
    """Yields placeholders, and the arguments of functions that Python may call."""

    def operands(origin: Value) -> list[Value]:
        read = [] if origin.op in READ_ONLY_SIZES else origin.inputs
        followed = (each for each in read if through_flags or dtype_of(*each) != BOOL)
        return [source for each in followed for source in origins(each)]

    return (each for each in walk.reachable(origins(value), operands) if each.op in ("", "Placeholder"))
