from collections.abc import Iterator
from functools import cache, partial

from rnnrewrite.graph import ops, walk
from rnnrewrite.graph.emit import emitter_at
from rnnrewrite.graph.expr import Expr, Leaf, expr, op
from rnnrewrite.graph.extents import extent, measured
from rnnrewrite.graph.graph import Tensor
from rnnrewrite.graph.masks import is_read_off
from rnnrewrite.graph.module import LOOPS, Module
from rnnrewrite.graph.trace import InputTracer, Value, origins
from rnnrewrite.graph.values import BOOL, Node, attribute
from rnnrewrite.recurrence import fit_mask
from rnnrewrite.recurrence.lift.masks import mask_origins, sequence_mask_limit
from rnnrewrite.recurrence.lift.stepping import Sequence, Stepping
from rnnrewrite.rules.rule import Fault, Rule, Settings

_LOGICAL = ("LogicalAnd", "LogicalOr", "LogicalNot")


class UnfittedMask(Rule[Module]):
    """A loop's mask may have fewer or more steps than its input.

    ## Why it fails
    `tf.sequence_mask(width)` is only as long as the longest row, and a mask that is an input of its own
    can have any length. The loop reads one flag for every step of its input, so it runs off the end of a
    short mask: with an error in TensorFlow and onnxruntime, and without one in TensorRT.

    ## Fix
    The mask is fitted to the input before the loop. Missing steps count as masked, and steps beyond the
    input are cut. A mask from an input of its own, such as the lengths, is cut before a backward layer
    reverses it, so that steps stay aligned. One that is read off the sequence's own input is too long on
    every call, so the model has learnt with what Keras's loop makes of it. That one is cut after the
    reversal, as in that loop.

    A mask that is computed from the same input as the sequence is taken to fit, unless a convolution or
    a pooling changes the length of only one of them.
    """

    code = "RR302"
    name = "unfitted-mask"
    subject = Module
    error = "Trying to access element 4 in a list with 4 elements"

    def find(self, module: Module, settings: Settings) -> Iterator[Fault]:
        tracers = InputTracer(), InputTracer(_changes_length)
        certain: list[tuple[Stepping, Sequence, Sequence]] = []
        possible: list[tuple[Stepping, Sequence, Sequence]] = []
        for graph, node in module.find(*LOOPS):
            stepping = Stepping.of(graph, node)
            inputs = next((each for each in stepping.sequences.values() if not each.is_mask), None)
            for mask in stepping.sequences.values():
                if inputs is None or not mask.is_mask or graph.shape(mask.tensor) is None:
                    continue
                verdicts = set(_may_differ(stepping, mask, inputs, tracers))
                if True in verdicts:
                    certain.append((stepping, mask, inputs))
                elif None in verdicts:
                    possible.append((stepping, mask, inputs))
        # A function that is handed its mask from Python is mended only along with a model that needs it.
        layer = cache(Stepping.layer)
        faulty = {layer(stepping) for stepping, _, _ in certain}
        along = [found for found in possible if faulty and layer(found[0]) in faulty]
        for stepping, mask, inputs in certain + along:
            problem = "has a mask whose length is not tied to its input's"
            fix = partial(_fit, stepping, mask, inputs.tensor)
            yield Fault(layer(stepping), problem, "the mask is extended or cut to fit", fix)


def _unreversed(stepping: Stepping, mask: Sequence) -> tuple[Tensor, bool]:
    graph = stepping.graph
    reversal = graph.producer(mask.tensor, "ReverseV2")
    if reversal is not None and graph.integers(graph.inputs(reversal)[1]) == [0]:
        return graph.inputs(reversal)[0], True
    return mask.tensor, False


def _may_differ(
    stepping: Stepping, mask: Sequence, inputs: Sequence, tracers: tuple[InputTracer, InputTracer]
) -> Iterator[bool | None]:
    """Yields for each origin of the mask whether its length may differ, or None if only a caller knows."""
    graph = stepping.graph
    steps, own_steps = graph.size(inputs.tensor, 0), graph.size(mask.tensor, 0)
    if steps is not None and own_steps is not None:
        yield steps != own_steps
        return
    sequence = Value(graph, inputs.tensor)
    for origin, axis in _combined_masks(Value(graph, _unreversed(stepping, mask)[0])):
        if origin.node is None:
            yield None
        elif (limit := sequence_mask_limit(origin, axis)) is not None:
            for count in origins(limit):
                # A length that is computed from values is anyone's guess. One read off a shape is not.
                if (size := measured(*count)) is not None:
                    yield _apart(Value(count.graph, size[0]), sequence, tracers)
                else:
                    yield count.node is not None
        elif origin.op != "Slice":
            yield _apart(origin, sequence, tracers)


def _combined_masks(mask: Value) -> list[tuple[Value, int]]:
    """Lists the masks that logical ops combine into this one, each with the axis that holds its steps."""

    def operands(found: tuple[Value, int]) -> list[tuple[Value, int]]:
        origin, axis = found
        inputs = origin.inputs if origin.op in _LOGICAL else []
        return [each for operand in inputs for each in mask_origins(operand, axis)]

    return [found for found in walk.reachable(mask_origins(mask, 0), operands) if found[0].op not in _LOGICAL]


def _apart(value: Value, sequence: Value, tracers: tuple[InputTracer, InputTracer]) -> bool:
    """Whether the two come from different inputs, or something has changed the length of only one."""
    inputs_of, resizers_of = (tracer.inputs_behind for tracer in tracers)
    unrelated = bool(inputs_of(value)) and inputs_of(value).isdisjoint(inputs_of(sequence))
    return unrelated or resizers_of(value) != resizers_of(sequence)


def _changes_length(node: Node) -> bool:
    """Whether the node is a convolution or a pooling that does not keep the size."""
    if "padding" not in node.attr or "strides" not in node.attr:
        return False
    return attribute(node, "padding") != "SAME" or max(node.attr["strides"].list.i, default=1) > 1


def _fit(stepping: Stepping, mask: Sequence, inputs: Tensor) -> None:
    graph = stepping.graph
    tensor, was_reversed = _unreversed(stepping, mask)
    flags: Expr = Leaf(tensor, BOOL)
    shape = graph.shape(mask.tensor) or ()
    sizes = [size or ops.size(flags, axis) for axis, size in enumerate(shape) if axis]
    # Measured at its origin, so that both directions of a layer end up with the same mask.
    length = extent(graph, inputs, 0)
    steps = expr(length) if isinstance(length, int) else ops.size(Leaf(length[0]), length[1])
    if was_reversed and is_read_off(Value(graph, tensor), Value(graph, inputs)):
        flags = _last_steps(flags, steps, rank=len(shape))
    fitted = fit_mask(flags, steps, *sizes)
    fitted = ops.shaped(ops.reverse(fitted) if was_reversed else fitted, graph.size(inputs, 0), *shape[1:])
    graph.set_input(mask.unstacker, 0, emitter_at(graph, mask.unstacker)(fitted))


def _last_steps(flags: Expr, steps: Expr, *, rank: int) -> Expr:
    return ops.part(flags, 0, op("Maximum", ops.size(flags, 0) - steps, 0), -1, rank=rank)
