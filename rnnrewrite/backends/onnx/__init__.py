"""ONNX, for onnxruntime, OpenVINO and TensorRT."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from rnnrewrite.backends import Backend, Silent
from rnnrewrite.backends.onnx.dialect import Dialect
from rnnrewrite.backends.onnx.inside import open_inside
from rnnrewrite.backends.onnx.loops import has_no_planned_end
from rnnrewrite.backends.onnx.lowering import lower_to_onnx, why_not_native, why_not_on_cudnn
from rnnrewrite.backends.onnx.running import open_onnx
from rnnrewrite.frozen.noise import keep_draws_apart
from rnnrewrite.frozen.ops.enforcing import enforce_demands
from rnnrewrite.frozen.ops.site import Runtime, Site
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.graph.module import LOOPS
from rnnrewrite.options import ExportOptions, Format, ReadOptions
from rnnrewrite.recurrence import Cell, Lifted, Recurrence, Result
from rnnrewrite.recurrence.lift.stepping import Stepping
from rnnrewrite.recurrence.marker import markers
from rnnrewrite.runner import Runner
from rnnrewrite.sources.graph_model import DEFAULT_SIGNATURE

_UNSUPPORTED = "Tensorflow op [{}] is not supported"
_ERRORS: dict[str, str | Silent] = {
    "RR101": _UNSUPPORTED.format("CudnnRNNV3"),
    "RR102": Silent("tf2onnx passes over the twin, and makes a Loop of a layer that has a mask"),
    "RR103": _UNSUPPORTED.format("CudnnRNNCanonicalToParams"),
    "RR104": _UNSUPPORTED.format("CudnnRNNV2"),
    "RR105": _UNSUPPORTED.format("CudnnRNNV3"),
    "RR202": Silent("the model cannot be run on a CPU to compare the ONNX file with"),
    "RR203": Silent("the model cannot be run on a CPU to compare the ONNX file with"),
    "RR302": "indices element out of data bounds",
    "RR501": _UNSUPPORTED.format("..."),
}


@dataclass(frozen=True)
class Onnx(Backend):
    formats = (Format.ONNX,)
    flags = ("--opset", "--input-shape", "--tokenizer", "--quantize")
    errors = _ERRORS

    dialect: Dialect = field(default_factory=Dialect)
    opener: Callable[[Path], Runner] = open_onnx
    """Opens a file on the runtime that verifies it."""

    def obstacle(self, cell: Cell, dtype: int) -> str | None:
        return why_not_native(cell, dtype, self.dialect)

    def form_of(self, layer: Lifted) -> str:
        obstacle = self.obstacle(layer.cell, layer.dtype)
        return f"a loop, since {obstacle}" if obstacle else f"ONNX's {layer.cell.kind.value} op"

    @property
    def runtime(self) -> Runtime:
        return Runtime.ONNX

    @property
    def lacking_ops(self) -> frozenset[str]:
        return self.dialect.inexact_ops

    def lacks(self, site: Site) -> str | None:
        is_planned_loop = self.dialect.plans_ahead and site.node.op in LOOPS
        if is_planned_loop and has_no_planned_end(Stepping.of(site.graph, site.node)):
            return "a loop with a list that grows to no fixed length"
        return site.node.op if self.dialect.lacks(site.node) else None

    def needs_fixed_sizes(self, site: Site) -> bool:
        drops_any_axis = site.node.op == "Squeeze" and not site.listed("squeeze_dims")
        return self.dialect.needs_ranks and drops_any_axis and None in (site.shape() or ())

    @property
    def has_integer_kernels(self) -> bool:
        return self.dialect.has_int8_lstm

    def write(self, frozen: Frozen, path: Path, format: Format, options: ExportOptions) -> None:
        from rnnrewrite.backends.onnx.writing import write_onnx

        dialect = self.dialect if options.calibration else replace(self.dialect, has_int8_lstm=False)
        may_be_empty = bool(frozen.dynamic_inputs())

        def fails_on_no_steps(recurrence: Recurrence) -> bool:
            return may_be_empty and not self.obstacle(recurrence.cell, recurrence.dtype)

        def lower(recurrence: Recurrence) -> Result:
            if self.obstacle(recurrence.cell, recurrence.dtype):
                return self.lower(recurrence)
            return lower_to_onnx(recurrence, dialect, may_be_empty=may_be_empty)

        keep_draws_apart(frozen)
        enforce_demands(frozen, Runtime.ONNX | dialect.own_rows, fails_on_no_steps)
        self._tell_where_nodes_run(frozen)
        layers = frozen.layers_as_json()
        frozen.lower(lower)
        write_onnx(frozen, path, dialect, options, layers)

    def _tell_where_nodes_run(self, frozen: Frozen) -> None:
        for _, _, layer in markers(frozen.module):
            if self.obstacle(layer.cell, layer.dtype):
                continue
            if self.dialect.has_only_cudnn and (reason := why_not_on_cudnn(layer)):
                frozen.warnings.append(
                    f"{layer.layer}: {self.dialect.runtime} runs it on the CPU, since {reason}"
                )
            if layer.cell.peepholes:
                frozen.notes.append(f"{layer.layer} has peepholes: for OpenVINO, use --target openvino")

    def open_inside(self, path: Path) -> Runner:
        return open_inside(path)

    def open(self, path: Path, options: ReadOptions) -> dict[str, Runner]:
        return {DEFAULT_SIGNATURE: self.opener(path)}
