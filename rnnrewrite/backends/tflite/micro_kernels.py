"""Spells a lowered signature for the kernels of TFLite Micro, many of which take floats only."""

from collections.abc import Iterator

import numpy as np

from rnnrewrite.errors import RefusedError
from rnnrewrite.frozen.ops.demands import FIRST_ROUNDED_INTEGER
from rnnrewrite.frozen.ops.enforcing import enforce
from rnnrewrite.frozen.ops.expansions import operand_type
from rnnrewrite.frozen.ops.site import Runtime, Site, live_nodes
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.graph import ops
from rnnrewrite.graph.emit import emitter_at, replace
from rnnrewrite.graph.expr import Expr, Leaf, Operation, op
from rnnrewrite.graph.ports import op_definition, output_types
from rnnrewrite.graph.values import BOOL, FLOAT, INT32, attribute

_ONLY_FOR_FLOATS = {
    BOOL: "BroadcastTo ConcatV2 Fill GatherNd GatherV2 Pad ReverseV2 SelectV2 Tile Transpose Unpack".split(),
    INT32: "Abs ArgMax ArgMin Cumsum FloorDiv FloorMod GatherNd GatherV2 Max Min Neg Sum Transpose".split(),
}
_ON_FLAGS = {"All": "Min", "Any": "Max"}
_TRANSFORMS = ("AudioSpectrogram", "RFFT", "RFFT2D", "RFFT3D")


def nan_where_clamped(values: Expr) -> Expr:
    """Its kernels clamp an infinity to the largest float. In a sum, two would have cancelled to NaN."""
    largest = float(np.finfo(np.float32).max)
    return ops.select(op("Equal", op("Abs", values), largest), float("nan"), values)


def keep_nan_in_transforms(frozen: Frozen) -> None:
    """One infinite sample makes NaN of a spectrum in TensorFlow."""
    for graph, node in list(frozen.module.find(*_TRANSFORMS)):
        if attribute(node, "Treal", FLOAT) == FLOAT:
            signal = Leaf(graph.inputs(node)[0])
            is_finite = op("Less", op("Abs", signal), float(np.finfo(np.float32).max))
            graph.set_input(node, 0, emitter_at(graph, node)(ops.select(is_finite, signal, float("nan"))))
    frozen.commit()


def avoid_missing_kernels(frozen: Frozen) -> None:
    """Computes on flags and integers as floats. A call fails on an integer that a float would round."""
    enforce(frozen, Runtime.MICRO, _rounded_integers)
    for graph in frozen.module.graphs:
        for node in list(live_nodes(graph)):
            site = Site(graph, node)
            if spelling := _through_floats(site) or _by_arithmetic(site):
                replace(graph, node, dict(enumerate(spelling)))
    frozen.commit()


def _missing_type(site: Site) -> int | None:
    """Returns the type of a node's operands, if its kernel lacks that."""
    if site.node.op in _ON_FLAGS:
        return BOOL
    lacking = (dtype for dtype, kinds in _ONLY_FOR_FLOATS.items() if site.node.op in kinds)
    return next((dtype for dtype in lacking if dtype == operand_type(site.node)), None)


def _values(site: Site) -> list[int]:
    """Lists the positions of the operands that are no axes, indices or conditions."""
    if site.node.op == "ConcatV2":
        return list(range(len(site.operands) - 1))
    if site.node.op in _ON_FLAGS:
        return [0]
    arguments = op_definition(site.node.op).input_arg
    return [at for at, argument in enumerate(arguments) if argument.type_attr in ("T", "Tparams")]


def _rounded_integers(site: Site) -> Iterator[Expr]:
    for position in _values(site) if _missing_type(site) == INT32 else ():
        if any(abs(each) >= FIRST_ROUNDED_INTEGER for each in site.integers(position) or ()):
            raise RefusedError(
                f"TFLite Micro computes op {site.node.op} (node {site.node.name!r}) in floats, "
                "and it has a constant of 2^24 or more; use --target litert"
            )
        sizes = op("Abs", ops.cast(site.operands[position], FLOAT))
        is_total = site.node.op in ("Cumsum", "Sum")
        yield op("GreaterEqual", site.again(sizes) if is_total else sizes, FIRST_ROUNDED_INTEGER)


def _through_floats(site: Site) -> list[Expr] | None:
    if (dtype := _missing_type(site)) is None:
        return None
    operands = list(site.operands)
    for at in _values(site):
        # Flags are selected, since the converter would undo a cast.
        as_float = ops.select(operands[at], ops.constant(1, FLOAT), 0)
        operands[at] = as_float if dtype == BOOL else ops.cast(operands[at], FLOAT)
    result = Operation(_ON_FLAGS.get(site.node.op, site.node.op), tuple(operands), site.again().attrs)
    return [
        op("Greater", result[at], 0.5) if wanted == BOOL else ops.cast(result[at], wanted)
        for at, (_, _, wanted) in enumerate(output_types(site.node))
    ]


def _by_arithmetic(site: Site) -> list[Expr] | None:
    if site.node.op == "SelectV2" and site.attribute("T") == INT32:
        flags, chosen, otherwise = site.operands
        return [otherwise + ops.cast(flags, INT32) * (chosen - otherwise)]
    is_equality = site.node.op == "Equal" and site.attribute("T") == INT32
    if is_equality and any(len(site.integers(at) or ()) > 1 for at in (0, 1)):
        # The converter makes a OneHot of a comparison with the numbers from 0 on.
        return [op("Equal", site.operands[0] - site.operands[1], 0)]
    return None
