"""Raises TensorFlow 1's control flow to the functional form that every other pass reads.

Frames of Enter, Merge, Switch, NextIteration and Exit become While, conditionals of Switch and Merge become
If, TensorArray ops become list ops, and the fused cells become plain ops. Whatever leaves a loop or a
conditional keeps its name.
"""

from contextlib import suppress

from rnnrewrite.graph.module import Module
from rnnrewrite.graph.raising.arrays import arrays_to_lists, require_known_array_ops
from rnnrewrite.graph.raising.block_cells import BLOCK_CELLS, expand_block_cells
from rnnrewrite.graph.raising.functions import extract_functions
from rnnrewrite.graph.raising.scopes import SWITCHES, Scopes, Unstructured, take_known_branches
from rnnrewrite.graph.raising.shapes import record_shapes


def has_dataflow(module: Module) -> bool:
    return bool(module.top.find(*SWITCHES, "TensorArrayV3", *BLOCK_CELLS))


def raise_dataflow(module: Module, *, must_run: bool) -> None:
    """Raises the top graph, unless there is an `obstacle`, and drops what the signatures do not need.

    Without `must_run` no TensorFlow is imported. The result then lacks shapes and the true names of ports,
    and is fit only to be looked at.
    """
    graph = module.top
    _drop_unneeded(module)
    with suppress(Unstructured):
        take_known_branches(graph)
    _drop_unneeded(module)
    if obstacle(module) is None:
        _raise(module, must_run)
    module.settle()


def obstacle(module: Module) -> str | None:
    """Why the top graph's control flow has no functional form, if it has none."""
    try:
        Scopes(module.top).require_structured(_roots(module))
        require_known_array_ops(module.top)
    except Unstructured as reason:
        return str(reason)
    return None


def _raise(module: Module, must_run: bool) -> None:
    graph = module.top
    arrays_to_lists(graph)
    expand_block_cells(graph)
    _drop_unneeded(module)
    if must_run:
        record_shapes(module)
    extract_functions(graph, must_run=must_run)
    _drop_unneeded(module)


def _roots(module: Module) -> list[str]:
    inputs = [tensor for signature in module.signatures.values() for tensor in signature.inputs.values()]
    ends = [tensor.node for tensor in (*inputs, *module.exposed_tensors)]
    return [*ends, *module.state_updates, *module.setup_nodes]


def _drop_unneeded(module: Module) -> None:
    graph = module.top
    graph.remove(graph.nodes.keys() - {node.name for node in graph.ancestors(_roots(module))})
