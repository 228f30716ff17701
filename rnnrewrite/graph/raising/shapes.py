"""Works out the shapes inside dataflow loops, of which TensorFlow forgets all when it imports a graph."""

from collections import defaultdict

from rnnrewrite.graph.graph import Tensor
from rnnrewrite.graph.live import infer_shapes
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.raising.scopes import Scopes
from rnnrewrite.graph.values import RESOURCE, VARIANT, Shape, plain_node, set_shapes, write_shape


def record_shapes(module: Module) -> None:
    """Takes each loop variable to keep its first shape, and loosens that until a step bears it out."""
    graph, probe = module.top, module.copy()
    probe.top.inferred_shapes, scopes = {}, Scopes(graph)
    variables = {}
    for node in graph.find("Merge"):
        if not scopes.joins(node):
            enter, later = sorted(graph.inputs(node), key=lambda t: graph.nodes[t.node].op == "NextIteration")
            # TensorFlow infers nothing through the Enter of a variable.
            first = graph.inputs(graph.nodes[enter.node])[0]
            probe.top.overwrite(
                probe.top.nodes[node.name], plain_node("Identity", first, T=node.attr["T"].type)
            )
            if node.attr["T"].type not in (RESOURCE, VARIANT):
                variables[node.name] = first, later

    is_settled = False
    while not is_settled:
        infer_shapes(probe)
        is_settled, shapes = True, probe.top.inferred_shapes
        for name, (first, later) in variables.items():
            assumed = shapes[Tensor(name)]
            if (looser := _common(_common(assumed, shapes[first]), shapes[later])) != assumed:
                stand_in = plain_node("PlaceholderWithDefault", first, dtype=graph.nodes[name].attr["T"].type)
                write_shape(stand_in.attr["shape"].shape, looser)
                probe.top.overwrite(probe.top.nodes[name], stand_in)
                is_settled = False

    graph.inferred_shapes = probe.top.inferred_shapes
    by_node = defaultdict(list)
    for tensor, shape in graph.inferred_shapes.items():
        by_node[tensor.node].append(shape)
    for name, listed in by_node.items():
        if scopes.of_node[name] and graph.nodes[name].op != "Merge":
            set_shapes(graph.nodes[name], listed)
        elif name in variables:
            set_shapes(graph.nodes[name], [*listed, ()])


def _common(assumed: Shape | None, seen: Shape | None) -> Shape | None:
    """What holds for both. An unknown rank is put down to weak inference: loops keep their ranks."""
    if assumed is None or (seen is not None and len(seen) != len(assumed)):
        return None
    return tuple(
        size if seen is not None and size == seen[axis] else None for axis, size in enumerate(assumed)
    )
