"""TensorFlow's fused CPU kernel for a whole LSTM. It has a gradient, but XLA cannot compile it."""

from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, op
from rnnrewrite.graph.values import INT64
from rnnrewrite.recurrence import Recurrence, Result
from rnnrewrite.recurrence.lower.adapters import forward_only, in_single_precision
from rnnrewrite.recurrence.lower.packing import Packing

_GATE_ORDER = [0, 2, 1, 3]
"""It swaps two gates, so it also says where each of ours goes."""


@in_single_precision
@forward_only
def lower_to_block_lstm(recurrence: Recurrence) -> Result:
    weights, units, (h, c) = recurrence.weights, recurrence.cell.units, recurrence.initial
    packing = None if recurrence.mask is None else Packing(recurrence)
    longest = recurrence.steps if packing is None else packing.steps
    no_peephole = ops.full([units], 0, recurrence.dtype)

    # BlockLSTMV2 takes our gate order as it is, but TensorFlow computes its gradient wrongly.
    kernel = op(
        "BlockLSTM",
        ops.cast(longest, INT64),
        recurrence.inputs if packing is None else packing.packed(recurrence.inputs),
        c,
        h,
        _joined_kernels(recurrence),
        *[no_peephole] * 3,
        ops.reshape(ops.gather(ops.reshape(weights.bias, 4, units), _GATE_ORDER), -1),
        forget_bias=0.0,
        cell_clip=-1.0,
    )
    every_c, every_h = kernel[1], kernel[6]
    if packing is None:
        return Result(every_h, tuple(ops.gather(every, recurrence.steps - 1) for every in (every_h, every_c)))
    return Result(
        packing.outputs(every_h), (packing.final(h, every_h, units), packing.final(c, every_c, units))
    )


def _joined_kernels(recurrence: Recurrence) -> Expr:
    """Stacks both kernels, in the op's order of gates. The weights are variables, so every call does this.

    A stitch copies them once, and on one thread. Concatenating and gathering took as long as five steps.
    """
    weights, units = recurrence.weights, recurrence.cell.units
    features = recurrence.features or ops.size(weights.kernel, 0)
    rows = ops.indices(features), ops.indices(units) + features
    places = (ops.expand(each, 1) * 4 + _GATE_ORDER for each in rows)
    gates = (ops.reshape(each, -1, 4, units) for each in (weights.kernel, weights.recurrent_kernel))
    return ops.reshape(op("DynamicStitch", *places, *gates), -1, 4 * units)
