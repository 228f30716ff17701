"""Lowers each recurrent layer for TFLite, knowing its sizes and which of its results are read."""

import dataclasses
from collections.abc import Iterator

from rnnrewrite.backends.tflite.fused_lstm import lower_to_fused_lstm, pays_to_fuse
from rnnrewrite.backends.tflite.loops import Use, lower_to_builtins
from rnnrewrite.backends.tflite.micro_kernels import nan_where_clamped
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.graph.emit import replace
from rnnrewrite.graph.expr import Leaf
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.values import FLOAT, Node, attribute
from rnnrewrite.recurrence import Recurrence
from rnnrewrite.recurrence.marker import infer_through_markers, markers


def lower_layers(frozen: Frozen, *, may_fuse: bool, unrolls: bool, clamps: bool) -> dict[str, str]:
    """Returns the layers, by the names of their markers. A runtime that `clamps` has no infinite sums."""
    layers = {}
    for graph, node, recurrence in markers(frozen.module):
        _read_last_step_from_state(graph, node, recurrence)
        layers[node.name] = recurrence.layer
    frozen.commit()
    sizes = infer_through_markers(frozen.module.copy())  # Those recorded predate --input-shape.
    for graph, node, recurrence in markers(frozen.module):
        steps, batch, features = sizes[graph.name, node.name]
        recurrence = dataclasses.replace(recurrence, features=features or recurrence.features)
        if clamps and not unrolls and recurrence.dtype == FLOAT:
            recurrence = dataclasses.replace(recurrence, inputs=nan_where_clamped(recurrence.inputs))
        use = Use(steps, batch, sequence=_is_read(graph, graph.output(node)), unrolls=unrolls)
        result = (lower_to_fused_lstm if may_fuse and pays_to_fuse(recurrence, use) else lower_to_builtins)(
            recurrence, use
        )
        replace(graph, node, dict(enumerate(result.tensors)))
    frozen.commit()
    return layers


def _readers(graph: Graph, tensor: Tensor) -> Iterator[Node]:
    for node in graph.nodes.values():
        if node.op not in ("Identity", "IdentityN") and tensor in map(graph.source, graph.inputs(node)):
            yield node


def _is_read(graph: Graph, tensor: Tensor) -> bool:
    return tensor in map(graph.source, graph.exposed()) or next(_readers(graph, tensor), None) is not None


def _read_last_step_from_state(graph: Graph, node: Node, recurrence: Recurrence) -> None:
    """Keras takes `outputs[-1]` where it could take h, which would have the whole sequence collected."""
    if recurrence.backward or (recurrence.mask is not None and not recurrence.emits_state):
        return
    for reader in list(_readers(graph, graph.output(node))):
        if (
            reader.op == "StridedSlice"
            and graph.integers(graph.inputs(reader)[1]) == [-1]
            and attribute(reader, "shrink_axis_mask") == 1
            and not any(attribute(reader, f"{kind}_mask") for kind in ("begin", "ellipsis", "new_axis"))
        ):
            replace(graph, reader, {0: Leaf(graph.output(node, 1))})
