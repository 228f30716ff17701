"""Lowerings that depend on the size of the batch, which is known only at run time."""

from collections.abc import Callable
from dataclasses import replace

from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, branch, loop, op
from rnnrewrite.graph.values import Shape
from rnnrewrite.recurrence import Lowering, Recurrence, Result


def either(recurrence: Recurrence, condition: Expr, then: Lowering, otherwise: Lowering) -> Result:
    """An `If` that runs one of two lowerings."""
    cell, widths = recurrence.cell, recurrence.cell.state_widths
    shapes: dict[str, Shape] = {
        "inputs": (None, None, None),
        "mask": (None, None),
        "kernel": (None, cell.width),
        "recurrent_kernel": (widths[0], cell.width),
        "bias": (cell.width,),
        "recurrent_bias": (cell.units,),
        "projection": (cell.units, widths[0]),
        **{name: (None, width) for name, width in zip("hc", widths)},
    }
    operands = recurrence.operands

    def using(lower: Lowering) -> Callable[..., list[Expr]]:
        return lambda *passed: lower(recurrence.on(dict(zip(operands, passed)))).tensors

    shaped = [(value, shapes[name]) for name, value in operands.items()]
    outputs, *final = branch(condition, shaped, using(then), using(otherwise), _lower_using_switch_merge=True)
    return Result(outputs, tuple(final))


def in_slices(recurrence: Recurrence, lower: Lowering, most_rows: ops.Size) -> Result:
    """Runs equal slices of the batch, which TensorFlow does side by side."""
    batch, widths, dtype = recurrence.batch, recurrence.cell.state_widths, recurrence.dtype
    count = op("FloorDiv", batch - 1, most_rows) + 1
    rows = op("FloorDiv", batch - 1, count) + 1
    shapes = [ops.vector(recurrence.steps, rows, widths[0]), *(ops.vector(rows, width) for width in widths)]

    def body(index: Expr, lists: list[Expr]) -> list[Expr]:
        # The last slice is filled up with copies of the last row.
        chosen = op("Minimum", index * rows + ops.indices(rows), batch - 1)
        sliced = replace(
            recurrence,
            inputs=op("GatherV2", recurrence.inputs, chosen, 1),
            initial=tuple(ops.gather(state, chosen) for state in recurrence.initial),
            mask=recurrence.mask and op("GatherV2", recurrence.mask, chosen, 1),
        )
        return [
            op("TensorListSetItem", each, index, item) for each, item in zip(lists, lower(sliced).tensors)
        ]

    empty = [(op("TensorListReserve", shape, count, element_dtype=dtype), ()) for shape in shapes]
    lists = loop(count, empty, body, _lower_using_switch_merge=True)
    outputs, *final = (op("TensorListStack", *pair, element_dtype=dtype) for pair in zip(lists, shapes))
    sequence = ops.reshape(ops.transpose(outputs, 1, 0, 2, 3), recurrence.steps, count * rows, widths[0])
    states = (ops.reshape(state, -1, width) for state, width in zip(final, widths))
    return Result(
        ops.part(sequence, 1, 0, batch, rank=3),
        tuple(ops.part(state, 0, 0, batch, rank=2) for state in states),
    )
