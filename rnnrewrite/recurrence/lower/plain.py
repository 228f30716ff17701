"""A loop of plain TensorFlow ops. It needs no special kernel, has a gradient and compiles under XLA."""

from functools import partial

from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, loop, op
from rnnrewrite.graph.values import BOOL
from rnnrewrite.recurrence import Recurrence, Result
from rnnrewrite.recurrence.lower.adapters import forward_only, in_single_precision
from rnnrewrite.recurrence.lower.step import projected, projected_inputs, step


def hoists_at_any_batch(recurrence: Recurrence) -> bool:
    """Whether to take x·W for all steps before the loop.

    With narrow inputs to a wide cell that saves little. In a large batch it costs time, since a product
    inside the loop runs ahead on another core and stays in the cache.
    """
    units = recurrence.cell.units
    return units < 128 or (recurrence.features or units) > units // 2


def lower_to_loop(recurrence: Recurrence, small_batch: bool = False, **attrs: bool) -> Result:
    """Lowers to a loop. `attrs` are set on the `While` node."""
    hoists = small_batch or hoists_at_any_batch(recurrence)
    return in_single_precision(forward_only(partial(_loop, hoists=hoists, attrs=attrs)))(recurrence)


def _loop(recurrence: Recurrence, hoists: bool, attrs: dict[str, bool]) -> Result:
    cell, dtype = recurrence.cell, recurrence.dtype
    output_shape = ops.vector(recurrence.batch, cell.state_widths[0])
    sequence = projected_inputs(recurrence) if hoists else ops.shaped(recurrence.inputs, None, None, None)
    item_shape = [-1, cell.width if hoists else -1]
    inputs = op("TensorListFromTensor", sequence, item_shape)
    valid = None if recurrence.mask is None else ops.shaped(recurrence.valid, None, None)
    flags = valid and op("TensorListFromTensor", valid, [-1])

    def body(index: Expr, carried: list[Expr]) -> list[Expr]:
        outputs, *states = carried
        item = op("TensorListGetItem", inputs, index, item_shape, element_dtype=dtype)
        updated = step(recurrence, item if hoists else projected(recurrence, item), states)
        if flags:
            flag = op("TensorListGetItem", flags, index, [-1], element_dtype=BOOL)
            # Select copies whole rows, whereas SelectV2 would broadcast entry by entry.
            updated = [op("Select", flag, new, old) for new, old in zip(updated, states)]
        return [op("TensorListSetItem", outputs, index, updated[0]), *updated]

    empty = op("TensorListReserve", output_shape, recurrence.steps, element_dtype=dtype)
    states = [
        (ops.shaped(state, None, width), (None, width))
        for state, width in zip(recurrence.initial, cell.state_widths)
    ]
    collected, *final = loop(
        recurrence.steps,
        [(empty, ()), *states],
        body,
        parallel_iterations=32,
        _lower_using_switch_merge=True,
        **attrs,
    )
    outputs: Expr = op("TensorListStack", collected, output_shape, element_dtype=dtype)
    if valid and not recurrence.emits_state:
        outputs = outputs * ops.cast(ops.expand(valid, 2), dtype)
    return Result(outputs, tuple(final))
