"""Freezes a signature: calls are inlined, variables become constants, and written ones become states."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnrewrite.backends.frozen.signature import Frozen
from rnnrewrite.backends.frozen.weights import bind_variables
from rnnrewrite.errors import InputError, RefusedError
from rnnrewrite.formats.graph_model import GraphModel
from rnnrewrite.formats.session import open_session, outside_effect, variable_values
from rnnrewrite.graph.emit import dtype_of
from rnnrewrite.graph.graph import Tensor
from rnnrewrite.graph.inline import inline_calls
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.prune import pruned
from rnnrewrite.graph.values import (
    Node,
    Shape,
    attribute,
    placeholder_node,
    plain_node,
    read_shape,
    set_shapes,
    write_shape,
)
from rnnrewrite.graph.variables import VARIABLES

_TABLES = ("HashTableV2", "MutableHashTableV2")
_CHANGES_TABLE = re.compile(r"LookupTable(Insert|Remove|Import).*")


def freeze(model: GraphModel, module: Module, key: str, *, trust: bool) -> Frozen:
    signature = module.signatures[key]
    if not signature.dense:
        raise RefusedError(
            f"signature {key!r} has sparse or ragged tensors, which only a SavedModel can hold"
        )
    inputs, outputs, updates = dict(signature.inputs), dict(signature.outputs), module.state_updates
    ends = [*(tensor.node for tensor in (*inputs.values(), *outputs.values())), *updates]
    flat = pruned(module, ends)
    _make_placeholders(flat, inputs, module.meta_graph.signature_def[key].inputs)
    flat.meta_graph.ClearField("collection_def")
    flat.meta_graph.ClearField("asset_file_def")
    frozen = Frozen(pruned(flat, [*ends, *(tensor.node for tensor in inputs.values())]), inputs, outputs)
    frozen.outputs = {name: flat.top.current(tensor) for name, tensor in outputs.items()}
    top = frozen.module.top
    variables, tables = top.find(*VARIABLES), top.find(*_TABLES)
    values = _load(model, module, variables, tables, frozen, trust) if variables or tables else {}
    inline_calls(frozen.module)
    for graph in frozen.module.graphs:
        for node in graph.nodes.values():
            node.device = ""
            if _CHANGES_TABLE.fullmatch(node.op):
                raise RefusedError(
                    f"node {node.name!r} changes a lookup table, which only a SavedModel can do"
                )
    bind_variables(frozen, values, [*(tensor.node for tensor in outputs.values()), *updates])
    frozen.commit()
    unfed = {node.name for node in frozen.module.top.find("Placeholder")} - frozen.oversized.keys()
    if unfed := unfed - {tensor.node for tensor in frozen.inputs.values()}:
        raise RefusedError(
            f"signature {key!r} reads {min(unfed)!r}, an asset or a placeholder that it does not list"
        )
    return frozen


def _make_placeholders(module: Module, inputs: dict[str, Tensor], infos: Mapping[str, Any]) -> None:
    """A TensorFlow 1 signature may feed any tensor, and may leave placeholders at their default."""
    graph = module.top
    for key, tensor in inputs.items():
        if graph.nodes[tensor.node].op != "Placeholder":
            shape = graph.shape(tensor) or read_shape(infos[key].tensor_shape)
            added = graph.add(placeholder_node(graph.fresh_name(tensor.node), dtype_of(graph, tensor), shape))
            inputs[key] = Tensor(added.name)
            graph.redirect(tensor, inputs[key])
    for node in graph.find("PlaceholderWithDefault"):
        graph.overwrite(node, plain_node("Identity", *node.input, T=node.attr["dtype"].type))


def _load(
    model: GraphModel, module: Module, variables: list[Node], tables: list[Node], frozen: Frozen, trust: bool
) -> dict[str, Any]:
    """Returns the variables' values, and gives `frozen` the tables'."""
    import tensorflow as tf

    setup = pruned(module, [*module.setup_nodes, *(node.name for node in (*variables, *tables))])
    if not trust and (effect := outside_effect(setup)):
        raise RefusedError(f"its weights cannot be loaded without --trust: {effect}")
    with open_session(model, setup) as session:
        for table in tables:
            handle = session.graph.get_tensor_by_name(f"{table.name}:0")
            types = attribute(table, "key_dtype"), attribute(table, "value_dtype")
            keys, entries = session.run(
                tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=types[0], Tvalues=types[1])
            )
            order = np.argsort(keys)
            frozen.tables[table.name] = keys[order], entries[order]
            table.attr["shared_name"].s = table.name.encode()
        return variable_values(session, variables)


def fix_input_shapes(frozen: Frozen, shapes: Mapping[str, Shape]) -> None:
    """A size of None is left, or made, dynamic."""
    graph = frozen.module.top
    for name, shape in shapes.items():
        if name not in frozen.inputs:
            raise InputError(f"--input-shape names {name!r}; the inputs are {', '.join(frozen.inputs)}")
        old = graph.shape(frozen.inputs[name])
        if old is not None and not _fits(shape, old, frozen.time_axis):
            raise InputError(f"--input-shape {name}={list(shape)} does not fit the input's shape {list(old)}")
        node = graph.nodes[frozen.inputs[name].node]
        write_shape(node.attr["shape"].shape, shape)
        set_shapes(node, [shape])
    if shapes and frozen.time_axis is not None:
        # The recorded shapes may hold the old number of steps.
        for node in graph.nodes.values():
            if node.op != "Placeholder":
                node.attr.pop("_output_shapes", None)
    frozen.commit()


def _fits(new: Shape, old: Shape, free_axis: int | None) -> bool:
    sizes = (pair for axis, pair in enumerate(zip(new, old)) if axis != free_axis)
    return len(new) == len(old) and all(fixed in (None, size) for size, fixed in sizes)
