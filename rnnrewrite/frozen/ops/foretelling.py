"""Finds, in a graph as it was saved, the nodes that would be refused. Imports no TensorFlow."""

from collections.abc import Callable, Iterator

from rnnrewrite.frozen.ops.admitted import converts
from rnnrewrite.frozen.ops.complex_numbers import PART_TYPES, is_complex
from rnnrewrite.frozen.ops.expansions import idiom_at
from rnnrewrite.frozen.ops.site import Runtime, Site
from rnnrewrite.graph.expr import Expr, Leaf, Operation
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.module import BRANCHES, CALLS, LOOPS, Module
from rnnrewrite.graph.trace import READ_ONLY_SIZES, InputTracer, Value, origins, upstream
from rnnrewrite.graph.values import Node
from rnnrewrite.graph.variables import ASSIGNMENTS, VARIABLES

_GONE_ONCE_FROZEN = tuple("BlockLSTM CheckNumerics Cudnn ReadVariableOp ResourceGather VariableShape".split())
"""How the names begin of the ops that lifting and freezing take away."""
_CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")


def lacking_nodes(
    module: Module, runtime: Runtime, also_lacks: Callable[[Site], object] = lambda _: None
) -> Iterator[Site]:
    """Yields the nodes without an exact form, unless they are folded away or only format a message."""
    for signature in module.meta_graph.signature_def.values():
        for output in signature.outputs.values():
            if output.dtype in PART_TYPES:
                origin = next(origins(Value(module.top, Tensor.parse(output.name))))
                yield from [Site(origin.graph, origin.node)] if origin.node else ()
    # TFLite Micro has fixed sizes, so all that is computed from them is folded too.
    tracer = InputTracer(short_of=READ_ONLY_SIZES if runtime is Runtime.MICRO else ())
    for graph, node in _needed_nodes(module, runtime):
        if node.op == "Placeholder":
            yield from [Site(graph, node)] if is_complex(node) else ()
        elif also_lacks(Site(graph, node)) or not (converts(node, runtime) or _is_frozen_away(graph, node)):
            operands = (Value(graph, tensor) for tensor in graph.inputs(node))
            yield from [Site(graph, node)] if any(map(tracer.inputs_behind, operands)) else ()


def _is_frozen_away(graph: Graph, node: Node) -> bool:
    if node.op in (*CALLS, *ASSIGNMENTS) or node.op in graph.module.functions:
        return True
    if node.op.startswith("Stateless") and node.op not in BRANCHES:
        # A draw that is seeded by a variable becomes an unseeded one.
        seeds = (value for each in graph.inputs(node)[1:] for value in upstream(Value(graph, each)))
        return any(value.op in VARIABLES for value in seeds)
    return node.op.startswith(_GONE_ONCE_FROZEN)


def _needed_nodes(module: Module, runtime: Runtime) -> Iterator[tuple[Graph, Node]]:
    """Follows the data back from the outputs, the checks and the updates, through calls and loops."""
    pending = [Value(module.top, tensor) for tensor in module.exposed_tensors]
    for graph, node in module.nodes_behind(module.fetched_nodes):
        if node.op in (*_CHECKS, *ASSIGNMENTS):
            pending += (Value(graph, each) for each in graph.inputs(node)[: 1 if node.op in _CHECKS else 2])
        elif node.op in BRANCHES:
            pending.append(choice := Value(graph, graph.inputs(node)[0]))
            if graph.producer(choice.tensor, "DeviceIndex") is None:  # The rules settle a choice of device.
                yield graph, node
    asked: set[Value] = set()
    seen: set[tuple[Graph, str]] = set()
    while pending:
        if (value := pending.pop()) in asked:
            continue
        asked.add(value)
        for origin in origins(value):
            graph, node = origin.graph, origin.node
            if node is None or (graph, node.name) in seen:
                continue
            seen.add((graph, node.name))
            if (idiom := idiom_at(Site(graph, node), runtime)) is not None:
                pending += (Value(graph, tensor) for tensor in _leaves(idiom))
                continue
            yield graph, node
            pending += origin.inputs
            if node.op in LOOPS or node.op in module.functions:
                callees = (module.functions[name] for name in module.callees_of(node))
                pending += (Value(callee, result) for callee in callees for result in callee.results)


def _leaves(value: Expr) -> Iterator[Tensor]:
    if isinstance(value, Leaf):
        yield value.tensor
    elif isinstance(value, Operation):
        for operand in value.inputs:
            yield from _leaves(operand)
