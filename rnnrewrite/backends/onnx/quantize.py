"""Stores the weights of an ONNX model in fewer bits."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from rnnrewrite.backends.onnx.canonical import all_graphs
from rnnrewrite.options import Precision
from rnnrewrite.patching import patched

_FEWEST_VALUES = 256
"""In a smaller tensor the scales and nodes would outweigh the saving."""
_RECURRENT = ("LSTM", "GRU", "RNN")


def quantized(model: Any, precision: Precision, *, has_int8_lstm: bool) -> tuple[Any, list[str]]:
    """Returns the smaller model, and the recurrent ops in it that still compute in floats."""
    if (
        precision is Precision.INT8
        and has_int8_lstm
        and any(node.op_type == "LSTM" for node in model.graph.node)
    ):
        model = _with_int8_lstms(model)
    graphs = list(all_graphs(model.graph))
    readers = {
        name: (node, at) for graph in graphs for node in graph.node for at, name in enumerate(node.input)
    }
    for graph in graphs:
        for tensor in list(graph.initializer):
            is_matrix = sum(size > 1 for size in tensor.dims) > 1 and np.prod(tensor.dims) >= _FEWEST_VALUES
            if tensor.data_type == onnx.TensorProto.FLOAT and is_matrix and tensor.name in readers:
                node, at = readers[tensor.name]
                if node.op_type not in (*_RECURRENT, "DynamicQuantizeLSTM") or at in (1, 2):
                    _store(graph, tensor, precision, _summed_axes(node, len(tensor.dims)))
    return model, sorted(
        {node.op_type for graph in graphs for node in graph.node if node.op_type in _RECURRENT}
    )


def _with_int8_lstms(model: Any) -> Any:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    # It logs its advice through the root logger, which belongs to the caller.
    with TemporaryDirectory() as scratch, patched(logging, "warning", lambda *_, **__: None):
        path = Path(scratch, "model.onnx")
        # Seven bits, since a CPU without VNNI saturates on the products of eight.
        quantize_dynamic(
            model, path, ["LSTM"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8
        )
        return onnx.load(path)


def _summed_axes(reader: Any, rank: int) -> tuple[int, ...]:
    """Returns the axes of a weight that go into one output channel, and so share a scale."""
    if reader.op_type in ("Conv", "Gather"):
        return tuple(range(1, rank))
    return (rank - 1,) if reader.op_type in _RECURRENT else tuple(range(rank - 1))


def _store(graph: Any, tensor: Any, precision: Precision, axes: tuple[int, ...]) -> None:
    """Replaces a weight by a smaller one and the nodes that widen it, which a runtime folds when it loads."""
    name, values = tensor.name, numpy_helper.to_array(tensor)
    if not np.abs(values).max() <= np.finfo(np.float16).max:
        return
    stored: NDArray[Any] = values.astype(np.float16)
    nodes = [helper.make_node("Cast", [f"{name}/stored"], [name], to=onnx.TensorProto.FLOAT)]
    if precision is Precision.INT8:
        scale = np.maximum(np.abs(values).max(axes, keepdims=True) / 127, np.finfo(np.float32).tiny)
        stored, nodes[0].output[0] = np.round(values / scale).astype(np.int8), f"{name}/whole"
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}/scale"))
        nodes.append(helper.make_node("Mul", [f"{name}/whole", f"{name}/scale"], [name]))
    tensor.CopyFrom(numpy_helper.from_array(stored, f"{name}/stored"))
    for node in reversed(nodes):
        graph.node.insert(0, node)
