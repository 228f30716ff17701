"""Tidies a graph without state for a format without control edges: merges equal nodes and folds constants."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnrewrite.errors import RefusedError, brief
from rnnrewrite.graph import walk
from rnnrewrite.graph.emit import dtype_of, replace
from rnnrewrite.graph.expr import Constant, Expr, Leaf
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.large import LargeArrays, is_large, node_for
from rnnrewrite.graph.live import imported, plain_cpu_config
from rnnrewrite.graph.module import BRANCHES, LOOPS, Module, first_passed, function_references
from rnnrewrite.graph.ports import op_definition, output_types
from rnnrewrite.graph.protos import copy, serialize
from rnnrewrite.graph.trace import body_of, is_invariant
from rnnrewrite.graph.values import INT32, INT64, Node, numpy_type


def simplify(module: Module, *, fold: bool, large: LargeArrays | None = None) -> None:
    """Simplifies every graph. The arrays in `large` count as constants, and large results are added to it."""
    _simplify(module.top, fold, large)
    module.settle()


def _simplify(graph: Graph, fold: bool, large: LargeArrays | None = None) -> None:
    if graph.function:
        graph.function.ClearField("control_ret")
        graph.function.signature.ClearField("control_output")
    # TensorFlow 1's conditionals and loops are built from control edges and identities.
    if graph.find("Switch"):
        return _fold_constants(graph, large) if fold else None
    for node in graph.nodes.values():
        if graph.controls(node):
            graph.set_inputs(node, graph.inputs(node))
    if fold:
        _fold_constants(graph, large)
    _merge_equal_nodes(graph)
    for node in _live(graph):
        for reference in function_references(node):
            inner = graph.module.functions[reference.name]
            if fold:
                _pass_constants(graph, node, inner)
            _simplify(inner, fold)


def _live(graph: Graph) -> list[Node]:
    return list(graph.ancestors(tensor.node for tensor in graph.exposed()))


def _is_pure(node: Node) -> bool:
    # tf2onnx uses a list up when it converts the loop that fills it, so no two loops may share one.
    is_unique = node.op.startswith(("Placeholder", "TensorListReserve"))
    return not (op_definition(node.op).is_stateful or is_unique or function_references(node))


def _merge_equal_nodes(graph: Graph) -> None:
    first_by_content: dict[bytes, str] = {}
    duplicates: dict[str, str] = {}

    def merged(tensor: Tensor) -> Tensor:
        source = graph.source(tensor)
        return source._replace(node=duplicates.get(source.node, source.node))

    for node in _live(graph):
        graph.set_inputs(node, map(merged, graph.inputs(node)))
        if _is_pure(node):
            content = hashlib.sha256(repr((node.op, list(node.input))).encode())
            for name in sorted(name for name in node.attr if not name.startswith("_")):
                content.update(name.encode() + serialize(node.attr[name]))
            duplicates[node.name] = first_by_content.setdefault(content.digest(), node.name)


def _fold_constants(graph: Graph, large: LargeArrays | None) -> None:
    import tensorflow as tf

    fed = large or {}
    constant: dict[str, Node] = {}
    for node in (live := _live(graph)):
        known = all(tensor.node in constant for tensor in graph.inputs(node)) and not graph.controls(node)
        foldable = known and _is_pure(node) and not node.op.startswith(("PyFunc", "Switch", "Enter", "Merge"))
        if node.name in fed or (foldable and all(dtype is not None for dtype in _array_types(node))):
            constant[node.name] = node
    needed = {tensor.node for node in live if node.name not in constant for tensor in graph.inputs(node)}
    needed |= {tensor.node for tensor in graph.exposed()}
    frontier = [
        node
        for name, node in constant.items()
        if name in needed and graph.producer(graph.output(node), "Const", "Placeholder") is None
    ]
    if not frontier:
        return
    scratch = _as_top_graph(graph, graph.ancestors(node.name for node in frontier))
    try:
        with imported(scratch), tf.compat.v1.Session(config=plain_cpu_config()) as session:
            values = session.run(
                [[f"{node.name}:{at}" for at in range(len(output_types(node)))] for node in frontier],
                {f"{name}:0": array for name, array in fed.items() if name in scratch.top.nodes},
            )
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        raise RefusedError(
            f"an op or a check fails on any values at these sizes of the inputs: {brief(error)}"
        ) from error

    def stored(node: Node, array: NDArray[Any]) -> Expr:
        if large is None or not is_large(array):
            return Constant(array)
        return Leaf(Tensor(graph.add(node_for(graph.fresh_name(f"{node.name}/folded"), array, large)).name))

    for node, outputs in zip(frontier, values):
        arrays = [np.asarray(value, dtype) for value, dtype in zip(outputs, _array_types(node))]
        replace(graph, node, {at: stored(node, array) for at, array in enumerate(arrays)})


def _array_types(node: Node) -> list[np.dtype[Any] | None]:
    return [numpy_type(dtype) for _, _, dtype in output_types(node)]


def _as_top_graph(graph: Graph, nodes: Iterable[Node]) -> Module:
    module = Module.empty(like=graph.module)
    for original in nodes:
        node = copy(original)
        node.input[:] = [f"{tensor.node}:{graph.position(tensor)}" for tensor in graph.inputs(original)]
        module.graph_def.node.append(node)
    return module


def _pass_constants(graph: Graph, node: Node, inner: Graph) -> None:
    """Copies constants into a function: weights for a recurrent layer or a convolution, axes for a branch."""
    if node.op not in (*LOOPS, *BRANCHES):
        return
    needs_weights = any(each.find("PyFuncStateless", "Conv2D", "Conv3D") for each in _functions_within(inner))
    # A branch that is never taken may hold shapes that do not fit, which constants would bring to light.
    is_open_choice = node.op in BRANCHES and graph.producer(graph.inputs(node)[0], "Const") is None
    _copy_in(graph, node, inner, lambda each: needs_weights or (is_open_choice and graph.shape(each) == ()))


def pass_sizes_into_functions(module: Module) -> None:
    """Copies the constants that may be sizes or axes into the loops and branches that are handed them."""
    for graph, node in list(module.find(*LOOPS, *BRANCHES)):
        sizes = [
            each
            for each in graph.inputs(node)
            if dtype_of(graph, each) in (INT32, INT64) and len(graph.shape(each) or ()) <= 1
        ]
        for name in module.callees_of(node):
            _copy_in(graph, node, module.functions[name], sizes.__contains__)


def _copy_in(graph: Graph, node: Node, inner: Graph, is_wanted: Callable[[Tensor], bool]) -> None:
    passed = graph.inputs(node)[first_passed(node) :]
    for name, position in inner.arguments.items():
        constant = graph.producer(passed[position], "Const")
        if (
            constant is not None
            and is_wanted(passed[position])
            and (node.op in BRANCHES or is_invariant(body_of(graph, node), position))
        ):
            own = copy(constant)
            own.name = inner.fresh_name(f"{name}/constant")
            new = inner.output(inner.add(own))
            for user, place in inner.uses(Tensor(name)):
                if user.op != "Identity" or inner.output(user) not in inner.results:
                    operands = inner.inputs(user)
                    inner.set_inputs(user, [*operands[:place], new, *operands[place + 1 :]])


def _functions_within(graph: Graph) -> Iterator[Graph]:
    """Like `Module.reachable`, but it sees the edits that are not settled yet."""

    def callees(caller: Graph) -> list[Graph]:
        references = (each for node in caller.nodes.values() for each in function_references(node))
        return [graph.module.functions[reference.name] for reference in references]

    return walk.reachable([graph], callees)
