"""A backend serves one family of runtimes: it says what they cannot take, lowers, writes and opens.

Importing one imports neither TensorFlow nor a runtime, so that `check` can ask it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from rnnrewrite.frozen.ops.site import Runtime, Site
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.keras.model import KerasModel
from rnnrewrite.options import ExportOptions, Format, Precision, ReadOptions
from rnnrewrite.recurrence import Cell, Lifted, Recurrence, Result
from rnnrewrite.recurrence.lower.plain import lower_to_loop
from rnnrewrite.runner import Runner
from rnnrewrite.sources.reading import Model


@dataclass(frozen=True)
class Silent:
    """Takes the place of a runtime's message, for a fault that has none."""

    effect: str
    """What goes wrong instead."""


class Backend(ABC):
    formats: ClassVar[tuple[Format, ...]]
    flags: ClassVar[tuple[str, ...]] = ()
    """The optional flags that this backend accepts."""
    errors: ClassVar[Mapping[str, str | Silent]] = {}
    """What its runtimes say of a rule's fault, by code, where that is not what TensorFlow says."""

    @property
    def runtime(self) -> Runtime | None:
        """Its column in the table of ops. None if it runs all of TensorFlow's."""
        return None

    @property
    def lacking_ops(self) -> frozenset[str]:
        """The TensorFlow ops that the table lets through, and of which its runtime has no exact form."""
        return frozenset()

    def lacks(self, site: Site) -> str | None:
        """Names what its runtime lacks for a node that the table lets through. Imports no TensorFlow."""
        return site.node.op if site.node.op in self.lacking_ops else None

    def needs_fixed_sizes(self, site: Site) -> bool:
        """Whether its runtime takes the node only if the sizes of the inputs are fixed."""
        return False

    def refusal(self, dtype: int) -> str | None:
        """Says why its runtimes cannot run a recurrent layer of this type in any form."""
        return None

    def obstacle(self, cell: Cell, dtype: int) -> str | None:
        """Says why a cell has no form of the runtime's own, and so stays a loop."""
        return None

    def uncovered(self, model: KerasModel) -> Iterable[tuple[str, str]]:
        """Names the layers that it has no form for, each with the reason, if it is written from layers."""
        return ()

    @abstractmethod
    def form_of(self, layer: Lifted) -> str:
        """Names what a recurrence becomes, for the report."""

    def improves(self, loop_attributes: Mapping[str, object]) -> bool:
        """Whether it has a better form for a loop that its runtime could run as it is."""
        return False

    def under_xla(self) -> "Backend":
        """Returns itself, less the forms that XLA cannot compile."""
        return self

    def lower(self, recurrence: Recurrence) -> Result:
        return lower_to_loop(recurrence)

    def needs_layers(self, format: Format) -> bool:
        """Whether it writes the format from Keras layers. A Keras 2 SavedModel is then read as those."""
        return False

    def require_writable(self, model: Model, format: Format, options: ExportOptions) -> None:  # noqa: B027
        """Refuses a kind of model, or an option, that the format cannot take."""

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """What `--quantize` may ask for, if the backend takes that flag."""
        return tuple(Precision)

    @property
    def has_integer_kernels(self) -> bool:
        """Whether its runtimes can compute in integers. `write` has them do so if given a calibration."""
        return False

    def keeps_whole(self, model: Model, format: Format, options: ExportOptions) -> bool:
        """Whether it writes the model back as the kind of file that it is, not as one frozen signature."""
        return False

    def write_whole(self, model: Model, path: Path, format: Format, options: ReadOptions) -> list[str]:
        """Writes a rewritten model that it `keeps_whole`, and returns warnings."""
        raise NotImplementedError

    @abstractmethod
    def write(self, frozen: Frozen, path: Path, format: Format, options: ExportOptions) -> None:
        """Lowers the recurrences that the rules left as markers, and writes the signature."""

    def open_inside(self, path: Path) -> Runner:
        """Opens a file that only this backend reads, with every tensor that it computes as an output."""
        raise NotImplementedError

    @abstractmethod
    def open(self, path: Path, options: ReadOptions) -> dict[str, Runner]:
        """Opens each signature of a file on the stock runtime."""
