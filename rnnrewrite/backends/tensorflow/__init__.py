"""TensorFlow itself, which reads SavedModels, frozen graphs and Keras files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rnnrewrite.backends import Backend
from rnnrewrite.backends.tensorflow.blocks import lower_to_blocks
from rnnrewrite.backends.tensorflow.cpu import TUNED, lower_for_cpu, pays_to_fuse
from rnnrewrite.backends.tensorflow.running import open_saved, signatures_of
from rnnrewrite.backends.tensorflow.writing import write_graph_def, write_saved_model
from rnnrewrite.errors import InputError, RefusedError
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.keras.model import KerasModel
from rnnrewrite.keras.write import saving
from rnnrewrite.options import ExportOptions, Format, ReadOptions
from rnnrewrite.recurrence import Lifted, Recurrence, Result
from rnnrewrite.recurrence.lower.adapters import requiring_a_step
from rnnrewrite.runner import Runner
from rnnrewrite.sources import saved_model
from rnnrewrite.sources.detect import Container, detect
from rnnrewrite.sources.reading import Model, read_graphs

_OF_LAYERS = (Format.KERAS, Format.H5)


@dataclass(frozen=True)
class TensorFlow(Backend):
    formats = (Format.SAVEDMODEL, Format.GRAPHDEF, *_OF_LAYERS)

    tunes_for_cpu: bool = False

    def form_of(self, layer: Lifted) -> str:
        fused = self.tunes_for_cpu and pays_to_fuse(layer)
        return "the fused CPU kernel BlockLSTM" if fused else "a loop of plain TensorFlow ops"

    def improves(self, loop_attributes: Mapping[str, object]) -> bool:
        return self.tunes_for_cpu and TUNED not in loop_attributes

    def under_xla(self) -> Backend:
        return TensorFlow(tunes_for_cpu=False)

    def lower(self, recurrence: Recurrence) -> Result:
        return requiring_a_step(lower_for_cpu if self.tunes_for_cpu else lower_to_blocks)(recurrence)

    def needs_layers(self, format: Format) -> bool:
        return format in _OF_LAYERS

    def require_writable(self, model: Model, format: Format, options: ExportOptions) -> None:
        if format in _OF_LAYERS and options.expose_state:
            raise InputError("--expose-state does not apply to Keras files")
        if format in _OF_LAYERS and not isinstance(model, KerasModel):
            kind = model.location.container.value
            raise RefusedError(f"a {kind} has no layers to write a Keras file from; write a SavedModel")

    def keeps_whole(self, model: Model, format: Format, options: ExportOptions) -> bool:
        if isinstance(model, KerasModel):
            return format in _OF_LAYERS
        is_saved_model = model.location.container is Container.SAVED_MODEL
        return is_saved_model and format is Format.SAVEDMODEL and not (options.expose_state or model.is_cut)

    def write_whole(self, model: Model, path: Path, format: Format, options: ReadOptions) -> list[str]:
        if isinstance(model, KerasModel):
            return saving.write(model, path, format, options)
        return saved_model.write(model, path)

    def write(self, frozen: Frozen, path: Path, format: Format, options: ExportOptions) -> None:
        # A stream comes in short chunks, for which a loop over blocks is only a cost.
        frozen.lower(super().lower if options.expose_state and not self.tunes_for_cpu else self.lower)
        (write_graph_def if format is Format.GRAPHDEF else write_saved_model)(frozen, path)

    def open(self, path: Path, options: ReadOptions) -> dict[str, Runner]:
        model = read_graphs(detect(path), options)
        return {
            tags + key: runner
            for tags, module, keys in signatures_of(model)
            for key, runner in open_saved(model, module, keys, options).items()
        }
