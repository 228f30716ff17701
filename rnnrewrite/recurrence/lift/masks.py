"""What the graph shows about a mask: where its steps come from, and whether it is right-padded."""

from collections.abc import Iterator

from rnnrewrite.graph.trace import Value, origins
from rnnrewrite.graph.values import attribute
from rnnrewrite.recurrence.lift.symbolic import fill_value


def mask_origins(mask: Value, axis: int) -> Iterator[tuple[Value, int]]:
    """The values that the mask is a rearrangement of, each with the axis that holds the steps."""
    for origin in origins(mask):
        earlier = axis if origin.op == "Cast" else _axis_before(origin, axis)
        if earlier is None:
            yield origin, axis
        else:
            yield from mask_origins(origin.inputs[0], earlier)


def _axis_before(value: Value, axis: int) -> int | None:
    """Returns where an axis was in the operand, if the value only rearranges the operand's axes."""
    if value.op == "Squeeze":
        assert value.node is not None
        removed = list(value.node.attr["squeeze_dims"].list.i) if "squeeze_dims" in value.node.attr else []
        if len(removed) != 1 or removed[0] < 0:
            return None
        return axis + 1 if removed[0] <= axis else axis
    if value.op not in ("Transpose", "ExpandDims"):
        return None
    if (setting := value.graph.integers(value.inputs[1].tensor)) is None:
        return None
    if value.op == "Transpose":
        return setting[axis]
    added = setting[0]
    if added == -1 or added > axis:
        return axis
    return axis - 1 if 0 <= added < axis else None


def sequence_mask_limit(value: Value, axis: int) -> Value | None:
    """Finds n, if the value is `range(n) < lengths[:, None]` with its steps on the given axis."""
    if value.op != "Less" or axis != 1 or len(value.graph.shape(value.tensor) or ()) > 2:
        return None
    steps, lengths = value.inputs
    count = steps.graph.producer(steps.tensor, "Range")
    if count is None or not _is_column(lengths):
        return None
    start, limit, stride = steps.graph.inputs(count)
    counts_up = (steps.graph.integers(start), steps.graph.integers(stride)) == ([0], [1])
    return Value(steps.graph, limit) if counts_up else None


def _is_column(value: Value) -> bool:
    graph, tensor = value
    while (cast := graph.producer(tensor, "Cast")) is not None:
        tensor = graph.inputs(cast)[0]
    expansion = graph.producer(tensor, "ExpandDims")
    added = expansion and graph.integers(graph.inputs(expansion)[1])
    return added in ([1], [-1]) or graph.size(tensor, -1) == 1


def is_right_padded(mask: Value, axis: int = 0) -> bool:
    return all(
        sequence_mask_limit(origin, at) is not None or _keeps_right_padding(origin, at)
        for origin, at in mask_origins(mask, axis)
    )


def _keeps_right_padding(value: Value, axis: int) -> bool:
    """Whether the value is a slice of a right-padded mask, or one extended with masked steps."""
    inputs = value.inputs
    if value.op == "ConcatV2":
        extends = value.graph.integers(inputs[-1].tensor) == [axis] and attribute(value.node, "N") == 2
        return extends and fill_value(inputs[1]) == 0 and is_right_padded(inputs[0], axis)
    return value.op == "Slice" and is_right_padded(inputs[0], axis)
