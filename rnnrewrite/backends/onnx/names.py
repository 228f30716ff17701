"""Makes names unique across functions. tf2onnx, like ONNX, has one name space for a graph and all within."""

from itertools import count
from typing import Any

from rnnrewrite.graph.graph import node_name
from rnnrewrite.graph.module import Module


def named_apart(module: Module) -> Module:
    """Renames in place, and returns the view that replaces `module`. A name that is unique stays."""
    taken, numbers = set(module.top.nodes), count()
    for function in module.graph_def.library.function:
        new = {}
        for named in (*function.signature.input_arg, *function.node_def):
            old = named.name
            while named.name in taken:
                named.name = f"{old}_{next(numbers)}"
            taken.add(named.name)
            new[old] = named.name
        _rename_references(function, new)
    return Module(module.meta_graph)


def _rename_references(function: Any, new: dict[str, str]) -> None:
    def renamed(reference: str) -> str:
        return reference.replace(name := node_name(reference), new[name], 1)

    for node in function.node_def:
        node.input[:] = [renamed(reference) for reference in node.input]
    for results in (function.ret, function.control_ret):
        results.update({key: renamed(reference) for key, reference in results.items()})
