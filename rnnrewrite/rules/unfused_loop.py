from collections.abc import Iterator
from functools import partial

from rnnrewrite.graph.layers import layer_of
from rnnrewrite.graph.module import LOOPS, Module
from rnnrewrite.keras.model import KerasModel
from rnnrewrite.recurrence import NotLiftable
from rnnrewrite.recurrence.lift.loop import lift_loop
from rnnrewrite.recurrence.lift.stepping import Stepping
from rnnrewrite.rules.keras_loops import recurrent_layers
from rnnrewrite.rules.rewiring import lower_in_place, remedy
from rnnrewrite.rules.rule import Fault, Rule, Settings, Severity
from rnnrewrite.targets import Capability

_PROBLEM = "is a generic loop"
_DATAFLOW = "convert the model that this was frozen from, or freeze it with lower_control_flow=False"


class UnfusedLoop(Rule[Module | KerasModel]):
    """A recurrent layer is a generic `While` loop, which other runtimes run badly or not at all.

    ## Why it fails
    tf2onnx fuses a loop only if its arithmetic matches one of a few patterns, and never under a mask.
    What is left is an ONNX `Loop`, which is slow in onnxruntime and which TensorRT often cannot build.
    TensorFlow's TFLite converter needs Flex ops for it.

    ## Fix
    The loop's body is evaluated symbolically. If it equals an LSTM, GRU or SimpleRNN step, however it was
    spelled, the loop becomes the target's own form. Any other loop stays as it is, and the report says why.

    With `--target cpu` a loop is no fault, but `convert` still replaces it with a faster form.
    """

    code = "RR301"
    name = "unfused-loop"
    subject = (Module, KerasModel)
    spared_by = Capability.TENSORFLOW
    error = "none: the Loop runs, but is several times slower than the native op"

    def applies(self, part: object, settings: Settings) -> bool:
        # A Keras model's loops are met once it is traced.
        wanted = (
            self.concerns(settings.target) or settings.target.backend.improves({}) or settings.expose_state
        )
        return isinstance(part, Module) and wanted

    def find(self, subject: Module | KerasModel, settings: Settings) -> Iterator[Fault]:
        if isinstance(subject, Module):
            if subject.has_dataflow_loops and self.concerns(settings.target):
                for node in subject.top.find("TensorListGetItem"):
                    yield Fault(layer_of(subject.top, node), "is a loop of Switch and Merge nodes", _DATAFLOW)
            steppings = [Stepping.of(graph, node) for graph, node in subject.find(*LOOPS)]
            faults = [_fault(stepping, settings) for stepping in steppings if stepping.looks_recurrent()]
            yield from (fault for fault in faults if fault and (fault.fix or self.concerns(settings.target)))
        else:
            for layer, reason in recurrent_layers(subject, settings.target.backend):
                native = Fault(
                    layer, _PROBLEM, "becomes the target's own form", severity=Severity.FIXED_ON_EXPORT
                )
                yield _stays(layer, reason) if reason else native


def _stays(layer: str, reason: str) -> Fault:
    return Fault(layer, _PROBLEM, f"stays a loop: {reason}", severity=Severity.TOLERABLE)


def _fault(stepping: Stepping, settings: Settings) -> Fault | None:
    layer, target = stepping.layer(), settings.target
    try:
        lifted = lift_loop(stepping, layer)
    except NotLiftable as reason:
        if settings.expose_state:
            return Fault(layer, _PROBLEM, f"its state cannot be exposed, since {reason}")
        return _stays(layer, str(reason))
    if not settings.expose_state:
        if obstacle := target.backend.obstacle(lifted.cell, lifted.dtype):
            return _stays(layer, obstacle)
        if target.has(Capability.TENSORFLOW) and not target.backend.improves(stepping.node.attr):
            return None
    fix = partial(lower_in_place, stepping.graph, stepping.node, lifted, settings)
    return Fault(layer, _PROBLEM, remedy(lifted, target), fix)
