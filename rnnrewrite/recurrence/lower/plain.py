"""A loop of plain TensorFlow ops. It needs no special kernel, has a gradient and compiles under XLA."""

from functools import partial

from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, loop, op
from rnnrewrite.graph.values import BOOL
from rnnrewrite.recurrence import Recurrence, Result
from rnnrewrite.recurrence.lower.adapters import forward_only, in_single_precision
from rnnrewrite.recurrence.lower.step import projected_inputs, step


def lower_to_loop(recurrence: Recurrence, **attrs: bool) -> Result:
    """`attrs` are set on the `While` node."""
    return in_single_precision(forward_only(partial(_loop, attrs=attrs)))(recurrence)


def _loop(recurrence: Recurrence, attrs: dict[str, bool]) -> Result:
    cell, dtype = recurrence.cell, recurrence.dtype
    output_shape = ops.vector(recurrence.batch, cell.state_widths[0])
    inputs = op("TensorListFromTensor", projected_inputs(recurrence), [-1, cell.width])
    valid = None if recurrence.mask is None else ops.shaped(recurrence.valid, None, None)
    flags = valid and op("TensorListFromTensor", valid, [-1])

    def body(index: Expr, carried: list[Expr]) -> list[Expr]:
        outputs, *states = carried
        item = op("TensorListGetItem", inputs, index, [-1, cell.width], element_dtype=dtype)
        updated = step(recurrence, item, states)
        if flags:
            flag = op("TensorListGetItem", flags, index, [-1], element_dtype=BOOL)
            # Select copies whole rows, whereas SelectV2 would broadcast entry by entry.
            updated = [op("Select", flag, new, old) for new, old in zip(updated, states)]
        return [op("TensorListSetItem", outputs, index, updated[0]), *updated]

    # Overlapping iterations pays only where a step outweighs the scheduling.
    overlap = 32 if cell.units > 256 else 1
    empty = op("TensorListReserve", output_shape, recurrence.steps, element_dtype=dtype)
    states = [
        (ops.shaped(state, None, width), (None, width))
        for state, width in zip(recurrence.initial, cell.state_widths)
    ]
    collected, *final = loop(
        recurrence.steps,
        [(empty, ()), *states],
        body,
        parallel_iterations=overlap,
        _lower_using_switch_merge=True,
        **attrs,
    )
    outputs: Expr = op("TensorListStack", collected, output_shape, element_dtype=dtype)
    if valid and not recurrence.emits_state:
        outputs = outputs * ops.cast(ops.expand(valid, 2), dtype)
    return Result(outputs, tuple(final))
