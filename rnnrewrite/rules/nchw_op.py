from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from rnnrewrite.graph import ops
from rnnrewrite.graph.emit import replace
from rnnrewrite.graph.expr import Expr, Leaf, Operation
from rnnrewrite.graph.graph import Graph
from rnnrewrite.graph.layers import layer_of
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.ports import output_types
from rnnrewrite.graph.values import Node, attribute
from rnnrewrite.rules.rule import Fault, Rule, Settings, Severity
from rnnrewrite.targets import Capability, Target


@dataclass(frozen=True)
class _Roles:
    """Which operands follow the data format."""

    images: tuple[int, ...] = (0,)
    vectors: tuple[int, ...] = ()
    """Inputs with one entry per axis."""
    gives_image: bool = True


_ROLES = {
    name: roles
    for names, roles in {
        "Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D AvgPool AvgPool3D SpaceToDepth DepthToSpace "
        "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": _Roles(),
        "MaxPoolV2": _Roles(vectors=(1, 2)),
        "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput": _Roles((2,), (0,)),
        "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter": _Roles(
            (0, 2), gives_image=False
        ),
        "MaxPoolGrad MaxPool3DGrad": _Roles((0, 1, 2)),
        "AvgPoolGrad AvgPool3DGrad": _Roles((1,), (0,)),
        "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3": _Roles((0, 1)),
    }.items()
    for name in names.split()
}
_LAST = {"NCHW": "NHWC", "NCDHW": "NDHWC"}


class NchwOp(Rule[Module]):
    """A channels-first convolution, pooling or batch normalisation.

    ## Why it fails
    TensorFlow's stock CPU kernels take channels last only. oneDNN accepts both, which hides the fault on
    many x86 hosts until the model reaches another.

    ## Fix
    The op becomes channels-last between two transposes, and transposes that meet cancel, across
    activations too. The model's inputs and outputs keep their layout.
    """

    code = "RR203"
    name = "nchw-op"
    subject = Module
    spared_by = Capability.GPU
    error = "The Conv2D op currently only supports the NHWC tensor format on the CPU"

    def find(self, module: Module, settings: Settings) -> Iterator[Fault]:
        for graph in module.active_graphs:
            yield from (_fault(graph, node, settings.target) for node in channels_first_nodes(graph))


def _fault(graph: Graph, node: Node, target: Target) -> Fault:
    layout = attribute(node, "data_format")
    layer, problem = layer_of(graph, node, *graph.inputs(node)[1:2]), f"uses {node.op} in {layout}"
    if node.op not in _ROLES or layout not in _LAST:
        return Fault(layer, problem, "no channels-last form of it is known; export it channels-last")
    runs = target.has(Capability.NCHW_BATCH_NORM if "BatchNorm" in node.op else Capability.NCHW_CONVOLUTIONS)
    return Fault(
        layer,
        problem,
        "becomes channels-last",
        partial(_fix, graph, node),
        severity=Severity.fatal_unless(runs),
    )


def channels_first_nodes(graph: Graph) -> list[Node]:
    labelled = (node for node in graph.nodes.values() if "data_format" in node.attr)
    return [
        node for node in labelled if node.attr["data_format"].s.startswith(b"NC") and "BiasAdd" not in node.op
    ]


def to_last(value: Expr, rank: int) -> Expr:
    return ops.transpose(value, 0, *range(2, rank), 1)


def to_first(value: Expr, rank: int) -> Expr:
    return ops.transpose(value, 0, rank - 1, *range(1, rank - 1))


def _fix(graph: Graph, node: Node) -> None:
    roles, layout = _ROLES[node.op], attribute(node, "data_format")
    rank = len(layout)
    order = [0, *range(2, rank), 1]
    attrs: dict[str, Any] = {name: value for name, value in node.attr.items() if not name.startswith("_")}
    attrs["data_format"] = _LAST[layout]
    for name in attrs.keys() & {"strides", "ksize", "dilations", "explicit_paddings"}:
        entries = list(attrs[name].list.i)
        each = len(entries) // rank
        attrs[name] = [entries[axis * each + side] for axis in order for side in range(each)]
    inputs: list[Expr] = []
    for position, tensor in enumerate(graph.inputs(node)):
        if position in roles.images:
            inputs.append(to_last(Leaf(tensor, node.attr["T"].type), rank))
        elif position in roles.vectors and (known := graph.integers(tensor)) and len(known) == rank:
            inputs.append(ops.vector(*(known[axis] for axis in order)))
        else:
            inputs.append(ops.gather(Leaf(tensor), order) if position in roles.vectors else Leaf(tensor))
    moved = Operation(node.op, tuple(inputs), attrs)
    outputs = {position: moved[position] for position in range(len(output_types(node)))}
    replace(graph, node, outputs | ({0: to_first(moved, rank)} if roles.gives_image else {}))
