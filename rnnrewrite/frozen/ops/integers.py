"""Spells out the arithmetic on whole numbers that a runtime lacks. All of it is exact."""

import numpy as np

from rnnrewrite.frozen.ops.functions import has_sign_bit
from rnnrewrite.frozen.ops.site import Site
from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, Leaf, op
from rnnrewrite.graph.ports import output_types
from rnnrewrite.graph.values import DOUBLE, FLOAT, INT32, INT64, attribute

_LOWEST = -(2**31)


def sign_bit(site: Site) -> Expr | None:
    """Recognises `bitcast(x) & 0x80000000`, by which Keras's argmax and signbit find a negative zero."""
    bits = site.producer(0, "Bitcast")
    if bits is None or attribute(bits, "T") != FLOAT or site.integers(1) != [_LOWEST]:
        return None
    return ops.cast(has_sign_bit(Leaf(site.graph.inputs(bits)[0])), INT32) * _LOWEST


def quotient_through_doubles(site: Site) -> Expr | None:
    """Recognises `cast(a / b)` of two int32 tensors, which TensorFlow divides as float64."""
    division = site.producer(0, "RealDiv")
    if division is None or attribute(division, "T") != DOUBLE:
        return None
    operands: list[Expr] = []
    for tensor in site.graph.inputs(division):
        cast, known = site.graph.producer(tensor, "Cast"), site.graph.integers(tensor)
        if cast is not None and attribute(cast, "SrcT") == INT32:
            operands.append(Leaf(site.graph.inputs(cast)[0]))
        elif known and site.graph.shape(tensor) == () and abs(known[0]) < -_LOWEST:
            operands.append(ops.constant(known[0], INT32))
        else:
            return None
    wanted = site.attribute("DstT")
    if wanted == FLOAT:
        return op("RealDiv", *(ops.cast(each, FLOAT) for each in operands))
    return ops.cast(op("TruncateDiv", *operands), wanted) if wanted in (INT32, INT64) else None


def without_widening(site: Site) -> Expr | None:
    """Recognises indices that are int64 only on their way into a cast, a gather or a `one_hot`."""
    position = int(site.node.op == "GatherV2")
    maker = site.producer(position, "ArgMax", "ArgMin", "Cast")
    if maker is None or attribute(maker, "DstT", attribute(maker, "output_type", INT64)) != INT64:
        return None
    if maker.op != "Cast":
        narrow: Expr = Site(site.graph, maker).again(output_type=INT32)
    elif attribute(maker, "SrcT") == INT32:
        narrow = Leaf(site.graph.inputs(maker)[0])
    else:
        return None
    return site.again(*site.operands[:position], narrow)


def in_int32(site: Site) -> Expr:
    """Computes on 8 or 16 bits in int32. A result of the operands' type wraps on its way back."""
    narrow = site.attribute("T")
    operands = (ops.cast(x, INT32) if site.dtype(at) == narrow else x for at, x in enumerate(site.operands))
    result = site.again(*operands)
    return ops.cast(result, narrow) if output_types(site.node)[0][2] == narrow else result


def matrix_product(site: Site) -> Expr:
    left, right = (
        ops.transpose(operand, 1, 0) if site.attribute(f"transpose_{side}") else operand
        for side, operand in zip("ab", site.operands)
    )
    return op("Sum", ops.expand(left, 2) * right, 1)


def place_of_extreme(site: Site) -> Expr:
    x, axis = site.operands
    extreme = op(site.node.op.removeprefix("Arg"), x, axis, keep_dims=True)
    flags = ops.cast(op("Equal", x, extreme), FLOAT)
    return op("ArgMax", flags, axis, output_type=site.attribute("output_type", INT64))


def magnitude(site: Site) -> Expr:
    (x,) = site.operands
    return ops.select(op("Less", x, 0), 0 - x, x)


def sign(site: Site) -> Expr:
    (x,) = site.operands
    return ops.cast(op("Greater", x, 0), site.dtype()) - ops.cast(op("Less", x, 0), site.dtype())


def floored_quotient(site: Site) -> Expr:
    """tf2onnx rounds towards zero, so `-(-samples // step)` would count a frame too few."""
    x, y = site.operands
    truncated = op("Div", x, y)
    return truncated - ops.cast(op("NotEqual", x - truncated * y, op("FloorMod", x, y)), site.dtype())


def long_division(site: Site) -> Expr:
    """Divides int64 by taking float32 estimates of the quotient off, each good for some 20 bits."""
    rest, divisor = site.operands
    # A divisor of 0 makes the remainder at the end raise.
    rough = ops.cast(ops.select(op("Equal", divisor, 0), 1, divisor), FLOAT)
    quotient = ops.constant(0, INT64)
    for _ in range(3):
        estimate = ops.cast(op("RealDiv", ops.cast(rest, FLOAT), rough) * (1 - 2**-21), INT64)
        quotient, rest = quotient + estimate, rest - estimate * divisor
    remainder = op("FloorMod", rest, divisor)
    last = op("RealDiv", ops.cast(rest, FLOAT) - ops.cast(remainder, FLOAT), rough)
    return quotient + ops.cast(op("Round", last), INT64)


def truncated_quotient(site: Site) -> Expr:
    x, y = site.operands
    return op("FloorDiv", x - _truncated_remainder(x, y), y)


def truncated_remainder(site: Site) -> Expr:
    return _truncated_remainder(*site.operands)


def _truncated_remainder(x: Expr, y: Expr) -> Expr:
    """Returns the remainder that has the sign of x."""
    size = op("FloorMod", op("Abs", x), op("Abs", y))
    return ops.select(op("Less", x, 0), 0 - size, size)


def bitwise(site: Site) -> Expr:
    """Spreads the bits along a new axis to find those that both operands have. The rest follows by sums."""
    x, y = site.operands
    width = 64 if site.dtype() == INT64 else 32
    powers = ops.constant(2 ** np.arange(width - 1), site.dtype())

    def bits(value: Expr) -> Expr:
        # The remainder by 2^(k+1) reaches 2^k if bit k is set. The top power has no double, so it is apart.
        low = ops.select(op("Less", value, 0), value - lowest, value)
        lower = op("FloorMod", ops.expand(low, -1), ops.rows(powers, 1, None))
        return op("GreaterEqual", ops.concat([lower, ops.expand(low, -1)], -1), powers)

    lowest = ops.constant(-(2 ** (width - 1)), site.dtype())
    shared = ops.cast(op("LogicalAnd", bits(x), bits(y)), site.dtype()) * powers
    both_negative = ops.cast(op("LogicalAnd", op("Less", x, 0), op("Less", y, 0)), site.dtype())
    # A running sum stays in integers, where onnxruntime's ReduceSum goes through float64.
    both = op("GatherV2", op("Cumsum", shared, -1), width - 2, -1) + both_negative * lowest
    if site.node.op == "BitwiseAnd":
        return both
    return x - both + y if site.node.op == "BitwiseOr" else (x - both) + (y - both)


def shifted(site: Site) -> Expr:
    """TensorFlow clamps the distance to the width of the type."""
    x, distance = site.operands
    width = 64 if site.dtype() == INT64 else 32
    distance = ops.cast(op("Minimum", op("Maximum", distance, 0), width - 1), INT32)
    powers = ops.constant([*(2**bit for bit in range(width - 1)), -(2 ** (width - 1))], site.dtype())
    if site.node.op == "LeftShift":
        return x * ops.gather(powers, distance)
    moved = op("FloorDiv", x, ops.gather(powers, op("Minimum", distance, width - 2)))
    return op("FloorDiv", moved, ops.cast(op("Equal", distance, width - 1), site.dtype()) + 1)
