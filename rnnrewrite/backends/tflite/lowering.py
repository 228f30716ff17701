"""Lowers each recurrent layer for TFLite, knowing its sizes and which of its results are read."""

from collections.abc import Iterator

from rnnrewrite.backends.frozen.signature import Frozen
from rnnrewrite.backends.tflite.fused_lstm import lower_to_fused_lstm, pays_to_fuse
from rnnrewrite.backends.tflite.loops import Use, lower_to_builtins
from rnnrewrite.errors import RefusedError
from rnnrewrite.graph import ops
from rnnrewrite.graph.emit import emitter_at, replace
from rnnrewrite.graph.expr import Leaf
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.live import infer_shapes
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.values import DOUBLE, Node, Shape, attribute
from rnnrewrite.recurrence import Recurrence
from rnnrewrite.recurrence.marker import markers


def lower_layers(frozen: Frozen) -> None:
    for graph, node, recurrence in markers(frozen.module):
        if recurrence.dtype == DOUBLE:
            raise RefusedError(
                f"{recurrence.layer} computes in float64, which TFLite's kernels do not; "
                "write ONNX, or rebuild the model in float32"
            )
        _read_last_step_from_state(graph, node, recurrence)
    frozen.commit()
    sizes = _sizes(frozen.module)
    for graph, node, recurrence in markers(frozen.module):
        steps, batch, _ = sizes[graph.name, node.name]
        use = Use(steps, batch, sequence=_is_read(graph, graph.output(node)))
        result = (lower_to_fused_lstm if pays_to_fuse(recurrence, use) else lower_to_builtins)(
            recurrence, use
        )
        replace(graph, node, dict(enumerate(result.tensors)))
    frozen.commit()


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


def _sizes(module: Module) -> dict[tuple[str, str], Shape]:
    """The shape of each layer's inputs, by graph and node. Those recorded predate --input-shape."""
    probe, inputs = module.copy(), {}
    for graph, node, recurrence in markers(probe):
        # TensorFlow infers no shape through a marker, so zeros stand in for its results.
        states: list[list[ops.Size]] = [[recurrence.batch, width] for width in recurrence.cell.state_widths]
        blanks = [ops.full(shape, 0, recurrence.dtype) for shape in ([recurrence.steps, *states[0]], *states)]
        emitter = emitter_at(graph, node)
        inputs[graph.name, node.name] = graph, emitter(recurrence.inputs)
        replace(graph, node, dict(enumerate(blanks)), emitter)
    infer_shapes(probe)
    return {key: graph.shape(tensor) or (None, None, None) for key, (graph, tensor) in inputs.items()}
