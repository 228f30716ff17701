"""What a rule is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, Generic, TypeVar

from rnnrewrite.backends import Silent
from rnnrewrite.graph.module import Module
from rnnrewrite.options import GateOrder
from rnnrewrite.targets import TARGETS, Capability, Target

Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Settings:
    target: Target = TARGETS[0]
    gate_order: GateOrder | None = None
    """The user's word, for the ops whose graph does not tell."""
    defer_lowering: bool = False
    """Leave every recurrence as a marker node, for an exporter to lower."""
    expose_state: bool = False
    """Lift every loop that can be lifted, whatever the target."""
    moves_text: bool = False
    """The text front end will become a tokenizer."""
    fixes_sizes: bool = False
    """The user gives the sizes of inputs."""
    supplied_code: Container[str] = ()
    """The names that the user's code defines."""
    trust: bool = False
    """Code that is embedded in the model may run."""


class Severity(Enum):
    FATAL = auto()
    """The target fails, or answers wrongly. Without a fix, the model is refused."""
    FIXED_ON_EXPORT = auto()
    """Writing the target's format is the fix."""
    TOLERABLE = auto()
    """The model is still right if this stays, so the lack of a fix does not stop a conversion."""
    HARMLESS = auto()
    """The target would run this as it is. `check` passes over it; `convert` still improves it."""

    @staticmethod
    def fatal_unless(runs: bool) -> "Severity":
        return Severity.HARMLESS if runs else Severity.FATAL


@dataclass(frozen=True)
class Fault:
    """One occurrence of a rule's fault, with its fix or the reason that there is none."""

    layer: str
    problem: str
    remedy: str
    """What the fix does. Without a fix: why not, and a way forward."""
    fix: Callable[[], None] | None = None
    severity: Severity = Severity.FATAL
    warnings: tuple[str, ...] = ()
    error: str | Silent | None = None
    """What the target says, if the rule's message is not exact."""
    op: str | None = None
    """The op that the target lacks, if that is the fault."""


class Rule(ABC, Generic[Subject]):
    """A subclass's docstring is its page in the catalogue: a summary line, then Markdown."""

    code: ClassVar[str]
    name: ClassVar[str]
    subject: ClassVar[type | tuple[type, ...]]
    """The kinds of model part that `find` reads."""
    spared_by: ClassVar[Capability] = Capability.NONE
    """On a target that has this, it is no fault."""
    error: ClassVar[str | Silent]
    """The message that users meet and search for, or what goes wrong without one."""

    def concerns(self, target: Target) -> bool:
        meets_it = not target.has(Capability.LAYERS) or self.subject is not Module
        return meets_it and not target.has(self.spared_by)

    def error_for(self, target: Target) -> str | Silent:
        return {**target.backend.errors, **target.errors}.get(self.code, self.error)

    def applies(self, part: object, settings: Settings) -> bool:
        """Whether `convert` runs the rule on this part of a model."""
        return isinstance(part, self.subject) and self.concerns(settings.target)

    @abstractmethod
    def find(self, subject: Subject, settings: Settings, /) -> Iterator[Fault]:
        """Changes nothing and imports no TensorFlow. All faults are found before any is fixed."""


def naming_op(error: str | Silent, op: str, *, in_place_of: str) -> str | Silent:
    """Puts the op that was found into a message that stands for several."""
    return error if isinstance(error, Silent) else op.join(error.rsplit(in_place_of, 1))
