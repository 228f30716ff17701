"""Opens either model of a comparison, whatever its format."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rnnrewrite.backends.onnx.running import open_onnx
from rnnrewrite.backends.tflite.running import open_tflite
from rnnrewrite.formats.detect import Container, detect
from rnnrewrite.formats.graph_model import DEFAULT_SIGNATURE, GraphModel
from rnnrewrite.formats.reading import read_graphs
from rnnrewrite.graph.module import Module
from rnnrewrite.options import ReadOptions
from rnnrewrite.runner import CannotRun, Runner
from rnnrewrite.verification.graph_runner import gpu_only_op, open_as_saved, open_reference
from rnnrewrite.verification.keras_runner import open_keras, open_keras_as_saved, save_exposing_layers
from rnnrewrite.verification.reference import Reference
from rnnrewrite.verification.reference.layers import exposing_layers
from rnnrewrite.verification.states import Streaming

_OPAQUE = "the source is no TensorFlow model, so its layers could not be disturbed one by one"


@dataclass(frozen=True)
class Side:
    """One of the two models. Its signatures are keyed by name, after their tags if there are several sets."""

    path: Path
    read: ReadOptions
    signature: str | None = None
    """Only this one. By default, all."""
    streaming: Streaming | None = None
    """None where only the file is known."""
    for_gpu: bool = False
    """It is a result for a GPU, which may keep ops that this host lacks."""
    exposes_layers: bool = False
    """The signature also gives the outputs of its recurrent layers."""

    @property
    def is_keras(self) -> bool:
        return detect(self.path).container is Container.KERAS

    def exposing_layers(self, signature: str, scratch: Path) -> "Side":
        """Returns this source with the outputs of its recurrent layers added to its own."""
        if not self.is_keras:
            return replace(self, signature=signature.rpartition("/")[2], exposes_layers=True)
        path = save_exposing_layers(self.path, self.read, scratch)
        return Side(path, replace(self.read, weights=None))

    def read_graphs(self) -> GraphModel:
        model = read_graphs(detect(self.path), self.read)
        if self.exposes_layers:
            module, key = model.pick_signature(self.signature)
            exposed = exposing_layers(module, key)
            # The whole graph stays, behind it, since it tells how to restore the variables.
            model.modules = [exposed, *model.modules]
        return model

    def open_source(self, *, fit_masks: bool = True) -> dict[str, Reference]:
        """Opens it as its writer meant it, on the CPU."""
        if self.is_keras:
            return {DEFAULT_SIGNATURE: open_keras(self.path, self.read, fit_masks=fit_masks)}
        if (runner := self._open_exported()) is not None:
            return {DEFAULT_SIGNATURE: Reference(runner.inputs, runner.run, caveats=(_OPAQUE,))}
        return {
            tags + key: reference
            for tags, model, module, keys in self._graphs()
            for key, reference in open_reference(model, module, keys, self.read).items()
        }

    def open_result(self) -> dict[str, Runner]:
        """Opens it on its stock runtime. Only a result for a GPU may get stand-ins, as a `Reference`."""
        if self.is_keras:
            return {DEFAULT_SIGNATURE: open_keras_as_saved(self.path, self.read, for_gpu=self.for_gpu)}
        if (runner := self._open_exported()) is not None:
            return {DEFAULT_SIGNATURE: runner}
        runners: dict[str, Runner] = {}
        for tags, model, module, keys in self._graphs():
            lacking = gpu_only_op(module, keys)
            if lacking and not self.for_gpu:
                raise CannotRun(f"the result holds the op {lacking}, which its runtime cannot run on a CPU")
            opener = open_reference if lacking else open_as_saved
            runners |= {tags + key: runner for key, runner in opener(model, module, keys, self.read).items()}
        return runners

    def _open_exported(self) -> Runner | None:
        source = detect(self.path)
        opener = {Container.ONNX: open_onnx, Container.TFLITE: open_tflite}.get(source.container)
        return opener(source.path) if opener else None

    def _graphs(self) -> Iterator[tuple[str, GraphModel, Module, list[str]]]:
        model = self.read_graphs()
        wanted = [(module, list(module.signatures)) for module in model.modules]
        if self.signature is not None:
            module, key = model.pick_signature(self.signature)
            wanted = [(module, [key])]
        if not any(keys for _, keys in wanted):
            raise CannotRun("it has no signature")
        for module, keys in wanted:
            tags = ",".join(module.meta_graph.meta_info_def.tags) + "/" if len(wanted) > 1 else ""
            yield tags, model, module, keys
