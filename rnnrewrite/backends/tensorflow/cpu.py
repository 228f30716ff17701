"""Picks the fastest form for a CPU, by the layer's sizes and, at run time, by the batch."""

from rnnrewrite.backends.tensorflow.batching import either, in_slices
from rnnrewrite.backends.tensorflow.block_lstm import lower_to_block_lstm
from rnnrewrite.backends.tensorflow.blocks import lower_to_blocks
from rnnrewrite.graph.expr import op
from rnnrewrite.graph.values import DOUBLE
from rnnrewrite.recurrence import Cell, Kind, Lifted, Recurrence, Result
from rnnrewrite.recurrence.lower.plain import lower_to_loop

TUNED = "_rnnrewrite_tuned"
"""An attribute of the loops and shortcuts written here, which a second conversion leaves alone."""

_SMALL_BATCH = 2048
"""Rows times units. Beyond it TensorFlow spreads every small step over threads, and slows down."""

_MOST_FUSED_WEIGHTS = 1 << 19
"""BlockLSTM reads both kernels at every step, which pays only while they stay in the cache."""

_MOST_SLICED_WEIGHTS = 1 << 17
"""The same, for several slices at once."""


def pays_to_fuse(layer: Recurrence | Lifted) -> bool:
    """Whether BlockLSTM fits and gains. Its weights are rearranged at each call, which outlasts one step."""
    cell = layer.cell
    standard = cell == Cell(Kind.LSTM, cell.units) and layer.dtype != DOUBLE
    return standard and layer.length != 1 and _weight_count(cell, layer.features) <= _MOST_FUSED_WEIGHTS


def _weight_count(cell: Cell, features: int | None) -> int:
    return ((features or cell.units) + cell.units) * cell.width


def lower_for_cpu(recurrence: Recurrence) -> Result:
    cell, features, tuned = recurrence.cell, recurrence.features, {TUNED: True}
    rows = max(_SMALL_BATCH // cell.units, 1)
    if not pays_to_fuse(recurrence):
        return lower_to_blocks(recurrence, **tuned)
    if _weight_count(cell, features) <= _MOST_SLICED_WEIGHTS:
        return in_slices(recurrence, lower_to_block_lstm, rows, **tuned)
    # Without rows, the kernel leaves its weights' gradient uninitialised.
    is_small = op("LogicalAnd", op("Greater", recurrence.batch, 0), op("LessEqual", recurrence.batch, rows))
    return either(
        recurrence, is_small, lower_to_block_lstm, lambda rest: lower_to_loop(rest, **tuned), **tuned
    )
