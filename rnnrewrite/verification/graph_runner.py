"""Opens a SavedModel, a frozen graph or a checkpoint as the source of a comparison."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from rnnrewrite.backends.tensorflow.running import fetch, loading, signatures_of, trusted
from rnnrewrite.graph.cut import serving
from rnnrewrite.graph.graph import Graph
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.time_distributed import distributed_layers
from rnnrewrite.graph.trace import Value, origins
from rnnrewrite.graph.values import FLOAT_TYPES, Node, attribute
from rnnrewrite.graph.variables import ASSIGNMENTS, VARIABLES
from rnnrewrite.options import ReadOptions
from rnnrewrite.runner import NonFiniteWeights
from rnnrewrite.sources.graph_model import GraphModel
from rnnrewrite.sources.session import open_session, variable_values
from rnnrewrite.verification.inputs.of_graphs import input_specs, precision, unrolled_lengths
from rnnrewrite.verification.reference import Masks, Reference, is_random
from rnnrewrite.verification.reference.numpy_kernels import NumpyKernels


def open_references(
    model: GraphModel, signature: str | None, options: ReadOptions, *, masks: Masks, exposes_layers: bool
) -> dict[str, Reference]:
    """Opens one signature, or all, on the CPU. NumPy computes the ops that a CPU lacks."""
    return {
        tags + key: reference
        for tags, module, keys in signatures_of(model, signature)
        for key, reference in _open(model, module, keys, options, masks, exposes_layers).items()
    }


def _open(
    model: GraphModel,
    module: Module,
    keys: list[str],
    options: ReadOptions,
    masks: Masks,
    exposes_layers: bool,
) -> dict[str, Reference]:
    module = trusted(serving(module, keys), options)
    specs, coarsest = {key: input_specs(model, module, key) for key in keys}, precision(module)
    ops = {key: frozenset(node.op for _, node in _behind(module, [key])) for key in keys}
    lengths = {key: unrolled_lengths(_behind(module, [key])) for key in keys}
    caveats, written = _shared_with_conversion(model, module), _written_variables(module, keys)
    for layer in distributed_layers(module):
        if layer.counts_rows and layer.graph.size(layer.inputs, 0) is None:
            layer.count_steps()
            caveats += (f"the same code saw on both sides that Keras miscounted the steps of {layer.scope}",)
    with loading():
        kernels = NumpyKernels(module, options.gate_order, odd_masks=masks, exposes_layers=exposes_layers)
        session = open_session(model, module)
        session.kernels = kernels  # The session calls its functions.
        _require_finite_weights(module, session)
        snapshot = _snapshots(session, written) if written else None
    return {
        key: Reference(
            specs[key],
            partial(fetch, session, module, key),
            coarsest,
            ops[key],
            kernels.probes[key],
            snapshot,
            caveats,
            lengths[key],
        )
        for key in keys
    }


def gpu_only_op(module: Module, keys: list[str]) -> str | None:
    """Names an op of the signatures that a CPU may lack. Some targets keep them."""
    for _, node in _behind(module, keys, *module.setup_nodes):
        if node.op.startswith("Cudnn"):
            return node.op
        channels_first = attribute(node, "data_format", "").startswith("NC")
        if channels_first and not node.op.startswith(("BiasAdd", "FusedBatchNorm")):
            return f"channels-first {node.op}"
    return None


def _behind(module: Module, keys: list[str], *others: str) -> Iterator[tuple[Graph, Node]]:
    outputs = [tensor.node for key in keys for tensor in module.signatures[key].outputs.values()]
    return module.nodes_behind([*outputs, *module.state_updates, *others])


def _shared_with_conversion(model: GraphModel, module: Module) -> tuple[str, ...]:
    """Says what reading did to a TensorFlow 1 graph, since both sides are read alike."""
    edits = list(dict.fromkeys(model.edits))
    if module.state_updates:
        edits.append("chose which updates of its state to keep")
    return tuple(f"the same code {edit} on both sides" for edit in edits)


def _written_variables(module: Module, keys: list[str]) -> list[Node]:
    targets = (
        origin.node
        for graph, node in _behind(module, keys)
        if node.op in ASSIGNMENTS or node.op.startswith(("ResourceScatter", "ResourceStridedSliceAssign"))
        for origin in origins(Value(graph, graph.inputs(node)[0]))
        if origin.op in VARIABLES
    )
    written = {node.name: node for node in targets if node is not None}.values()
    if any(is_random(node.op) for _, node in _behind(module, keys)):
        # Keras 3 counts its seed up in a variable. Putting that back would hide that the model is random.
        return [node for node in written if attribute(node, "dtype") in FLOAT_TYPES]
    return list(written)


def _snapshots(session: Any, variables: list[Node]) -> Callable[[], Callable[[], None]]:
    import tensorflow as tf

    reads, slots, writes = [], [], []
    with session.graph.as_default() as graph:
        for node in variables:
            variable, dtype = graph.get_tensor_by_name(f"{node.name}:0"), node.attr["dtype"].type
            slots.append(tf.compat.v1.placeholder(dtype))
            if node.op == "VarHandleOp":
                reads.append(tf.raw_ops.ReadVariableOp(resource=variable, dtype=dtype))
                writes.append(tf.raw_ops.AssignVariableOp(resource=variable, value=slots[-1]))
            else:
                reads.append(variable)
                writes.append(tf.raw_ops.Assign(ref=variable, value=slots[-1], validate_shape=False))
    return lambda: partial(session.run, writes, dict(zip(slots, map(np.array, session.run(reads)))))


def _require_finite_weights(module: Module, session: Any) -> None:
    top = module.top
    read = top.ancestors(tensor.node for tensor in module.exposed_tensors)
    weights = [node for node in read if attribute(node, "dtype") in FLOAT_TYPES]
    values = variable_values(session, [node for node in weights if node.op in VARIABLES])
    for node in weights:
        if node.name in values and not np.isfinite(values[node.name]).all():
            raise NonFiniteWeights(
                f"variable {attribute(node, 'shared_name') or node.name!r} has non-finite values"
            )
        # A constant infinity is a common way to write a mask, and a lone NaN to mark a missing value.
        constant = top.constant(top.output(node)) if node.op == "Const" else None
        if constant is not None and constant.ndim and np.isnan(constant).any():
            raise NonFiniteWeights(f"constant {node.name!r} has non-finite values")
