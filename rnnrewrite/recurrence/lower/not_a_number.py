"""Gives a kernel that turns a NaN into a number the NaNs that the cell's equations give.

One NaN among a step's gates reaches every unit of every later step. So it is enough to know, for each row,
the first step that has one. A witness shows it: a sum of magnitudes, which is NaN once any of them is.
"""

from dataclasses import replace

from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, op
from rnnrewrite.graph.values import FLOAT
from rnnrewrite.recurrence import Cell, Kind, Lowering, Recurrence, Result
from rnnrewrite.recurrence.lower.adapters import adapter

_SATURATING = ("hard_sigmoid", "hard_tanh", "relu6", "sigmoid", "tanh")
_WIDEST = 1 << 20
"""The width that is assumed where the graph does not show it."""
_NARROW = 8
"""With so few gates, two infinities may well cancel in none, and the product itself is cheap."""
_SCALE = 2.0**-20
"""Keeps a sum of finite values finite."""
_OVERFLOW = 1e30
"""Kernels hold a value that overflows at this size or above."""


@adapter
def keeping_nan(recurrence: Recurrence, lower: Lowering) -> Result:
    """Takes a layer in float32."""
    result, cell, weights = lower(recurrence), recurrence.cell, recurrence.weights
    steps = _witness(cell, recurrence.inputs, weights.kernel, recurrence.features)
    if not saturates(cell):
        largest = op("Max", op("Abs", result.outputs), -1, keep_dims=True)
        steps = ops.select(op("Less", largest, _OVERFLOW), steps, float("nan"))
    steps = _zero_or_nan(steps)
    if not recurrence.starts_from_constants:
        # Not added to the sum itself: OpenVINO fuses a constant vector into a reduction along the wrong axis.
        steps = steps + _zero_or_nan(_witness_of_states(recurrence))
    valid = recurrence.mask and ops.expand(recurrence.valid, 2)
    if valid:
        steps = ops.select(valid, steps, 0)
    so_far: Expr = op("Cumsum", steps, 0, reverse=recurrence.backward)
    if valid and not recurrence.emits_state:
        so_far = ops.select(valid, so_far, 0)
    at_the_end = op("Sum", steps, 0)
    return Result(result.outputs + so_far, tuple(state + at_the_end for state in result.final))


@adapter
def without_infinities(recurrence: Recurrence, lower: Lowering) -> Result:
    """Makes a NaN of each infinity that the cell would not saturate, for kernels that would clamp it."""

    def finite_or_nan(values: Expr) -> Expr:
        return ops.select(op("Less", op("Abs", values), _OVERFLOW), values, float("nan"))

    is_bounded = saturates(recurrence.cell)
    if not is_bounded and recurrence.cell.kind is not Kind.RNN:  # A gate of 0 may meet an infinite candidate.
        recurrence = replace(recurrence, inputs=finite_or_nan(recurrence.inputs))
    if not recurrence.starts_from_constants and (recurrence.cell.kind is Kind.GRU or not is_bounded):
        recurrence = replace(recurrence, initial=tuple(map(finite_or_nan, recurrence.initial)))
    return lower(recurrence)


def saturates(cell: Cell) -> bool:
    return all(activation.name in _SATURATING for activation in cell.activations)


def _zero_or_nan(witness: Expr) -> Expr:
    """Makes 0 of an infinity too, which a product with 0 would not."""
    return op("RealDiv", 0, witness + 1)


def _magnitudes(values: Expr) -> Expr:
    return op("Sum", op("Abs", values), -1, keep_dims=True)


def _witness(cell: Cell, values: Expr, kernel: Expr, width: int | None) -> Expr:
    """Is NaN where `values @ kernel` holds a NaN, at a small part of the cost of that product.

    One infinity only saturates the gates, unless it meets a weight of 0. Two cancel in some gate. The
    probe has a column for each bit of a feature's index, so any two meet with equal and with opposite signs.
    """
    if not saturates(cell) and cell.kind is not Kind.RNN:
        return _magnitudes(values) * 0
    if cell.width <= _NARROW:
        return _magnitudes(op("BatchMatMulV2", values, kernel))
    features = ops.expand(ops.indices(width or ops.size(kernel, 0)), 1)
    powers = [1 << bit for bit in range((width or _WIDEST).bit_length() + 1)]
    bits = ops.cast(op("FloorMod", op("FloorDiv", features, powers), 2), FLOAT)
    has_no_zero = op("Sign", op("Min", op("Abs", kernel), 1, keep_dims=True))
    return _magnitudes(op("BatchMatMulV2", values, (1 - bits * 2) * has_no_zero * _SCALE))


def _witness_of_states(recurrence: Recurrence) -> Expr:
    cell, (h, *c) = recurrence.cell, recurrence.initial
    if cell.kind is Kind.GRU:  # It multiplies h by a gate, which may be 0.
        return _magnitudes(h) * 0
    witness = _witness(cell, h, recurrence.weights.recurrent_kernel, cell.state_widths[0])
    return witness + _magnitudes(c[0]) if c else witness
