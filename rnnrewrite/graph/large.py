"""Large arrays, which stay outside a graph, since every copy of the graph would copy them."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

from rnnrewrite.graph.values import Node, constant_node, data_type, placeholder_node

LargeArrays: TypeAlias = dict[str, NDArray[Any]]
"""By the name of the placeholder that stands for each in the top graph."""

_LEAST_BYTES = 2 << 20


def is_large(array: NDArray[Any]) -> bool:
    return array.nbytes >= _LEAST_BYTES and array.dtype != object


def node_for(name: str, array: NDArray[Any], large: LargeArrays) -> Node:
    """Returns a constant, or a placeholder whose array goes into `large`."""
    if not is_large(array):
        return constant_node(name, array)
    large[name] = array
    return placeholder_node(name, data_type(array), array.shape)
