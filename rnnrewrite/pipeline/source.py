"""A model that has been read, and from which any number of results can be written."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from rnnrewrite.keras.model import KerasModel
from rnnrewrite.keras.scripts.taking import take
from rnnrewrite.keras.write.tracing import trace
from rnnrewrite.options import ReadOptions
from rnnrewrite.pipeline.request import Request
from rnnrewrite.pipeline.scaling.folding import fold_scalers
from rnnrewrite.pipeline.scaling.matching import Ends, compared_values, ends_of, match_scalers
from rnnrewrite.rules.driver import Journal, rewrite
from rnnrewrite.rules.rule import Settings
from rnnrewrite.sources import saved_model
from rnnrewrite.sources.detect import EXPORTS, Container, Location
from rnnrewrite.sources.graph_model import DEFAULT_SIGNATURE, GraphModel
from rnnrewrite.sources.reading import Model, read_model
from rnnrewrite.sources.scalers import Scaling
from rnnrewrite.sources.unpacking import unpacked
from rnnrewrite.support import progress
from rnnrewrite.targets import TARGETS, Target, target_for
from rnnrewrite.verification.graph_runner import open_references
from rnnrewrite.verification.inputs import of_keras
from rnnrewrite.verification.keras_runner import open_keras, save_exposing_layers
from rnnrewrite.verification.reference import Masks, Reference
from rnnrewrite.verification.reference.layers import exposing_layers
from rnnrewrite.verification.reference.noise import fix_noise, tracing_fixed_noise
from rnnrewrite.verification.reference.scaling import in_raw_units

_OPAQUE = "the source is no TensorFlow model, so its layers could not be disturbed one by one"


class Trace(NamedTuple):
    """A Keras model as a graph."""

    graphs: GraphModel
    journal: Journal
    """What rewriting and tracing the layers found."""


@dataclass(frozen=True)
class Source:
    location: Location
    read: ReadOptions
    target: Target
    """What a Keras model's layers are rewritten for, before they are traced."""
    cleanup: ExitStack
    """It removes the folders that were made for this source and its views."""
    view: Model | None = None
    """A changed copy of another source's model, which takes the place of what the file holds."""
    exposes_layers: bool = False
    """The outputs of its recurrent layers have been added to its own."""
    fixes_noise: bool = False
    """Its random ops give the same numbers on every run."""
    _references: dict[tuple[str | None, Masks], dict[str, Reference]] = field(
        default_factory=dict, init=False
    )

    @property
    def is_keras(self) -> bool:
        return self.location.container is Container.KERAS

    @cached_property
    def unscaled(self) -> Model:
        """What the file holds."""
        if self.view is not None:
            return self.view
        progress.announce("reading")
        return read_model(self.location, self.read)

    @cached_property
    def model(self) -> Model:
        """What is converted, with its scalers. It is never edited: whoever rewrites it takes a `copy`."""
        if not self.read.scalers:
            return self.unscaled
        fold_scalers(model := _copy(self.unscaled), self.scaling, self._ends)
        return model

    @cached_property
    def scaling(self) -> Scaling:
        return match_scalers(self._ends, self.read) if self.read.scalers else Scaling()

    @cached_property
    def _ends(self) -> Ends:
        model, ends = self.unscaled, ends_of(self.unscaled, self.read)
        if self.read.scale_input and isinstance(model, KerasModel) and of_keras.may_mask_by_code(model):
            # Only its graph shows what the code compares an input with.
            read = replace(self.read, scale_input=(), unscale_output=())
            graphs = replace(self, read=read, target=TARGETS[0], view=model).trace.graphs
            compared = compared_values(*graphs.pick_signature(None))
            return replace(ends, mask_values={**compared, **ends.mask_values})
        return ends

    def for_writing(self, request: Request) -> "Source":
        """Returns what the request is written from. For a format of layers, that is a SavedModel's layers."""
        is_other = (
            request.target.backend.needs_layers(request.format)
            and self.location.container is Container.SAVED_MODEL
        )
        return self._layers if is_other else self

    def for_verifying(self, request: Request) -> "Source":
        """Returns what the result is held to. That is a SavedModel's graph, even if its layers are written.

        The layers stand in where the graph cannot: for a cut at a layer, and if it has no signature.
        """
        layers = self.for_writing(request)
        if layers is self or self.read.inputs or self.read.outputs:
            return layers
        assert isinstance(self.unscaled, GraphModel)
        return self if any(module.signatures for module in self.unscaled.modules) else layers

    @cached_property
    def _layers(self) -> "Source":
        return replace(self, location=self.location.as_layers())

    def copy(self) -> Model:
        return _copy(self.model)

    @cached_property
    def trace(self) -> Trace:
        """The graph of a Keras model, which every format but Keras's own is written from."""
        model, journal, folder = self.copy(), Journal(), self.new_folder() / "traced"
        assert isinstance(model, KerasModel)
        rewrite([model], Settings(self.target), journal)
        journal.warn(*trace(model, folder, self.read))
        model.forget_large_weights()
        graphs = saved_model.read(Location(Container.SAVED_MODEL, folder))
        for module in graphs.modules if self.fixes_noise else ():
            fix_noise(module)
        return Trace(graphs, journal)

    def references(
        self, signature: str | None = None, *, masks: Masks = Masks.FITTED
    ) -> dict[str, Reference]:
        """Opens one signature, or all, on the CPU and as the model's writer meant them."""
        if self.is_keras:
            signature = None  # It has only one.
        if (signature, masks) not in self._references:
            opened = self._open(signature or self.scaling.signature, masks)
            self._references[signature, masks] = {
                key: in_raw_units(reference, self.scaling) for key, reference in opened.items()
            }
        return self._references[signature, masks]

    def _open(self, signature: str | None, masks: Masks) -> dict[str, Reference]:
        if format := EXPORTS.get(self.location.container):
            runners = target_for(format).backend.open(self.location.path, self.read)
            return {
                key: Reference(each.inputs, each.run, caveats=(_OPAQUE,)) for key, each in runners.items()
            }
        if self.is_keras:
            # The reference reads the file for itself, so that it shares no edit with the conversion.
            with tracing_fixed_noise() if self.fixes_noise else nullcontext():
                how = {"fit_masks": masks is Masks.FITTED, "exposes_layers": self.exposes_layers}
                return {DEFAULT_SIGNATURE: open_keras(self.location.path, self.read, **how)}
        assert isinstance(self.unscaled, GraphModel)
        return open_references(
            self.unscaled, signature, self.read, masks=masks, exposes_layers=self.exposes_layers
        )

    def with_layers_exposed(self, signature: str | None, *, every_layer: bool = False) -> "Source":
        """Returns a view in which the outputs of the recurrent layers are outputs of the model too.

        A Keras model can show `every_layer`. A graph does not tell its other layers apart.
        """
        model = _copy(self.unscaled)
        if isinstance(model, KerasModel):
            location = Location(Container.KERAS, save_exposing_layers(model, self.new_folder(), every_layer))
            read = replace(self.read.for_result(), custom_objects=self.read.custom_objects)
            read = replace(read, scale_input=self.read.scale_input)
            return replace(self, location=location, view=model, read=read, exposes_layers=True)
        # The whole graph stays, behind the new one, since it tells how to restore the variables.
        model.modules.insert(0, exposing_layers(*model.pick_signature(signature)))
        model.is_cut = True
        return replace(self, view=model, read=replace(self.read, unscale_output=()), exposes_layers=True)

    def with_fixed_noise(self) -> "Source":
        """Returns a view whose random ops give the same numbers on every run."""
        model = _copy(self.unscaled)
        for module in () if isinstance(model, KerasModel) else model.modules:
            fix_noise(module)
        return replace(self, view=model, fixes_noise=True)

    def new_folder(self) -> Path:
        """Makes an empty folder that lasts as long as this source."""
        return Path(self.cleanup.enter_context(TemporaryDirectory()))


def _copy(model: Model) -> Model:
    return deepcopy(model) if isinstance(model, KerasModel) else model.copy()


@contextmanager
def open_source(location: Location, options: ReadOptions, target: Target = TARGETS[0]) -> Iterator[Source]:
    """Yields a source whose trace and views last until the block ends."""
    with unpacked(location) as readable, ExitStack() as cleanup:
        if readable.script:
            progress.announce("running the script")
            options = take(readable.script, options, Path(cleanup.enter_context(TemporaryDirectory())))
        yield Source(readable, options, target, cleanup)
