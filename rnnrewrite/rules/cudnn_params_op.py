from collections.abc import Iterator
from functools import partial

from rnnrewrite.graph import ops
from rnnrewrite.graph.emit import replace
from rnnrewrite.graph.expr import Expr, Leaf
from rnnrewrite.graph.graph import Graph
from rnnrewrite.graph.layers import layer_of
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.values import Node
from rnnrewrite.options import GateOrder
from rnnrewrite.recurrence import NotLiftable
from rnnrewrite.recurrence.lift.cudnn_node import FORWARD_OPS, PARAMS_OPS, Layout
from rnnrewrite.recurrence.lift.cudnn_weights import Buffer
from rnnrewrite.rules.cudnn_op import runs_on_rocm
from rnnrewrite.rules.rule import Fault, Rule, Settings, Severity
from rnnrewrite.targets import Capability


class CudnnParamsOp(Rule[Module]):
    """An op that measures, packs or unpacks cuDNN's parameter buffer.

    ## Why it fails
    `tf.contrib.cudnn_rnn` puts `CudnnRNNParamsSize`, `CudnnRNNCanonicalToParams` and
    `CudnnRNNParamsToCanonical` into a model's initialiser and saver. They have GPU kernels only, so the
    checkpoint cannot even be restored elsewhere. DirectML has the last two.

    ## Fix
    The ops only copy. They become a constant, a concatenation or slices.
    """

    code = "RR103"
    name = "cudnn-params-op"
    subject = Module
    error = "No OpKernel was registered to support Op 'CudnnRNNCanonicalToParams'"

    def find(self, module: Module, settings: Settings) -> Iterator[Fault]:
        kept = settings.target.has(Capability.MIOPEN) and settings.gate_order is GateOrder.MIOPEN
        if kept and all(runs_on_rocm(*place, settings) for place in module.find(*FORWARD_OPS)):
            return
        for graph, node in module.find(*PARAMS_OPS):
            # The saver's nodes lie outside the layer's scope, but each copies to or from its variable.
            neighbours = [
                *graph.inputs(node)[3:4],
                *(graph.inputs(user)[0] for user in graph.users(node.name) if user.op.startswith("Assign")),
            ]
            layer, problem = layer_of(graph, node, *reversed(neighbours)), f"uses {node.op}"
            try:
                outputs = dict(enumerate(_outputs(graph, node)))
            except NotLiftable as reason:
                yield Fault(layer, problem, str(reason))
            else:
                runs = settings.target.has(Capability.PACKS_PARAMS) and node.op != "CudnnRNNParamsSize"
                fix = partial(replace, graph, node, outputs)
                yield Fault(layer, problem, "becomes plain copies", fix, Severity.fatal_unless(runs))


def _outputs(graph: Graph, node: Node) -> list[Expr]:
    dtype, inputs = node.attr["T"].type, graph.inputs(node)
    sizes = [size for tensor in inputs[:3] for size in graph.integers(tensor) or ()]
    if len(sizes) != 3:
        raise NotLiftable("its sizes are not constants")
    layout = Layout.of(node, *sizes)
    if node.op == "CudnnRNNParamsSize":
        return [ops.constant([layout.size], node.attr["S"].type)]
    regions = layout.regions()
    if layout.skips_input:
        raise NotLiftable(
            "cuDNN does not document the canonical weights of skip_input; save the opaque variable"
        )
    if "ToCanonical" in node.op:
        return [Buffer(graph, inputs[3], dtype).read(region) for region in regions]
    if len(inputs[3:]) != len(regions):
        raise NotLiftable(f"it packs {len(inputs[3:])} tensors, and its sizes call for {len(regions)}")
    return [
        ops.concat([ops.reshape(Leaf(t, dtype), region.length) for t, region in zip(inputs[3:], regions)], 0)
    ]
