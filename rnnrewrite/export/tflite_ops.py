"""The ops that TensorFlow's TFLite converter translates wrongly, or fails on."""

from rnnrewrite.export.frozen import Frozen
from rnnrewrite.graph.emit import replace
from rnnrewrite.graph.expr import Leaf, op


def respell_ops(frozen: Frozen) -> None:
    for graph, node in list(frozen.module.find("Softplus")):
        # The converter writes log(1 + exp(x)), which is infinite from x = 89 on.
        x = Leaf(graph.inputs(node)[0])
        replace(graph, node, {0: op("Relu", x) + op("Log", op("Exp", op("Neg", op("Abs", x))) + 1)})
    for graph, node in list(frozen.module.find("Squeeze")):
        # The converter swaps a Squeeze with a Transpose before it, and then rejects its own work.
        operand, axes = graph.inputs(node)[0], node.attr["squeeze_dims"].list.i
        if len(axes) == 1 and graph.producer(operand, "Transpose") is not None:
            replace(graph, node, {0: op("GatherV2", Leaf(operand), 0, axes[0])})
    frozen.commit()
