"""TFLite flatbuffers, for LiteRT."""

from pathlib import Path

from rnnrewrite.backends import Backend
from rnnrewrite.backends.frozen.signature import Frozen
from rnnrewrite.backends.tflite.running import open_tflite
from rnnrewrite.formats.graph_model import DEFAULT_SIGNATURE
from rnnrewrite.options import ExportOptions, Format, ReadOptions
from rnnrewrite.recurrence import Cell
from rnnrewrite.runner import Runner

_ERRORS = {
    "RR101": "'tf.CudnnRNNV3' op is neither a custom op nor a flex op",
    "RR301": "Lowering tensor list ops is failed. Please consider using Select TF ops",
}


class Tflite(Backend):
    formats = (Format.TFLITE,)
    flags = (
        "--input-shape",
        "--tokenizer",
    )
    errors = _ERRORS

    def form_of(self, cell: Cell, dtype: int, features: int | None) -> str:
        return "builtin TFLite ops"

    def write(self, frozen: Frozen, path: Path, format: Format, options: ExportOptions) -> None:
        from rnnrewrite.backends.tflite.writing import write_tflite

        frozen.drop_control_edges()
        write_tflite(frozen, path)

    def open(self, path: Path, options: ReadOptions) -> dict[str, Runner]:
        return {DEFAULT_SIGNATURE: open_tflite(path)}
