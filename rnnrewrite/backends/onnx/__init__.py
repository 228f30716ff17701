"""ONNX, for onnxruntime and TensorRT."""

from dataclasses import dataclass, field
from pathlib import Path

from rnnrewrite.backends import Backend
from rnnrewrite.backends.frozen.signature import Frozen
from rnnrewrite.backends.onnx.dialect import Dialect
from rnnrewrite.backends.onnx.lowering import lower_to_onnx, why_not_native
from rnnrewrite.backends.onnx.running import open_onnx
from rnnrewrite.formats.graph_model import DEFAULT_SIGNATURE
from rnnrewrite.options import ExportOptions, Format, ReadOptions
from rnnrewrite.recurrence import Cell, Recurrence, Result
from rnnrewrite.runner import Runner

_ERRORS = {
    "RR101": "Tensorflow op [CudnnRNNV3] is not supported",
    "RR302": "indices element out of data bounds",
}


@dataclass(frozen=True)
class Onnx(Backend):
    formats = (Format.ONNX,)
    flags = ("--opset", "--input-shape", "--tokenizer")
    errors = _ERRORS

    dialect: Dialect = field(default_factory=Dialect)

    def obstacle(self, cell: Cell, dtype: int) -> str | None:
        return why_not_native(cell, dtype, self.dialect)

    def form_of(self, cell: Cell, dtype: int, features: int | None) -> str:
        obstacle = self.obstacle(cell, dtype)
        return f"a loop, since {obstacle}" if obstacle else f"ONNX's {cell.kind.value} op"

    def lower(self, recurrence: Recurrence) -> Result:
        stays_a_loop = self.obstacle(recurrence.cell, recurrence.dtype)
        return super().lower(recurrence) if stays_a_loop else lower_to_onnx(recurrence)

    def write(self, frozen: Frozen, path: Path, format: Format, options: ExportOptions) -> None:
        from rnnrewrite.backends.onnx.writing import write_onnx

        frozen.drop_control_edges()
        frozen.lower(self.lower)
        write_onnx(frozen, path, self.dialect, options.opset)

    def open(self, path: Path, options: ReadOptions) -> dict[str, Runner]:
        return {DEFAULT_SIGNATURE: open_onnx(path)}
