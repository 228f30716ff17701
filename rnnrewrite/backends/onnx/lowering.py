"""ONNX's LSTM, GRU and RNN. The node itself is opaque until `nodes` writes it out."""

from typing import Any

from rnnrewrite.backends.onnx.dialect import Dialect
from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, op
from rnnrewrite.graph.values import DOUBLE, INT32
from rnnrewrite.recurrence import Cell, Kind, Recurrence, Result
from rnnrewrite.recurrence.activations import Activation
from rnnrewrite.recurrence.lower.adapters import in_single_precision, without_projection
from rnnrewrite.recurrence.lower.packing import Packing
from rnnrewrite.recurrence.marker import opaque

_NO_CLIP = 1e30
"""OpenVINO ignores sequence_lens under dynamic sizes, unless a clip steers it off its fused kernel."""

_GATE_ORDER = {Kind.LSTM: (0, 3, 1, 2), Kind.GRU: (0, 1, 2), Kind.RNN: (0,)}
_NAMES = {
    "elu": "Elu",
    "hard_sigmoid": "HardSigmoid",
    "leaky_relu": "LeakyRelu",
    "linear": "Affine",
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "softsign": "Softsign",
    "tanh": "Tanh",
}


def _coefficients(activation: Activation) -> dict[str, float]:
    return {
        "elu": {"alpha": 1.0},
        "hard_sigmoid": {"alpha": activation.slope, "beta": 0.5},
        "leaky_relu": {"alpha": activation.slope},
        "linear": {"alpha": 1.0, "beta": 0.0},
    }.get(activation.name, {})


def _coefficient_lists(cell: Cell) -> dict[str, list[float]]:
    coefficients = [_coefficients(activation) for activation in cell.activations]
    return {name: [each[name] for each in coefficients if name in each] for name in ("alpha", "beta")}


def why_not_native(cell: Cell, dtype: int, dialect: Dialect) -> str | None:
    if any(activation.name == "softplus" for activation in cell.activations):
        return f"onnxruntime's {cell.kind.value} overflows in softplus above 88"
    if unknown := [activation.name for activation in cell.activations if activation.name not in _NAMES]:
        return f"ONNX's {cell.kind.value} has no {unknown[0]} activation"
    if dtype == DOUBLE:
        return f"the runtimes have no float64 kernel for ONNX's {cell.kind.value}"
    if dialect.coefficients_by_position and any(
        len(set(values)) > 1 for values in _coefficient_lists(cell).values()
    ):
        return f"{dialect.runtime} and onnxruntime would share out its activations' coefficients differently"
    return None


def _attributes(cell: Cell) -> dict[str, Any]:
    attributes: dict[str, Any] = {"hidden_size": cell.units}
    if cell.activations != Cell(cell.kind, cell.units).activations:
        attributes["activations"] = [_NAMES[activation.name] for activation in cell.activations]
    for name, values in _coefficient_lists(cell).items():
        # onnxruntime hands them out to the activations that take one, TensorRT by position. A list of
        # equal values, one for each activation, suits both.
        if values:
            attributes[f"activation_{name}"] = (
                values[:1] * len(cell.activations) if len(set(values)) == 1 else values
            )
    if cell.reset_after:
        attributes["linear_before_reset"] = 1
    return attributes


@in_single_precision
@without_projection
def lower_to_onnx(recurrence: Recurrence) -> Result:
    cell, weights, dtype = recurrence.cell, recurrence.weights, recurrence.dtype

    def reordered(gates_first: Expr) -> Expr:
        gates = ops.split(gates_first, cell.kind.gates, 0)
        return ops.concat([gates[at] for at in _GATE_ORDER[cell.kind]], 0)

    recurrent_bias = ops.full([cell.width], 0, dtype)
    if weights.recurrent_bias is not None:
        recurrent_bias = ops.concat([ops.full([2 * cell.units], 0, dtype), weights.recurrent_bias], 0)
    per_direction = {
        "W": reordered(ops.transpose(weights.kernel, 1, 0)),
        "R": reordered(ops.transpose(weights.recurrent_kernel, 1, 0)),
        "B": ops.concat([reordered(weights.bias), recurrent_bias], 0),
    }
    packing = None if recurrence.mask is None else Packing(recurrence)
    inputs, lengths = recurrence.inputs, None
    if packing is not None:
        inputs, lengths = packing.inputs, op("Maximum", packing.lengths, 1)
    elif cell.kind is Kind.GRU:  # Without lengths it aborts on no steps as well.
        lengths = op("Fill", ops.vector(recurrence.batch), recurrence.steps)

    # onnxruntime aborts its process on an empty batch. That is passed as one row of no steps, with no copy.
    rows = op("Maximum", recurrence.batch, 1)

    def at_least_one_row(value: Expr, dtype: int, *row: int) -> Expr:
        return _first(ops.concat([value, ops.full([1, *row], 0, dtype)], 0), rows)

    for name, state in zip(("initial_h", "initial_c"), recurrence.initial):
        per_direction[name] = at_least_one_row(state, dtype, cell.units)
    operands = {
        "X": ops.reshape(inputs, -1, rows, ops.size(weights.kernel, 0)),
        **{name: ops.expand(value, 0) for name, value in per_direction.items()},
        **({} if lengths is None else {"sequence_lens": at_least_one_row(lengths, INT32)}),
    }
    description = {
        "op": cell.kind.value,
        "operands": list(operands),
        "attributes": _attributes(cell) | ({} if packing is None else {"clip": _NO_CLIP}),
        "backward": recurrence.backward,
    }
    node = opaque(description, list(operands.values()), [dtype] * (1 + len(recurrence.initial)))
    final = [
        _first(ops.reshape(node[1 + at], -1, cell.units), recurrence.batch)
        for at in range(len(recurrence.initial))
    ]
    if packing is None:
        # After no steps onnxruntime gives zeros, and a stream would lose its state.
        stepped = op("Greater", recurrence.steps, 0)
        final = [ops.select(stepped, *states) for states in zip(final, recurrence.initial)]
        return Result(ops.reshape(node[0], recurrence.steps, -1, cell.units), tuple(final))
    return Result(packing.outputs(node[0]), tuple(map(packing.unless_empty, final, recurrence.initial)))


def _first(value: Expr, rows: Expr) -> Expr:
    return op("StridedSlice", value, [0], ops.vector(rows), [1])
