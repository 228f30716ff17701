"""Data types, shapes, constants and attributes, between protobuf and Python."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rnnrewrite.graph.protos import messages

Node: TypeAlias = Any
"""A NodeDef."""

Shape: TypeAlias = tuple[int | None, ...]

# TensorFlow's DataType numbers.
FLOAT, DOUBLE, HALF, BFLOAT16 = 1, 2, 19, 14
INT8, INT32, INT64 = 6, 3, 9
STRING, BOOL, RESOURCE, VARIANT = 7, 10, 20, 21
FLOAT_TYPES = frozenset({FLOAT, DOUBLE, BFLOAT16, HALF})

_REFERENCE_OFFSET = 100
_LAYOUTS = {
    FLOAT: ("float32", "float_val"),
    DOUBLE: ("float64", "double_val"),
    INT32: ("int32", "int_val"),
    4: ("uint8", "int_val"),
    5: ("int16", "int_val"),
    INT8: ("int8", "int_val"),
    STRING: ("object", "string_val"),
    8: ("complex64", "scomplex_val"),
    INT64: ("int64", "int64_val"),
    BOOL: ("bool", "bool_val"),
    17: ("uint16", "int_val"),
    18: ("complex128", "dcomplex_val"),
    HALF: ("float16", "half_val"),
    22: ("uint32", "uint32_val"),
    23: ("uint64", "uint64_val"),
}
_DATA_TYPES = {np.dtype(name): dtype for dtype, (name, _) in _LAYOUTS.items()}


def base_type(dtype: int) -> int:
    """The type that a TensorFlow 1 reference variable holds."""
    return dtype % _REFERENCE_OFFSET


def numpy_type(dtype: int) -> np.dtype[Any] | None:
    if dtype == BFLOAT16:
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(_LAYOUTS[dtype][0]) if dtype in _LAYOUTS else None


def data_type(array: NDArray[Any]) -> int:
    return _DATA_TYPES.get(array.dtype) or {"bfloat16": BFLOAT16}[array.dtype.name]


def read_shape(proto: Any) -> Shape | None:
    return None if proto.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


def write_shape(proto: Any, shape: Sequence[int | None] | None) -> None:
    proto.Clear()
    proto.SetInParent()
    proto.unknown_rank = shape is None
    for size in shape or ():
        proto.dim.add(size=-1 if size is None else size)


def read_array(proto: Any) -> NDArray[Any] | None:
    """A TensorProto's value, or None for a type that NumPy lacks."""
    dtype = numpy_type(proto.dtype)
    if dtype is None or dtype.kind == "c":
        return None
    shape = [dim.size for dim in proto.tensor_shape.dim]
    if proto.tensor_content and proto.dtype != STRING:
        return np.frombuffer(proto.tensor_content, dtype).reshape(shape)
    if proto.dtype in (HALF, BFLOAT16):
        listed = np.array(proto.half_val, np.uint16).view(dtype)
    else:
        listed = np.array(list(getattr(proto, _LAYOUTS[proto.dtype][1])), dtype)
    if listed.size <= 1:
        blank = b"" if proto.dtype == STRING else 0
        return np.broadcast_to(np.array(listed[0] if listed.size else blank, dtype), shape)
    # The last value listed stands for all that follow.
    return np.pad(listed, (0, math.prod(shape) - listed.size), "edge").reshape(shape)


def write_array(proto: Any, array: NDArray[Any]) -> None:
    proto.dtype = data_type(array)
    write_shape(proto.tensor_shape, array.shape)
    if proto.dtype == STRING:
        proto.string_val.extend(array.ravel())
    else:
        proto.tensor_content = array.tobytes()


def plain_node(op: str, *inputs: object, **types: int) -> Node:
    """A node without a name, whose only attributes are data types."""
    node = messages.NodeDef(op=op, input=map(str, inputs))
    for name, dtype in types.items():
        node.attr[name].type = dtype
    return node


def constant_node(name: str, array: NDArray[Any]) -> Node:
    node = messages.NodeDef(name=name, op="Const")
    node.attr["dtype"].type = data_type(array)
    write_array(node.attr["value"].tensor, array)
    return node


def placeholder_node(name: str, dtype: int, shape: Shape | None) -> Node:
    node = messages.NodeDef(name=name, op="Placeholder")
    node.attr["dtype"].type = dtype
    write_shape(node.attr["shape"].shape, shape)
    return node


def attribute(node: Node, name: str, default: Any = None) -> Any:
    """Reads a scalar attribute. A SavedModel omits those at their default, and indexing would add them."""
    if name not in node.attr:
        return default
    value = node.attr[name]
    kind = value.WhichOneof("value")
    if kind == "s":
        return value.s.decode(errors="replace")
    return default if kind is None else getattr(value, kind)


def set_shapes(node: Node, shapes: Sequence[Shape | None], name: str = "_output_shapes") -> None:
    node.attr[name].list.Clear()
    node.attr[name].list.SetInParent()
    for shape in shapes:
        write_shape(node.attr[name].list.shape.add(), shape)
