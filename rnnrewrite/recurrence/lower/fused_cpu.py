"""TensorFlow's fused CPU kernel for a whole LSTM. It has a gradient, but XLA cannot compile it."""

from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, op
from rnnrewrite.graph.values import DOUBLE, INT64
from rnnrewrite.recurrence import Cell, Kind, Recurrence, Result
from rnnrewrite.recurrence.lower.adapters import forward_only, in_single_precision
from rnnrewrite.recurrence.lower.packing import Packing
from rnnrewrite.recurrence.lower.plain import lower_to_loop

_MOST_UNITS = 384
"""In wider cells the matrix products outweigh the overhead that fusing saves."""


def pays_to_fuse(cell: Cell, dtype: int) -> bool:
    return cell == Cell(Kind.LSTM, cell.units) and cell.units <= _MOST_UNITS and dtype != DOUBLE


def lower_for_cpu(recurrence: Recurrence) -> Result:
    return (_block_lstm if pays_to_fuse(recurrence.cell, recurrence.dtype) else lower_to_loop)(recurrence)


@in_single_precision
@forward_only
def _block_lstm(recurrence: Recurrence) -> Result:
    weights, units, (h, c) = recurrence.weights, recurrence.cell.units, recurrence.initial
    packing = None if recurrence.mask is None else Packing(recurrence)
    longest = recurrence.steps if packing is None else op("Maximum", op("Max", packing.lengths, 0), 0)
    no_peephole = ops.full([units], 0, recurrence.dtype)

    def reordered(gates: Expr, axis: int) -> Expr:
        i, f, g, o = ops.split(gates, 4, axis)
        return ops.concat([i, g, f, o], axis)

    # BlockLSTMV2 takes our gate order as it is, but TensorFlow computes its gradient wrongly.
    kernel = op(
        "BlockLSTM",
        ops.cast(longest, INT64),
        recurrence.inputs if packing is None else packing.inputs,
        c,
        h,
        reordered(ops.concat([weights.kernel, weights.recurrent_kernel], 0), 1),
        *[no_peephole] * 3,
        reordered(weights.bias, 0),
        forget_bias=0.0,
        cell_clip=-1.0,
    )
    every_c, every_h = kernel[1], kernel[6]
    if packing is None:
        return Result(every_h, tuple(ops.gather(every, recurrence.steps - 1) for every in (every_h, every_c)))
    return Result(
        packing.outputs(every_h), (packing.final(h, every_h, units), packing.final(c, every_c, units))
    )
