"""Loops of plain ops that take a block of steps a turn, since TensorFlow's time goes on dispatching ops.

A plain loop runs the steps that fill no block, and a second loop the blocks. All that is not the plain
loop is marked as a shortcut. With those left out it runs every step, and can be lifted again.
"""

from collections.abc import Callable, Sequence
from functools import partial

from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, loop, op
from rnnrewrite.graph.shortcuts import SHORTCUT
from rnnrewrite.graph.values import INT32
from rnnrewrite.recurrence import Recurrence, Result
from rnnrewrite.recurrence.lower.adapters import forward_only, in_single_precision
from rnnrewrite.recurrence.lower.plain import (
    as_loop_variables,
    lower_to_loop,
    step_by_step,
    with_zeros_where_masked,
)
from rnnrewrite.recurrence.lower.step import held, projected, step

BLOCK = 16

_BLOCKS_AHEAD = 4
"""How many blocks' products with the input kernel may be ready. More would push each other from the cache."""


def lower_to_blocks(recurrence: Recurrence, **attrs: bool) -> Result:
    """`attrs` are set on both loops, and on every shortcut."""
    if recurrence.length is not None and recurrence.length < BLOCK:
        return lower_to_loop(recurrence, **attrs)
    return in_single_precision(forward_only(partial(_two_loops, attrs=attrs)))(recurrence)


def _two_loops(recurrence: Recurrence, attrs: dict[str, bool]) -> Result:
    marks = attrs | {SHORTCUT: True}
    odd = op("FloorMod", recurrence.steps, BLOCK, **marks)

    def odd_steps_of(sequence: Expr) -> Expr:
        # One to spare, since XLA refuses to compile a read from an empty list.
        return op("StridedSlice", sequence, [0], ops.vector(odd + 1), [1], **marks)

    head = step_by_step(recurrence, odd, odd_steps_of, **attrs)
    tail = _blocks(recurrence, odd, head.final, marks)
    joined = op("ConcatV2", head.outputs, tail.outputs, 0, **marks)
    return with_zeros_where_masked(recurrence, Result(joined, tail.final))


def _blocks(recurrence: Recurrence, start: Expr, initial: Sequence[Expr], attrs: dict[str, bool]) -> Result:
    """Runs the steps from `start` on."""
    dtype, width = recurrence.dtype, recurrence.cell.state_widths[0]
    count = op("FloorDiv", recurrence.steps, BLOCK)
    inputs = ops.shaped(recurrence.inputs, None, None, None)
    valid = recurrence.mask and ops.shaped(recurrence.valid, None, None)

    def body(index: Expr, carried: list[Expr]) -> list[Expr]:
        collected, times, *states = carried
        block = ops.gather(inputs, times)
        rows = projected(recurrence, ops.reshape(block, -1, recurrence.features or ops.size(block, 2)))
        flags = op("Unpack", ops.gather(valid, times), num=BLOCK) if valid else None
        outputs = []
        for at, advance in enumerate(_steps(recurrence, rows)):
            states = held(flags[at] if flags else None, advance(states), states)
            outputs.append(states[0])
        return [op("TensorListSetItem", collected, index, op("Pack", *outputs)), times + BLOCK, *states]

    shape = ops.vector(BLOCK, recurrence.batch, width)
    empty = op("TensorListReserve", shape, count, element_dtype=dtype)
    collected, _, *final = loop(
        count,
        [(empty, ()), (start + range(BLOCK), (BLOCK,)), *as_loop_variables(recurrence, initial)],
        body,
        parallel_iterations=_BLOCKS_AHEAD,
        _lower_using_switch_merge=True,
        **attrs,
    )
    stacked = op("TensorListStack", collected, shape, element_dtype=dtype)
    return Result(ops.reshape(stacked, -1, recurrence.batch, width), tuple(final))


def _steps(recurrence: Recurrence, rows: Expr) -> list[Callable[[list[Expr]], list[Expr]]]:
    """Returns each step of a block, as a function of the states."""
    cell, weights = recurrence.cell, recurrence.weights
    if weights.recurrent_bias is None:
        return [partial(step, recurrence, x) for x in ops.split(rows, BLOCK, 0)]

    # With the recurrent bias in the place of x_n, one sum serves all three gates of this GRU.
    def gru_step(addend: Expr, x_n: Expr, states: list[Expr]) -> list[Expr]:
        (h,) = states
        z, r, q = ops.split(addend + h @ ops.shaped(weights.recurrent_kernel, cell.units, cell.width), 3, 1)
        n = cell.candidate(x_n + cell.gate(r) * q)
        return [n + cell.gate(z) * (h - n)]

    x = op("SplitV", rows, [2 * cell.units, cell.units], 1, num_split=2)
    bias = op("Pad", weights.recurrent_bias, ops.constant([[2 * cell.units, 0]], INT32))
    addends = op("BiasAdd", op("Pad", x[0], ops.constant([[0, 0], [0, cell.units]], INT32)), bias)
    return [partial(gru_step, *pair) for pair in zip(ops.split(addends, BLOCK, 0), ops.split(x[1], BLOCK, 0))]
