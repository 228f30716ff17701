"""Expands every call, so that only loops and branches still have functions, each its own."""

from collections.abc import Iterable
from functools import cache

from rnnrewrite.errors import InputError
from rnnrewrite.graph.emit import Emitter, replace
from rnnrewrite.graph.expr import Leaf
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.module import CALLS, Module, function_references
from rnnrewrite.graph.protos import copy, messages
from rnnrewrite.graph.values import Node
from rnnrewrite.limits import MAX_INLINED_NODES


def inline_calls(module: Module, calls: Iterable[Node] | None = None) -> None:
    """Expands the given calls of the top graph, or all."""

    @cache
    def size(graph: Graph) -> int:
        return len(graph.nodes) + sum(size(module.functions[name]) for _, name in module.callees(graph))

    if size(module.top) > MAX_INLINED_NODES:
        raise InputError(f"its calls expand to more than the limit of {MAX_INLINED_NODES:,} nodes")
    _inline_into(module.top, module.top.nodes.values() if calls is None else calls)
    module.settle()


def inline_settled_branches(graph: Graph) -> bool:
    """Replaces each If on a constant with the branch that it takes. Returns whether there was one."""
    is_news = False
    for node in list(graph.find("If", "StatelessIf")):
        condition, *operands = graph.inputs(node)
        if (choice := graph.constant(condition)) is not None and not choice.ndim:
            taken = graph.module.functions[node.attr["then_branch" if choice else "else_branch"].func.name]
            graph.set_inputs(node, [*operands, *graph.controls(node)])
            _expand(graph, node, taken)
            is_news = True
    return is_news


def _inline_into(graph: Graph, nodes: Iterable[Node]) -> None:
    module, pending = graph.module, list(nodes)
    while pending:
        node = pending.pop()
        if node.op in module.functions:
            _make_call_op(graph, node)
        if node.op in CALLS:
            pending += _expand(graph, node, module.functions[node.attr["f"].func.name])
            continue
        for reference in function_references(node):
            module.release([reference.name])
            own = module.add_function(module.functions[reference.name].function)
            reference.name, graph.edited = own.name, True
            _inline_into(own, own.nodes.values())


def _make_call_op(graph: Graph, node: Node) -> None:
    """Gives a call op to a node whose op is a function's name, as in old graphs."""
    signature = graph.module.functions[node.op].function.signature
    for slot, result in enumerate(signature.output_arg) if graph.function else ():
        graph.redirect(Tensor(node.name, 0, result.name), Tensor(node.name, slot, "output"))
    node.attr["f"].func.name, node.op = node.op, "StatefulPartitionedCall"
    node.attr["Tout"].list.type.extend(result.type for result in signature.output_arg)


def _expand(graph: Graph, call: Node, callee: Graph) -> list[Node]:
    arguments = dict(zip(callee.arguments, graph.inputs(call)))
    entry = graph.add(
        messages.NodeDef(name=graph.fresh_name(f"{call.name}/entry"), op="NoOp", input=graph.controls(call))
    )
    # Nodes keep their names where they can, since messages cite them.
    added = {}
    for name, original in callee.nodes.items():
        node = copy(original)
        node.name = graph.fresh_name(name)
        node.ClearField("input")
        added[name] = graph.add(node)

    def moved(tensor: Tensor) -> Tensor:
        if tensor.node in arguments:
            return arguments[tensor.node]
        name = added[tensor.node].name
        return tensor._replace(node=name) if graph.function else Tensor(name, callee.position(tensor))

    for name, original in callee.nodes.items():
        awaited = [text.removeprefix("^") for text in callee.controls(original)]
        controls = [arguments[each].node if each in arguments else added[each].name for each in awaited]
        if entry.input and original.op != "Const":
            controls.append(entry.name)
        graph.set_inputs(
            added[name], [*map(moved, callee.inputs(original)), *(f"^{each}" for each in controls)]
        )
    emitter = Emitter(graph, call.name)
    emitter.reads += [f"^{added[name].name}" for name in sorted(callee.function.control_ret.values())]
    types = [result.type for result in callee.function.signature.output_arg]
    results = {slot: Leaf(moved(tensor), types[slot]) for slot, tensor in enumerate(callee.results)}
    replace(graph, call, results, emitter)
    return list(added.values())
