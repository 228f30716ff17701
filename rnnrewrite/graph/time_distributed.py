"""Finds what Keras 3's TimeDistributed leaves in a graph when the number of steps is not fixed.

Keras traces the wrapped layer once, on `transpose(x)[i]`, and has TensorFlow vectorise that trace over all i.
The graph then holds both: the trace, which nothing reads, and its vectorised copy. Only their names tie the
two together, so unlike any other pass this one reads names.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from rnnrewrite.graph import ops
from rnnrewrite.graph.emit import emitter_at
from rnnrewrite.graph.expr import Leaf
from rnnrewrite.graph.extents import extent, value_as_extent
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.values import Node


@dataclass(frozen=True)
class Distributed:
    graph: Graph
    scope: str
    indices: Node
    """The Range of all i."""
    inputs: Tensor
    """[batch, steps, ...]"""

    @property
    def counts_rows(self) -> bool:
        """Whether i runs up to the size of the batch. Keras takes it for the number of steps."""
        graph = self.graph
        return value_as_extent(graph, graph.inputs(self.indices)[1]) == extent(graph, self.inputs, 0)

    def count_steps(self) -> None:
        """Makes i run over the steps. The size of the batch must not be fixed."""
        start, _, stride = self.indices.input[:3]
        steps = emitter_at(self.graph, self.indices)(ops.size(Leaf(self.inputs), 1))
        self.graph.set_inputs(self.indices, [start, steps, stride])


def unswapped(graph: Graph, node: Node | None) -> Tensor | None:
    """The operand, if the node swaps the first two axes."""
    if node is None or node.op != "Transpose":
        return None
    operand, setting = graph.inputs(node)
    order = graph.integers(setting) or []
    return operand if order == [1, 0, *range(2, len(order))] else None


def distributed_layers(module: Module) -> Iterator[Distributed]:
    for graph, node in list(module.find("Range")):
        scope = node.name.removesuffix("range")
        if any(user.name == f"{scope}loop_body/GatherV2/pfor/GatherV2" for user in graph.users(node.name)):
            inputs = unswapped(graph, graph.nodes.get(f"{scope}transpose"))
            if inputs is not None and graph.size(inputs, 1) is None:
                yield Distributed(graph, scope, node, inputs)
