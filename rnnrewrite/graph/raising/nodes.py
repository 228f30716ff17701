"""Adds nodes to a top graph without TensorFlow. Unlike with `emit`, every attribute has to be given."""

from typing import Any

import numpy as np

from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.protos import messages
from rnnrewrite.graph.values import Node, constant_node

_TYPE_ATTRIBUTES = ("Index", "T", "Tindices", "Tparams", "element_dtype", "shape_type")


class Builder:
    """Builds the nodes that take the place of one node. An input that is no tensor becomes a constant."""

    def __init__(self, graph: Graph, replaced: Node) -> None:
        self.graph, self.replaced = graph, replaced

    def add(self, op: str, *inputs: Any, **attrs: int) -> Tensor:
        return self._named(self._node(op, inputs, attrs))

    def become(self, op: str, *inputs: Any, **attrs: int) -> None:
        """Overwrites the replaced node, which keeps its control inputs."""
        node = self._node(op, inputs, attrs)
        node.input.extend(self.graph.controls(self.replaced))
        self.graph.overwrite(self.replaced, node)

    def _named(self, node: Node) -> Tensor:
        node.name = self.graph.fresh_name(f"{self.replaced.name}/{node.op}")
        return Tensor(self.graph.add(node).name)

    def _tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return self._named(
            constant_node("", value if isinstance(value, np.ndarray) else np.array(value, np.int32))
        )

    def _node(self, op: str, inputs: tuple[Any, ...], attrs: dict[str, int]) -> Node:
        node = messages.NodeDef(op=op, input=[str(self._tensor(value)) for value in inputs])
        for name, setting in attrs.items():
            kind = "type" if name in _TYPE_ATTRIBUTES else "b" if isinstance(setting, bool) else "i"
            setattr(node.attr[name], kind, setting)
        return node
