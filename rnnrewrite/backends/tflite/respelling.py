"""Spells a lowered signature in ops that TensorFlow's TFLite converter translates rightly."""

from rnnrewrite.backends.tflite.micro_kernels import avoid_missing_kernels, keep_nan_in_transforms
from rnnrewrite.frozen.lists import lists_of_open_sizes, lists_to_tensors
from rnnrewrite.frozen.ops.rewrites import rewrite_ops
from rnnrewrite.frozen.ops.site import Runtime
from rnnrewrite.frozen.ops.spelling_out import spell_out
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, op
from rnnrewrite.graph.inline import inline_settled_branches
from rnnrewrite.graph.pinning import pin_sizes
from rnnrewrite.graph.simplify import pass_sizes_into_functions


def respell_ops(frozen: Frozen, runtime: Runtime, *, in_integers: bool) -> None:
    if runtime is Runtime.MICRO:
        keep_nan_in_transforms(frozen)
    spell_out(frozen, runtime)
    rewrite_ops(frozen, runtime, in_integers=in_integers)
    if runtime is Runtime.MICRO:
        _settle_sizes(frozen)
    # The converter needs the shape and the number of a list's items before the loop that fills it.
    lists_to_tensors(frozen, _write_row)
    if runtime is Runtime.MICRO:
        avoid_missing_kernels(frozen)


def _settle_sizes(frozen: Frozen) -> None:
    """Fixes every size that follows from the inputs'. A list shows its sizes only once it is a tensor."""
    is_news = True
    while is_news:
        lists_to_tensors(frozen, _write_row, kept=lists_of_open_sizes(frozen))
        frozen.fold_constants(lambda _: False)
        # The sizes may not fit a branch that they rule out, so that goes before they reach it.
        if not any(map(inline_settled_branches, frozen.module.graphs)):
            pass_sizes_into_functions(frozen.module)
            is_news = pin_sizes(frozen.module)
        frozen.commit()


def _write_row(rows: Expr, index: Expr, row: Expr, rank: int) -> Expr:
    return op("XlaDynamicUpdateSlice", rows, ops.expand(row, 0), ops.vector(index, *[0] * rank))
