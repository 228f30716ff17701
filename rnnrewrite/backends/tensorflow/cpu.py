"""Picks the fastest form for a CPU, by the layer's sizes and, at run time, by the batch."""

from functools import partial

from rnnrewrite.backends.tensorflow.batching import either, in_slices
from rnnrewrite.backends.tensorflow.block_lstm import lower_to_block_lstm
from rnnrewrite.graph.expr import op
from rnnrewrite.graph.values import DOUBLE
from rnnrewrite.recurrence import Cell, Kind, Lowering, Recurrence, Result
from rnnrewrite.recurrence.lower.plain import hoists_at_any_batch, lower_to_loop

TUNED = "_rnnrewrite_tuned"
"""An attribute of the loops chosen here, which a second conversion leaves alone."""

_SMALL_BATCH = 2048
"""Rows times units. Beyond it TensorFlow spreads every small step over threads, and slows down."""

_MOST_FUSED_WEIGHTS = 1 << 19
"""BlockLSTM reads both kernels at every step, which pays only while they stay in the cache."""

_MOST_SLICED_WEIGHTS = 1 << 17
"""The same, for several slices at once."""

_LEAST_HALVED_UNITS = 128
"""In narrower cells a step is mostly scheduling, which halving would double."""


def pays_to_fuse(cell: Cell, dtype: int, features: int | None) -> bool:
    standard = cell == Cell(Kind.LSTM, cell.units) and dtype != DOUBLE
    return standard and _weight_count(cell, features) <= _MOST_FUSED_WEIGHTS


def _weight_count(cell: Cell, features: int | None) -> int:
    return ((features or cell.units) + cell.units) * cell.width


def lower_for_cpu(recurrence: Recurrence) -> Result:
    cell, features = recurrence.cell, recurrence.features
    rows, fuses = max(_SMALL_BATCH // cell.units, 1), pays_to_fuse(cell, recurrence.dtype, features)
    hoists = hoists_at_any_batch(recurrence)
    loop_for_few_rows: Lowering = _loop if hoists else partial(_loop, small_batch=True)
    small = lower_to_block_lstm if fuses else loop_for_few_rows
    large: Lowering = _loop
    if fuses and _weight_count(cell, features) <= _MOST_SLICED_WEIGHTS:
        large = partial(in_slices, lower=lower_to_block_lstm, most_rows=rows)
    elif hoists and cell.units >= max(_LEAST_HALVED_UNITS, features or 0):  # Wider inputs dominate the time.
        large = _in_halves
    if small is large:
        return _loop(recurrence)
    return either(recurrence, op("LessEqual", recurrence.batch, rows), small, large)


def _loop(recurrence: Recurrence, small_batch: bool = False) -> Result:
    return lower_to_loop(recurrence, small_batch, **{TUNED: True})


def _in_halves(recurrence: Recurrence) -> Result:
    return in_slices(recurrence, _loop, op("FloorDiv", recurrence.batch + 1, 2))
