"""Tells a mask that the caller states from one that the model reads off its data.

They differ where a backward layer gets a mask with too many steps. A stated one is cut at its end, since
its first flag is the first step's. The other kind is too long on every call, so the model has learnt with
what Keras's loop makes of it: that reverses the whole mask, and so reads its last flags.
"""

from collections.abc import Callable, Container, Iterable

from rnnrewrite.graph.trace import Value, upstream

_PASSING_ON = "Cast ExpandDims Identity LogicalAnd LogicalNot LogicalOr ReverseV2 Squeeze Transpose".split()
_COMPARING = "Greater GreaterEqual Less LessEqual".split()


def is_stated(mask: Value) -> bool:
    return ops_show_stated(lambda through: (each.op for each in upstream(mask, through)))


def ops_show_stated(ops_behind: Callable[[Container[str]], Iterable[str]]) -> bool:
    """Whether a mask is an input, or compares lengths with a range, as `sequence_mask` does.

    `ops_behind` lists the ops that a search from the mask meets, if it goes on past the given ones alone.
    """
    return "Placeholder" in ops_behind(_PASSING_ON) or "Range" in ops_behind(_PASSING_ON + _COMPARING)
