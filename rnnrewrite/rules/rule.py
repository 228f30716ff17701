"""What a rule is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from rnnrewrite.targets import EVERY_TARGET, GateOrder, Target

Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Settings:
    target: Target = Target.PORTABLE
    gate_order: GateOrder | None = None
    """The user's word, for the ops whose graph does not tell."""
    defer_lowering: bool = False
    """Leave every recurrence as a marker node, for an exporter to lower."""
    expose_state: bool = False
    """Lift every loop that can be lifted, whatever the target."""


@dataclass(frozen=True)
class Fault:
    """One occurrence of a rule's fault, with its fix or the reason that there is none."""

    layer: str
    problem: str
    remedy: str
    """What the fix does. Without a fix: why not, and a way forward."""
    fix: Callable[[], None] | None = None
    tolerable: bool = False
    """The model is still right if this stays, so the lack of a fix does not stop a conversion."""
    warnings: tuple[str, ...] = ()
    harmless: bool = False
    """The target would run this as it is. `check` passes over it; `convert` still improves it."""
    fixed_on_export: bool = False
    """Writing the target's format is the fix."""
    error: str | None = None
    """What the target says, if the rule's message is not exact."""


class Rule(ABC, Generic[Subject]):
    """A subclass's docstring is its page in the catalogue: a summary line, then Markdown."""

    code: ClassVar[str]
    name: ClassVar[str]
    subject: ClassVar[type | tuple[type, ...]]
    """The kinds of model part that `find` reads."""
    targets: ClassVar[frozenset[Target]] = EVERY_TARGET
    """Where this is a fault."""
    error: ClassVar[str]
    """The message that users meet, and search for."""
    error_on: ClassVar[dict[Target, str]] = {}
    """Targets that say something else."""

    def error_for(self, target: Target) -> str:
        return self.error_on.get(target, self.error)

    def applies(self, part: object, settings: Settings) -> bool:
        """Whether `convert` runs the rule on this part of a model."""
        return isinstance(part, self.subject) and settings.target in self.targets

    @abstractmethod
    def find(self, subject: Subject, settings: Settings, /) -> Iterator[Fault]:
        """Changes nothing and imports no TensorFlow. All faults are found before any is fixed."""
