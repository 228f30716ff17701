"""Writes out the opaque nodes of `fused_lstm`.

The fused op keeps h and c in variable tensors, which outlive a call. TensorFlow's converter leaves them
alone, so each call starts where the last one ended. Here an op overwrites them first.
"""

from typing import Any

from rnnrewrite.backends.tflite.flatbuffer import TfliteFile, schema
from rnnrewrite.backends.tflite.fused_lstm import FUSED_LSTM
from rnnrewrite.recurrence.marker import MARKER_OP

_ABSENT = -1


def write_fused_lstms(file: TfliteFile) -> None:
    for graph, operator, name in list(file.custom_operators()):
        if name == MARKER_OP and FUSED_LSTM.encode() in bytes(operator.customOptions):
            at = graph.operators.index(operator)
            graph.operators[at : at + 1] = _operators(file, graph, operator)


def _operators(file: TfliteFile, graph: Any, opaque: Any) -> list[Any]:
    inputs, *weights, initial_h, initial_c = opaque.inputs
    kernels, biases = weights[:8], weights[8:]
    sequence, *finals = opaque.outputs
    steps, batch, _ = graph.tensors[inputs].shape
    state_shape, name = [batch, *graph.tensors[biases[0]].shape], graph.tensors[sequence].name
    for index, shape in zip(opaque.outputs, ([steps, *state_shape], state_shape, state_shape)):
        tensor = graph.tensors[index]
        tensor.shape, tensor.shapeSignature, tensor.hasRank = shape, None, True

    h, c = (file.add_tensor(graph, name + role, state_shape, variable=True) for role in (b"/h", b"/c"))
    sizes = file.add_integers(graph, name + b"/state_shape", state_shape)
    options = schema.UnidirectionalSequenceLSTMOptionsT()
    options.fusedActivationFunction, options.timeMajor = schema.ActivationFunctionType.TANH, True
    peepholes, projection, normalisation = ([_ABSENT] * count for count in (3, 2, 4))
    operands = [inputs, *kernels, *peepholes, *biases, *projection, h, c, *normalisation]
    operators = [
        file.operator("BROADCAST_TO", [initial_h, sizes], [h]),
        file.operator("BROADCAST_TO", [initial_c, sizes], [c]),
        file.operator(FUSED_LSTM, operands, [sequence], options),
    ]
    read = {*graph.outputs, *(index for operator in graph.operators for index in operator.inputs)}
    for final, variable in zip(finals, (h, c)):
        if final in read:
            operators += _read_afterwards(file, graph, variable, sequence, final)
    return operators


def _read_afterwards(file: TfliteFile, graph: Any, variable: int, sequence: int, final: int) -> list[Any]:
    """A delegate may reorder ops as far as their inputs allow, so the copy must depend on the sequence."""
    name = graph.tensors[final].name
    batch, units = graph.tensors[variable].shape
    first_step, flat = (
        file.add_tensor(graph, name + role, shape)
        for role, shape in ((b"/first_step", [1, batch, units]), (b"/flat", [batch, units]))
    )
    both = file.add_tensor(graph, name + b"/both", [2 * batch, units])

    def integers(role: bytes, *values: int) -> int:
        return file.add_integers(graph, name + role, values)

    sizes = integers(b"/shape", batch, units)
    return [
        file.operator(
            "SLICE",
            [sequence, integers(b"/start", 0, 0, 0), integers(b"/step", 1, batch, units)],
            [first_step],
        ),
        file.operator("RESHAPE", [first_step, sizes], [flat]),
        file.operator("CONCATENATION", [variable, flat], [both], schema.ConcatenationOptionsT()),
        file.operator("SLICE", [both, integers(b"/origin", 0, 0), sizes], [final]),
    ]
