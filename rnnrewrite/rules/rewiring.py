"""Puts a lifted recurrence back into its graph, in the form that the target wants."""

from rnnrewrite.backends.onnx.lowering import why_not_native
from rnnrewrite.backends.tensorflow.cpu import lower_for_cpu, pays_to_fuse
from rnnrewrite.graph.emit import emitter_at, replace
from rnnrewrite.graph.graph import Graph
from rnnrewrite.graph.values import Node
from rnnrewrite.recurrence import Lifted, Lowering
from rnnrewrite.recurrence.lower.plain import lower_to_loop
from rnnrewrite.recurrence.marker import lower_to_marker
from rnnrewrite.rules.rule import Settings
from rnnrewrite.targets import ONNX_TARGETS, Target


def tensorflow_lowering(target: Target) -> Lowering:
    return lower_for_cpu if target is Target.CPU else lower_to_loop


def remedy(lifted: Lifted, target: Target) -> str:
    if target in ONNX_TARGETS:
        reason = why_not_native(lifted.cell, lifted.dtype, target)
        return f"becomes a loop, since {reason}" if reason else f"becomes ONNX's {lifted.cell.kind.value} op"
    if target is Target.LITERT:
        return "becomes builtin TFLite ops"
    if target is Target.CPU and pays_to_fuse(lifted.cell, lifted.dtype, lifted.features):
        return "becomes the fused CPU kernel BlockLSTM"
    return "becomes a loop of plain TensorFlow ops"


def lower_in_place(graph: Graph, node: Node, lifted: Lifted, settings: Settings) -> None:
    emitter = emitter_at(graph, node)
    for replaced, outputs in lifted.rewire(_lowering(settings)):
        replace(graph, replaced, outputs, emitter)


def _lowering(settings: Settings) -> Lowering:
    return lower_to_marker if settings.defer_lowering else tensorflow_lowering(settings.target)
