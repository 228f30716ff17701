"""Freezes a signature: calls are inlined, variables become constants, and written ones become states."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnrewrite.errors import InputError, RefusedError
from rnnrewrite.frozen.masks import size_masks_by_steps
from rnnrewrite.frozen.noise import draw_without_seed_variables
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.frozen.weights import bind_variables
from rnnrewrite.graph.cut import make_placeholders, pruned
from rnnrewrite.graph.graph import Tensor
from rnnrewrite.graph.inline import inline_calls
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.values import (
    STRING,
    Node,
    Shape,
    attribute,
    placeholder_node,
    set_shapes,
    write_shape,
)
from rnnrewrite.graph.variables import VARIABLES
from rnnrewrite.sources.confinement import outside_effect
from rnnrewrite.sources.graph_model import GraphModel
from rnnrewrite.sources.session import open_session, variable_values

_TABLES = ("HashTableV2", "MutableHashTableV2")
_CHANGES_TABLE = re.compile(r"LookupTable(Insert|Remove|Import).*")


def freeze(model: GraphModel, module: Module, key: str, *, trust: bool) -> Frozen:
    _reopen_checkpoint_path(module)
    if not trust and (effect := outside_effect(module)):
        raise RefusedError(f"{effect}; pass --trust to allow that")
    signature = module.signatures[key]
    if not signature.dense:
        raise RefusedError(
            f"signature {key!r} has sparse or ragged tensors, which only a SavedModel can hold"
        )
    updates = module.state_updates
    flat = pruned(module, [*signature.nodes, *updates])
    make_placeholders(flat)
    flat.meta_graph.ClearField("collection_def")
    flat.meta_graph.ClearField("asset_file_def")
    inputs, outputs = flat.signatures[key].inputs, flat.signatures[key].outputs
    frozen = Frozen(pruned(flat, [*flat.signatures[key].nodes, *updates]), inputs, outputs)
    top = frozen.module.top
    variables, tables = top.find(*VARIABLES), top.find(*_TABLES)
    values = _load(model, module, variables, tables, frozen) if variables or tables else {}
    inline_calls(frozen.module)
    for graph in frozen.module.graphs:
        for node in graph.nodes.values():
            node.device = ""
            if _CHANGES_TABLE.fullmatch(node.op):
                raise RefusedError(
                    f"node {node.name!r} changes a lookup table, which only a SavedModel can do"
                )
    draw_without_seed_variables(frozen.module)
    bind_variables(frozen, values, [*(tensor.node for tensor in outputs.values()), *updates])
    frozen.commit()
    size_masks_by_steps(frozen)
    if unfed := frozen.unfed_placeholders():
        raise RefusedError(
            f"signature {key!r} reads {min(unfed)!r}, an asset or a placeholder that it does not list"
        )
    read = {node.name for node in frozen.schedule(control=False)}
    unread = [name for name, tensor in inputs.items() if tensor.node not in read]
    frozen.warnings += [f"no output depends on input {name!r}" for name in unread]
    return frozen


def _reopen_checkpoint_path(module: Module) -> None:
    """Raising gives every placeholder its default, but the loader feeds the one for the checkpoint's path."""
    path = module.top.nodes.get(Tensor.parse(module.meta_graph.saver_def.filename_tensor_name).node)
    if path is not None and path.op == "Identity":
        module.top.overwrite(path, placeholder_node(path.name, STRING, ()))


def _load(
    model: GraphModel, module: Module, variables: list[Node], tables: list[Node], frozen: Frozen
) -> dict[str, Any]:
    """Returns the variables' values, and gives `frozen` the tables'."""
    import tensorflow as tf

    setup = pruned(module, [*module.setup_nodes, *(node.name for node in (*variables, *tables))])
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
        graph.inferred_shapes.pop(frozen.inputs[name], None)
    if shapes and frozen.time_axis is not None:
        # The recorded shapes may hold the old number of steps.
        for node in graph.nodes.values():
            if node.op != "Placeholder":
                node.attr.pop("_output_shapes", None)
    frozen.commit()


def _fits(new: Shape, old: Shape, free_axis: int | None) -> bool:
    sizes = (pair for axis, pair in enumerate(zip(new, old)) if axis != free_axis)
    return len(new) == len(old) and all(fixed in (None, size) for size, fixed in sizes)
