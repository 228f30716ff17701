"""The attributes that all cuDNN ops share, and the layout of their parameter buffer."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from rnnrewrite.graph.ops import Size
from rnnrewrite.graph.values import Node, attribute
from rnnrewrite.options import GateOrder
from rnnrewrite.recurrence import Cell, Kind, NotLiftable
from rnnrewrite.recurrence.activations import RELU

FORWARD_OPS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
BACKWARD_OPS = ("CudnnRNNBackprop", "CudnnRNNBackpropV2", "CudnnRNNBackpropV3")
PARAMS_OPS = (
    "CudnnRNNParamsSize",
    "CudnnRNNCanonicalToParams",
    "CudnnRNNCanonicalToParamsV2",
    "CudnnRNNParamsToCanonical",
    "CudnnRNNParamsToCanonicalV2",
)

STORED_AT = {
    (Kind.LSTM, GateOrder.CUDNN): (0, 1, 2, 3),
    (Kind.LSTM, GateOrder.MIOPEN): (0, 1, 3, 2),
    (Kind.GRU, GateOrder.CUDNN): (1, 0, 2),
    (Kind.GRU, GateOrder.MIOPEN): (0, 1, 2),
    (Kind.RNN, GateOrder.CUDNN): (0,),
    (Kind.RNN, GateOrder.MIOPEN): (0,),
}
"""Where the buffer has each gate of `Kind`'s order. Each is its own inverse."""

_KINDS = {"lstm": Kind.LSTM, "gru": Kind.GRU, "rnn_tanh": Kind.RNN, "rnn_relu": Kind.RNN}


def kind_of(node: Node) -> Kind:
    if (mode := attribute(node, "rnn_mode", "lstm")) not in _KINDS:
        raise NotLiftable(f"its rnn_mode {mode!r} is unknown")
    return _KINDS[mode]


def directions_of(node: Node) -> int:
    return 2 if attribute(node, "direction") == "bidirectional" else 1


@dataclass(frozen=True)
class Region:
    role: str
    """"W", "R", "projection", "bW" or "bR"."""
    layer: int
    direction: int
    shape: tuple[Size, ...]
    offset: Size
    length: Size


@dataclass(frozen=True)
class Layout:
    cell: Cell
    layers: int
    directions: int
    features: Size
    skips_input: bool
    """The first layer has no input matrices: its input enters every gate as it is."""

    @staticmethod
    def of(node: Node, layers: int, units: int, features: Size) -> "Layout":
        kind, projected = kind_of(node), attribute(node, "num_proj", 0)
        if projected not in (0, units) and kind is not Kind.LSTM:
            raise NotLiftable("it has a projection, which cuDNN defines for LSTMs only")
        projected = projected if 0 < projected != units else None
        cell = Cell(kind, units, reset_after=kind is Kind.GRU, projected_units=projected)
        if attribute(node, "rnn_mode") == "rnn_relu":
            cell = Cell(kind, units, candidate=RELU)
        mode = attribute(node, "input_mode", "linear_input")
        if mode == "auto_select" and not isinstance(features, int):
            raise NotLiftable("auto_select depends on the input's width, which is not in the graph")
        if mode == "skip_input" and isinstance(features, int) and features != units:
            raise NotLiftable(f"skip_input needs as many input features ({features}) as units ({units})")
        skips_input = mode == "skip_input" or (mode == "auto_select" and features == units)
        return Layout(cell, layers, directions_of(node), features, skips_input)

    def _blocks(self, order: GateOrder) -> Iterator[tuple[str, int, int]]:
        directions = range(self.directions)
        for roles in (("W", "R", "projection"), ("bW", "bR")):
            for layer in range(self.layers):
                if order is GateOrder.MIOPEN:
                    yield from ((role, layer, direction) for role, direction in product(roles, directions))
                else:
                    yield from ((role, layer, direction) for direction, role in product(directions, roles))

    def regions(self, order: GateOrder = GateOrder.CUDNN) -> list[Region]:
        """Each gate's matrix or bias, as stored."""
        cell, regions = self.cell, list[Region]()
        output_width = cell.state_widths[0]
        offset: Size = 0
        for role, layer, direction in self._blocks(order):
            features = self.directions * output_width if layer else self.features
            shapes: dict[str, list[tuple[Size, ...]]] = {
                "W": [(cell.units, features)] * (0 if self.skips_input and not layer else cell.kind.gates),
                "R": [(cell.units, output_width)] * cell.kind.gates,
                "projection": [(output_width, cell.units)] if cell.projected_units else [],
            }
            for shape in shapes.get(role, [(cell.units,)] * cell.kind.gates):
                length = shape[0] * shape[1] if len(shape) == 2 else shape[0]
                regions.append(Region(role, layer, direction, shape, offset, length))
                offset = offset + length
        return regions

    @property
    def size(self) -> Size:
        last = self.regions()[-1]
        return last.offset + last.length
