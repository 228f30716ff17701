from collections.abc import Iterator
from functools import partial

from rnnrewrite.backends.onnx.lowering import why_not_native
from rnnrewrite.backends.tensorflow.cpu import TUNED
from rnnrewrite.graph.layers import layer_of
from rnnrewrite.graph.module import LOOPS, Module
from rnnrewrite.keras.model import KerasModel
from rnnrewrite.keras.passes.cells import recurrent_layers
from rnnrewrite.recurrence import NotLiftable
from rnnrewrite.recurrence.lift.loop import lift_loop
from rnnrewrite.recurrence.lift.stepping import Stepping
from rnnrewrite.rules.rewiring import lower_in_place, remedy
from rnnrewrite.rules.rule import Fault, Rule, Settings
from rnnrewrite.targets import ONNX_TARGETS, Target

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
    targets = ONNX_TARGETS | {Target.LITERT}
    error = "none: the Loop runs, but is several times slower than the native op"
    error_on = {
        Target.TENSORRT: "none that is fixed: the engine fails to build, or returns unpadded values",
        Target.LITERT: "Lowering tensor list ops is failed. Please consider using Select TF ops",
    }

    def applies(self, part: object, settings: Settings) -> bool:
        # A Keras model's loops are met once it is traced.
        wanted = settings.target in self.targets or settings.target is Target.CPU or settings.expose_state
        return isinstance(part, Module) and wanted

    def find(self, subject: Module | KerasModel, settings: Settings) -> Iterator[Fault]:
        if isinstance(subject, Module):
            if subject.has_dataflow_loops and settings.target in self.targets:
                for node in subject.top.find("TensorListGetItem"):
                    yield Fault(layer_of(subject.top, node), "is a loop of Switch and Merge nodes", _DATAFLOW)
            steppings = [Stepping.of(graph, node) for graph, node in subject.find(*LOOPS)]
            faults = [_fault(stepping, settings) for stepping in steppings if stepping.looks_recurrent()]
            yield from (
                fault for fault in faults if fault and (fault.fix or settings.target is not Target.CPU)
            )
        else:
            for layer, reason in recurrent_layers(subject):
                native = Fault(layer, _PROBLEM, "becomes the target's own form", fixed_on_export=True)
                yield _stays(layer, reason) if reason else native


def _stays(layer: str, reason: str) -> Fault:
    return Fault(layer, _PROBLEM, f"stays a loop: {reason}", tolerable=True)


def _fault(stepping: Stepping, settings: Settings) -> Fault | None:
    layer, target = stepping.layer(), settings.target
    try:
        lifted = lift_loop(stepping, layer)
    except NotLiftable as reason:
        if settings.expose_state:
            return Fault(layer, _PROBLEM, f"its state cannot be exposed, since {reason}")
        return _stays(layer, str(reason))
    if not settings.expose_state:
        if target in ONNX_TARGETS and (obstacle := why_not_native(lifted.cell, lifted.dtype, target)):
            return _stays(layer, obstacle)
        if target is Target.CPU and TUNED in stepping.node.attr:
            return None
    fix = partial(lower_in_place, stepping.graph, stepping.node, lifted, settings)
    return Fault(layer, _PROBLEM, remedy(lifted, target), fix)
