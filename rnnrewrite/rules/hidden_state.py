from collections.abc import Iterator

from rnnrewrite.graph.layers import layer_of
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.values import FLOAT_TYPES, attribute
from rnnrewrite.graph.variables import ASSIGNMENTS
from rnnrewrite.rules.rule import Fault, Rule, Settings, Severity
from rnnrewrite.targets import Capability


class HiddenState(Rule[Module]):
    """A stateful layer keeps its state in a variable, and the target has none.

    ## Why it fails
    Converters freeze variables into constants. A stateful layer then starts afresh on every call, and
    nothing says so.

    ## Fix
    Each variable that the model writes becomes an input `state_in_K` and an output `state_out_K`. Feed
    each output back on the next call. The report says which layer each belongs to.
    """

    code = "RR401"
    name = "hidden-state"
    subject = Module
    spared_by = Capability.TENSORFLOW
    error = "none: the layer forgets its state between calls"

    def find(self, module: Module, settings: Settings) -> Iterator[Fault]:
        for graph, node in module.nodes_behind(
            [*(t.node for t in module.exposed_tensors), *module.state_updates]
        ):
            # Whole numbers are random seeds and counters.
            if node.op in ASSIGNMENTS and attribute(node, "dtype", attribute(node, "T")) in FLOAT_TYPES:
                layer = layer_of(graph, node, graph.inputs(node)[0])
                yield Fault(
                    layer,
                    "is stateful",
                    "its state becomes an input and an output",
                    severity=Severity.FIXED_ON_EXPORT,
                )
