"""TFLite Micro, which has fewer ops than LiteRT, and trusts the shapes that a file records."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from rnnrewrite.backends.tflite.flatbuffer import TfliteFile, schema
from rnnrewrite.errors import InputError, RefusedError, brief
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.runner import Arrays, CannotRun, InputSpec, Runner
from rnnrewrite.support.native_log import without_native_log

_METHODS = """
    Abs Add AddN ArgMax ArgMin AveragePool2D BatchMatMul BatchToSpaceNd BroadcastArgs BroadcastTo Cast Ceil
    Concatenation Conv2D Cos CumSum DepthToSpace DepthwiseConv2D Dequantize Div DynamicUpdateSlice Elu
    EmbeddingLookup Equal Exp ExpandDims Fill Floor FloorDiv FloorMod FullyConnected Gather GatherNd Greater
    GreaterEqual HardSwish If L2Normalization L2Pool2D LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd
    LogicalNot LogicalOr Logistic MaxPool2D Maximum Mean Minimum MirrorPad Mul Neg NotEqual Pack Pad PadV2
    Prelu Quantize ReduceAll ReduceMax ReduceMin Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor
    ReverseV2 Round Rsqrt SelectV2 Shape Sin Slice Softmax SpaceToBatchNd SpaceToDepth Split SplitV Sqrt
    Square SquaredDifference Squeeze StridedSlice Sub Sum Svdf Tanh Transpose TransposeConv
    UnidirectionalSequenceLSTM Unpack While ZerosLike
""".split()
_REGISTRATIONS = {method.upper(): f"Add{method}" for method in _METHODS}
"""The method of `MicroMutableOpResolver` for each builtin that it has, by the builtin's letters."""

_TAKE_INT64 = """
    BROADCAST_TO CONCATENATION EQUAL EXPAND_DIMS GREATER GREATER_EQUAL IF LESS LESS_EQUAL MAXIMUM MINIMUM
    NOT_EQUAL PACK RESHAPE REVERSE_V2 SQUEEZE WHILE
""".split()
_ARENA_BYTES = 1 << 28
"""Far more than any microcontroller has."""


def require_fixed_sizes(frozen: Frozen) -> None:
    if dynamic := frozen.dynamic_inputs():
        sizes = (str(size or "SIZE") for size in frozen.module.top.shape(frozen.inputs[dynamic[0]]) or ())
        raise InputError(f"TFLite Micro needs fixed sizes: pass --input-shape {dynamic[0]}={','.join(sizes)}")


def fit_file(file: TfliteFile, frozen: Frozen) -> list[str]:
    """Refuses what TFLite Micro cannot run, and returns the resolver's methods that the file needs."""
    (signature,), main = file.model.signatureDefs, file.model.subgraphs[0]
    # It has no signatures, so the order is made one that the user can foresee: the states come last.
    main.inputs, main.outputs = (
        [
            entry.tensorIndex
            for entry in sorted(entries, key=lambda entry: list(names).index(entry.name.decode()))
        ]
        for entries, names in ((signature.inputs, frozen.inputs), (signature.outputs, frozen.outputs))
    )
    needed = set()
    for graph, operator in file.operators():
        if file.builtin_name(operator) == "SELECT":  # The converter's spelling where nothing is broadcast.
            operator.opcodeIndex = file.operator("SELECT_V2", [], []).opcodeIndex
            operator.builtinOptions, operator.builtinOptionsType = None, 0
        name, result = file.builtin_name(operator), graph.tensors[operator.outputs[0]]
        place = f"op {name} (tensor {result.name.decode().rpartition(';')[2]!r})"
        if name.replace("_", "") not in _REGISTRATIONS:
            raise RefusedError(f"TFLite Micro has no kernel for {place}; use --target litert")
        is_fixed = all(_has_fixed_sizes(graph.tensors[index]) for index in operator.outputs)
        if not is_fixed or (name == "IF" and _branches_differ(file, operator.builtinOptions)):
            raise RefusedError(f"TFLite Micro needs fixed sizes, and those of {place} depend on the values")
        if name not in _TAKE_INT64 and _computes_in_int64(file, graph, operator):
            raise RefusedError(
                f"TFLite Micro has no kernel for {place} on int64; use int32, or --target litert"
            )
        needed.add(_REGISTRATIONS[name.replace("_", "")])
        _rescale_zeros([graph.tensors[index] for index in operator.inputs if index >= 0], result)
    return sorted(needed)


def _has_fixed_sizes(tensor: Any) -> bool:
    has_shape = tensor.hasRank or tensor.shape is not None  # The quantizer sets only the shape.
    return has_shape and (tensor.shapeSignature is None or -1 not in tensor.shapeSignature)


def _branches_differ(file: TfliteFile, options: Any) -> bool:
    """Whether their results differ in size. The converter then records the shape of a scalar."""
    branches = (file.model.subgraphs[at] for at in (options.thenSubgraphIndex, options.elseSubgraphIndex))
    shapes = ([each.tensors[at].shape for at in each.outputs] for each in branches)
    one, other = ([() if shape is None else tuple(shape) for shape in each] for each in shapes)
    return one != other


def _computes_in_int64(file: TfliteFile, graph: Any, operator: Any) -> bool:
    """Constants do not count: they may be axes or sizes, or the biases of a quantized model."""
    tensors = (graph.tensors[index] for index in (*operator.inputs, *operator.outputs) if index >= 0)
    return any(
        each.type == schema.TensorType.INT64 and file.model.buffers[each.buffer].data is None
        for each in tensors
    )


def _rescale_zeros(operands: list[Any], result: Any) -> None:
    """The quantizer gives a tensor of zeros, such as a first state, the scale 0, at which kernels abort."""
    for quantization in (each.quantization for each in operands if each.type == result.type):
        if quantization and quantization.scale is not None and not any(quantization.scale):
            quantization.scale = result.quantization.scale


def numbering(file: TfliteFile) -> list[dict[str, int]]:
    """Returns the number by which TFLite Micro knows each input, and each output."""
    (signature,), graph = file.model.signatureDefs, file.model.subgraphs[0]
    return [
        dict(sorted((entry.name.decode(), list(listed).index(entry.tensorIndex)) for entry in entries))
        for entries, listed in ((signature.inputs, graph.inputs), (signature.outputs, graph.outputs))
    ]


def arena_bytes(path: Path) -> int | None:
    """Measures the memory that the file needs on this host, or returns None without the runtime."""
    try:
        interpreter = _interpreter(path)
    except CannotRun:
        return None
    with without_native_log() as log:
        interpreter.print_allocations()
    used = re.search(r"Arena allocation total (\d+)", "".join(log))
    return int(used[1]) if used else None


def open_micro(path: Path) -> Runner:
    interpreter, (inputs, outputs) = _interpreter(path), numbering(TfliteFile(path.read_bytes()))
    details = {name: interpreter.get_input_details(index) for name, index in inputs.items()}

    def run(feed: Arrays) -> Arrays:
        for name, index in inputs.items():
            interpreter.set_input(np.ascontiguousarray(feed[name]), index)
        try:
            with without_native_log() as log:
                interpreter.invoke()
        except RuntimeError as error:
            raise RuntimeError(" ".join(log) or error) from error
        return {name: interpreter.get_output(index).copy() for name, index in outputs.items()}

    specs = {
        name: InputSpec(np.dtype(each["dtype"]), tuple(map(int, each["shape"])))
        for name, each in details.items()
    }
    return Runner(specs, run)


def _interpreter(path: Path) -> Any:
    try:
        from tflite_micro.python.tflite_micro.runtime import Interpreter
    except ImportError:
        raise CannotRun("TFLite Micro is not installed; install rnnrewrite's micro extra") from None
    try:
        with without_native_log() as log:
            return Interpreter.from_file(str(path), arena_size=_ARENA_BYTES)
    except Exception as error:
        raise RefusedError(
            f"TFLite Micro cannot load the result: {brief(Exception(' '.join(log) or error))}"
        ) from error
