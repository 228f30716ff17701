"""A file that has been written, and what it takes to run it."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from rnnrewrite.options import Format, ReadOptions
from rnnrewrite.results import State
from rnnrewrite.rules.driver import Journal
from rnnrewrite.runner import CannotRun, Runner, TrainableRunner
from rnnrewrite.sources.detect import EXPORTS, Container, Location
from rnnrewrite.sources.graph_model import DEFAULT_SIGNATURE
from rnnrewrite.sources.reading import read_graphs
from rnnrewrite.targets import Capability, Target, target_for
from rnnrewrite.verification.graph_runner import gpu_only_op, open_references
from rnnrewrite.verification.keras_runner import open_keras_as_saved
from rnnrewrite.verification.reference import Masks
from rnnrewrite.verification.reference.noise import UNIFORM, tracing_fixed_noise
from rnnrewrite.verification.states import Streaming


@dataclass(frozen=True)
class Written:
    """All but the location and `read` are known only to the conversion that wrote the file."""

    location: Location
    read: ReadOptions
    target: Target | None = None
    streaming: Streaming | None = None
    tokenizer: Path | None = None
    """It turns the source's texts into the ids that the file takes."""
    signature: str | None = None
    """The source's signature that it holds, if it holds only one."""
    states: tuple[State, ...] = ()
    journal: Journal = field(default_factory=Journal)

    @property
    def is_keras(self) -> bool:
        return self.location.container is Container.KERAS

    @property
    def masks(self) -> Masks:
        """What is written from layers takes only the masks that Keras does, and short ones from lengths."""
        is_of_layers = self.location.container in (Container.KERAS, Container.TORCH)
        return Masks.EXTENDED if is_of_layers else Masks.FITTED

    def open(self, *, fixing_noise: bool = False) -> Mapping[str, Runner]:
        """Opens each signature on the stock runtime. Only a file for a GPU may get NumPy's kernels instead.

        A graph's noise is fixed as it is written, and that of a file of layers as it is opened.
        """
        path, export = self.location.path, EXPORTS.get(self.location.container)
        target = self.target or target_for(export or Format.SAVEDMODEL)
        for_gpu = target.has(Capability.GPU)
        if self.is_keras:
            with tracing_fixed_noise() if fixing_noise else nullcontext():
                return {DEFAULT_SIGNATURE: open_keras_as_saved(path, self.read, for_gpu=for_gpu)}
        if export:
            runners = target.backend.open(path, self.read)
            for key, runner in runners.items():
                if fixing_noise and isinstance(runner, TrainableRunner):
                    runners[key] = runner.with_noise(UNIFORM)
            return runners
        model = read_graphs(self.location, self.read)
        lacking = next(
            filter(None, (gpu_only_op(each, list(each.signatures)) for each in model.modules)), None
        )
        if lacking is None:
            return target.backend.open(path, self.read)
        if not for_gpu:
            raise CannotRun(f"the result holds the op {lacking}, which its runtime cannot run on a CPU")
        return open_references(model, None, self.read, masks=Masks.AS_SAVED, exposes_layers=False)
