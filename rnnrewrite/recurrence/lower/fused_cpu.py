"""TensorFlow's fused CPU kernel for a whole LSTM. It has a gradient, but XLA cannot compile it."""

from collections.abc import Callable
from dataclasses import replace

from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, branch, loop, op
from rnnrewrite.graph.values import DOUBLE, INT64, Shape
from rnnrewrite.recurrence import Cell, Kind, Lowering, Recurrence, Result, Weights
from rnnrewrite.recurrence.lower.adapters import forward_only, in_single_precision
from rnnrewrite.recurrence.lower.packing import Packing
from rnnrewrite.recurrence.lower.plain import lower_to_loop

_MOST_UNITS = 384
"""In wider cells the matrix products outweigh the overhead that fusing saves."""

_MOST_VALUES = 2048
"""Rows times units. Beyond it the kernel spreads every small step over threads, and slows down."""


def _most_rows(cell: Cell) -> int:
    return _MOST_VALUES // cell.units


def pays_to_fuse(cell: Cell, dtype: int) -> bool:
    return cell == Cell(Kind.LSTM, cell.units) and cell.units <= _MOST_UNITS and dtype != DOUBLE


def lower_for_cpu(recurrence: Recurrence) -> Result:
    if not pays_to_fuse(recurrence.cell, recurrence.dtype):
        return lower_to_loop(recurrence)
    cell, weights = recurrence.cell, recurrence.weights
    operands: list[tuple[Expr, Shape | None]] = [
        (recurrence.inputs, (None, None, None)),
        (weights.kernel, (None, cell.width)),
        (weights.recurrent_kernel, (cell.units, cell.width)),
        (weights.bias, (cell.width,)),
        *((state, (None, cell.units)) for state in recurrence.initial),
        *([] if recurrence.mask is None else [(recurrence.mask, (None, None))]),
    ]

    def using(lower: Lowering) -> Callable[..., list[Expr]]:
        def run(
            x: Expr, kernel: Expr, recurrent: Expr, bias: Expr, h: Expr, c: Expr, mask: Expr | None = None
        ) -> list[Expr]:
            result = lower(
                replace(
                    recurrence, inputs=x, weights=Weights(kernel, recurrent, bias), initial=(h, c), mask=mask
                )
            )
            return [result.outputs, *result.final]

        return run

    is_small = op("LessEqual", recurrence.batch, _most_rows(cell))
    outputs, *final = branch(
        is_small, operands, using(_block_lstm), using(_in_slices), _lower_using_switch_merge=True
    )
    return Result(outputs, tuple(final))


def _in_slices(recurrence: Recurrence) -> Result:
    """Runs the kernel on equal slices of the batch, which TensorFlow runs side by side."""
    batch, units, dtype = recurrence.batch, recurrence.cell.units, recurrence.dtype
    count = op("FloorDiv", batch - 1, _most_rows(recurrence.cell)) + 1
    rows = op("FloorDiv", batch - 1, count) + 1
    shapes = [ops.vector(recurrence.steps, rows, units), *[ops.vector(rows, units)] * 2]

    def body(index: Expr, lists: list[Expr]) -> list[Expr]:
        # The last slice is filled up with copies of the last row.
        chosen = op("Minimum", index * rows + ops.indices(rows), batch - 1)
        result = _block_lstm(
            replace(
                recurrence,
                inputs=op("GatherV2", recurrence.inputs, chosen, 1),
                initial=tuple(ops.gather(state, chosen) for state in recurrence.initial),
                mask=recurrence.mask and op("GatherV2", recurrence.mask, chosen, 1),
            )
        )
        items = [result.outputs, *result.final]
        return [op("TensorListSetItem", collected, index, item) for collected, item in zip(lists, items)]

    empty = [(op("TensorListReserve", shape, count, element_dtype=dtype), ()) for shape in shapes]
    lists = loop(count, empty, body, _lower_using_switch_merge=True)
    outputs, *final = (op("TensorListStack", *pair, element_dtype=dtype) for pair in zip(lists, shapes))
    sequence = ops.reshape(ops.transpose(outputs, 1, 0, 2, 3), recurrence.steps, count * rows, units)
    states = (ops.part(ops.reshape(state, -1, units), 0, 0, batch, rank=2) for state in final)
    return Result(ops.part(sequence, 1, 0, batch, rank=3), tuple(states))


@in_single_precision
@forward_only
def _block_lstm(recurrence: Recurrence) -> Result:
    weights, units, (h, c) = recurrence.weights, recurrence.cell.units, recurrence.initial
    packing = None if recurrence.mask is None else Packing(recurrence)
    longest = recurrence.steps if packing is None else op("Maximum", op("Max", packing.lengths, 0), 0)
    no_peephole = ops.full([units], 0, recurrence.dtype)

    def reordered(gates_last: Expr) -> Expr:
        return op("GatherV2", ops.reshape(gates_last, -1, 4, units), [0, 2, 1, 3], 1)

    # BlockLSTMV2 takes our gate order as it is, but TensorFlow computes its gradient wrongly.
    kernel = op(
        "BlockLSTM",
        ops.cast(longest, INT64),
        recurrence.inputs if packing is None else packing.inputs,
        c,
        h,
        ops.reshape(reordered(ops.concat([weights.kernel, weights.recurrent_kernel], 0)), -1, 4 * units),
        *[no_peephole] * 3,
        ops.reshape(reordered(weights.bias), -1),
        forget_bias=0.0,
        cell_clip=-1.0,
    )
    every_c, every_h = kernel[1], kernel[6]
    if packing is None:
        return Result(every_h, tuple(ops.gather(every, recurrence.steps - 1) for every in (every_h, every_c)))
    return Result(
        packing.outputs(every_h), (packing.final(h, every_h, units), packing.final(c, every_c, units))
    )
