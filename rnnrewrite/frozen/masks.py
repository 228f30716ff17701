"""Gives a fitted `sequence_mask` the layer's steps from the start, so that no size rests on values."""

from rnnrewrite.frozen.ops.site import Site
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.graph import ops
from rnnrewrite.graph.emit import emitter_at, replace
from rnnrewrite.graph.expr import Expr, Leaf, op
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.trace import Value
from rnnrewrite.graph.values import attribute
from rnnrewrite.recurrence import FITS_MASK
from rnnrewrite.recurrence.lift.masks import mask_origins, sequence_mask_limit


def size_masks_by_steps(frozen: Frozen) -> None:
    """Replaces what `fit_mask` made of a mask whose length is computed, as from its longest row."""
    for graph, node in list(frozen.module.find("Slice")):
        cut = Site(graph, node)
        if not attribute(node, FITS_MASK) or (extension := cut.producer(0, "ConcatV2")) is None:
            continue
        mask = graph.inputs(extension)[0]
        (origin, axis), *others = mask_origins(Value(graph, mask), 0)
        if others or origin.graph is not graph or (limit := sequence_mask_limit(origin, axis)) is None:
            continue
        emitter, length = emitter_at(graph, node), Leaf(limit.tensor)
        emitter.run(op("Assert", op("GreaterEqual", length, 0), length))  # As the Range that goes would.
        replace(graph, node, {0: _rebuilt(graph, mask, _steps(cut), length)}, emitter)
    frozen.commit()


def _steps(cut: Site) -> Expr:
    sizes = cut.producer(2, "Pack")
    return ops.gather(cut.operands[2], 0) if sizes is None else Leaf(cut.graph.inputs(sizes)[0])


def _rebuilt(graph: Graph, mask: Tensor, steps: Expr, limit: Expr) -> Expr:
    """Repeats the ops that rearrange `range(limit) < lengths`, with `steps` entries in the range."""
    node = graph.producer(mask)
    assert node is not None
    site = Site(graph, node)
    if node.op != "Less":
        return site.again(_rebuilt(graph, graph.inputs(node)[0], steps, limit))
    lengths = op("Minimum", ops.reshape(site.operands[1], -1), limit)
    return op("Less", ops.cast(ops.indices(steps), site.dtype()), ops.expand(lengths, 1))
