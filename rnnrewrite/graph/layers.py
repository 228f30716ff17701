"""Names the layer that a node belongs to, for reports. No rewrite depends on these names."""

import re
from itertools import islice

from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.trace import Value, upstream
from rnnrewrite.graph.values import Node, attribute

_INNER_SCOPE = re.compile(r"(while|cond|(\w+_)?cell|gates|candidate|(Stateful)?PartitionedCall)(_\d+)*")
_LAYER_FUNCTION = re.compile(r"__inference_(.+)_layer_call")
_SEARCH_LIMIT = 64


def layer_of(graph: Graph, node: Node, *weights: Tensor) -> str:
    """The layer's name. That of its weights is preferred: a SavedModel repeats a layer under many scopes."""
    for tensor in weights:
        for value in islice(upstream(Value(graph, tensor)), _SEARCH_LIMIT):
            if scopes := _scopes(_variable_name(value)):
                # The two directions of a Bidirectional are one layer.
                paired = len(scopes) > 1 and scopes[-1].startswith(("forward_", "backward_"))
                return scopes[-2] if paired else scopes[-1]
    return _scope_of(graph, node) or node.name


def _scopes(name: str) -> list[str]:
    return [scope for scope in name.split("/")[:-1] if not _INNER_SCOPE.fullmatch(scope)]


def _scope_of(graph: Graph, node: Node) -> str | None:
    if scopes := _scopes(node.name):
        return scopes[-1]
    if named := _LAYER_FUNCTION.match(graph.name):
        return named[1]
    callers = graph.module.callers[graph.name] if graph.function else []
    return _scope_of(*callers[0]) if callers else None


def _variable_name(value: Value) -> str:
    graph, node = value.graph, value.node
    if node is not None:
        is_variable = node.op in ("VarHandleOp", "VariableV2")
        return (attribute(node, "shared_name") or node.name) if is_variable else ""
    # A function that only Python calls is bound to its variables by the object graph.
    functions, objects = graph.module.concrete_functions, graph.module.meta_graph.object_graph_def
    bound = functions[graph.name].bound_inputs if graph.name in functions else ()
    position = graph.arguments[value.tensor.node] - len(graph.arguments) + len(bound)
    return objects.nodes[bound[position]].variable.name if position >= 0 else ""
