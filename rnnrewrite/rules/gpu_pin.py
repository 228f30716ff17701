from collections.abc import Iterator
from typing import Any

from rnnrewrite.graph.module import Module
from rnnrewrite.rules.rule import Fault, Rule, Settings, Severity
from rnnrewrite.targets import Capability


class GpuPin(Rule[Module]):
    """Nodes or variables are pinned to a GPU.

    ## Why it fails
    `with tf.device("GPU:0")` is saved with the graph. A host without that device refuses to place the
    nodes unless soft placement is on, which it is not in a plain `Session` or in every server.

    ## Fix
    The pin is removed, so the runtime picks the device. Pins to the CPU stay.
    """

    code = "RR106"
    name = "gpu-pin"
    subject = Module
    spared_by = Capability.GPU
    error = "Cannot assign a device for operation ...: was explicitly assigned to /device:GPU:0"

    def find(self, module: Module, settings: Settings) -> Iterator[Fault]:
        holders: list[Any] = [node for graph in module.active_graphs for node in graph.nodes.values()]
        for saved in module.meta_graph.object_graph_def.nodes:
            holders += [getattr(saved, kind) for kind in ("variable", "resource") if saved.HasField(kind)]
        if pinned := [holder for holder in holders if "GPU" in holder.device.upper()]:

            def unpin() -> None:
                for holder in pinned:
                    holder.device = ""

            devices = ", ".join(sorted({holder.device for holder in pinned}))
            severity = Severity.fatal_unless(not settings.target.has(Capability.TENSORFLOW))
            yield Fault(
                "(model)", f"has nodes pinned to {devices}", "the pins are removed", unpin, severity=severity
            )
