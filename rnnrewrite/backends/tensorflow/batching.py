"""Lowerings that depend on the size of the batch, which is known only at run time."""

from dataclasses import replace

from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, branch, loop, op
from rnnrewrite.graph.shortcuts import SHORTCUT
from rnnrewrite.graph.values import INT32, Shape
from rnnrewrite.recurrence import Lowering, Recurrence, Result

_BATCH_AXES = {"inputs": (1, 3), "mask": (1, 2), "h": (0, 2), "c": (0, 2)}
"""Each with the rank."""


def either(
    recurrence: Recurrence, condition: Expr, kernel: Lowering, looping: Lowering, **attrs: bool
) -> Result:
    """Gives an LSTM's result from the kernel if the condition holds, and otherwise from the loop.

    Under a persistent tape, TensorFlow never finishes the gradient of a loop that lies in a branch or in
    another loop. So the loop stays outside, and is given no steps when its result is not wanted.
    """
    marks, units, operands = attrs | {SHORTCUT: True}, recurrence.cell.units, recurrence.operands
    shapes: dict[str, Shape] = {
        "inputs": (None, None, None),
        "mask": (None, None),
        "kernel": (None, 4 * units),
        "recurrent_kernel": (units, 4 * units),
        "bias": (4 * units,),
        **dict.fromkeys("hc", (None, units)),
    }
    steps = ops.select(condition, 0, recurrence.steps)
    looped = looping(replace(recurrence, inputs=ops.part(recurrence.inputs, 0, 0, steps, rank=3, **marks)))
    results = list(zip(looped.tensors, [(None, None, units), shapes["h"], shapes["c"]]))
    outputs, *final = branch(
        condition,
        results + [(value, shapes[name]) for name, value in operands.items()],
        lambda *passed: kernel(recurrence.on(dict(zip(operands, passed[len(results) :])))).tensors,
        lambda *passed: passed[: len(results)],
        _lower_using_switch_merge=True,
        **marks,
    )
    return Result(outputs, tuple(final))


def in_slices(recurrence: Recurrence, kernel: Lowering, most_rows: int, **attrs: bool) -> Result:
    """Runs equal slices of the batch, which TensorFlow does side by side. A loop takes all but the first."""
    marks, batch, operands = attrs | {SHORTCUT: True}, recurrence.batch, recurrence.operands
    axes = {name: pair for name, pair in _BATCH_AXES.items() if name in operands}
    # An empty batch gets a row of zeros: without rows, BlockLSTM leaves its weights' gradient uninitialised.
    filled = op("Maximum", batch, 1)
    others = op("FloorDiv", filled - 1, most_rows)
    rows, missing = op("FloorDiv", filled + others, others + 1), filled - batch
    first = {}
    for name, (axis, rank) in axes.items():
        behind = ops.constant([[0, int(at == axis)] for at in range(rank)], INT32)
        padded = op("Pad", operands[name], behind * missing, **marks)
        first[name] = ops.part(padded, axis, 0, rows, rank=rank, **marks)

    def body(index: Expr, lists: list[Expr]) -> list[Expr]:
        # The last slice is filled up with copies of the last row.
        chosen = op("Minimum", (index + 1) * rows + ops.indices(rows), batch - 1)
        sliced = {name: op("GatherV2", operands[name], chosen, axis) for name, (axis, _) in axes.items()}
        items = kernel(recurrence.on(operands | sliced)).tensors
        return [op("TensorListSetItem", each, index, item) for each, item in zip(lists, items)]

    def joined(head: Expr, rest: Expr, axis: int, rank: int) -> Expr:
        return ops.part(op("ConcatV2", head, rest, axis, **marks), axis, 0, batch, rank=rank, **marks)

    steps, units, dtype = recurrence.steps, recurrence.cell.units, recurrence.dtype
    shapes = [ops.vector(steps, rows, units), *[ops.vector(rows, units)] * len(recurrence.initial)]
    empty = [(op("TensorListReserve", shape, others, element_dtype=dtype), ()) for shape in shapes]
    lists = loop(others, empty, body, _lower_using_switch_merge=True)
    outputs, *final = (op("TensorListStack", *pair, element_dtype=dtype) for pair in zip(lists, shapes))
    sequence = ops.reshape(ops.transpose(outputs, 1, 0, 2, 3), steps, others * rows, units)
    head = kernel(recurrence.on(operands | first))
    states = (joined(own, ops.reshape(rest, -1, units), 0, 2) for own, rest in zip(head.final, final))
    return Result(joined(head.outputs, sequence, 1, 3), tuple(states))
