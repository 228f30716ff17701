"""How functions name the outputs of a node.

Only TensorFlow's op registry knows this for every op. The tables cover the ops that rules look at,
so that finding faults needs no TensorFlow.
"""

from typing import Any

from rnnrewrite.errors import RefusedError
from rnnrewrite.graph.values import Node, base_type

_CUDNN = ("output", "output_h", "output_c", "reserve_space", "host_reserved")
_BATCH_NORM = ("y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2", "reserve_space_3")
_SEVERAL_PORTS = {
    **dict.fromkeys(("BlockLSTM", "BlockLSTMV2"), ("i", "cs", "f", "o", "ci", "co", "h")),
    **dict.fromkeys(("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"), _CUDNN),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _BATCH_NORM),
    **dict.fromkeys(("RefSwitch", "Switch"), ("output_false", "output_true")),
    "Merge": ("output", "value_index"),
}
_ONE_PORT = {
    **dict.fromkeys(("Exit", "Identity", "IdentityN", "If", "StatelessWhile", "While"), "output"),
    **dict.fromkeys(("ConcatV2", "Const", "Reshape", "ReverseSequence", "ReverseV2", "Split"), "output"),
    "FloorMod": "z",
    **dict.fromkeys(("Slice", "StatelessIf", "StridedSlice"), "output"),
    "TensorListStack": "tensor",
}


def op_definition(op: str) -> Any:
    """The registered OpDef. Imports TensorFlow."""
    from tensorflow.python.framework import op_def_registry

    definition = op_def_registry.get(op)
    if definition is None:
        raise RefusedError(f"op {op} is not known to this TensorFlow")
    return definition


def output_types(node: Node) -> list[tuple[str, int, int]]:
    """Port, slot and data type of each output. Imports TensorFlow."""
    definition = op_definition(node.op)
    defaults = {attr.name: attr.default_value for attr in definition.attr}

    def value(name: str) -> Any:
        return node.attr[name] if name in node.attr else defaults[name]

    outputs: list[tuple[str, int, int]] = []
    for port in definition.output_arg:
        if port.type_list_attr:
            types = list(value(port.type_list_attr).list.type)
        else:
            count = value(port.number_attr).i if port.number_attr else 1
            types = [port.type or value(port.type_attr).type] * count
        outputs += [(port.name, slot, base_type(dtype)) for slot, dtype in enumerate(types)]
    return outputs


def port_at(node: Node, position: int) -> tuple[str, int]:
    if node.op in _ONE_PORT:
        return _ONE_PORT[node.op], position
    if node.op in _SEVERAL_PORTS:
        return _SEVERAL_PORTS[node.op][position], 0
    return output_types(node)[position][:2]


def provisional_port(node: Node, position: int) -> tuple[str, int]:
    """Like `port_at`, for a function that will only be looked at. Imports no TensorFlow, and may be wrong."""
    return port_at(node, position) if node.op in _ONE_PORT | _SEVERAL_PORTS else ("output", position)


def position_of(node: Node, port: str, slot: int) -> int | None:
    """A tensor's place among all outputs of its node, where that is known without the op's definition."""
    if port and node.op in _SEVERAL_PORTS:
        return _SEVERAL_PORTS[node.op].index(port)
    return slot if port in ("", "output") else None
