"""The options of a conversion, checked once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rnnrewrite.targets import Choice, GateOrder, Target


class VerifyMode(Choice):
    AUTO = "auto"
    REQUIRE = "require"
    OFF = "off"


@dataclass(frozen=True)
class ReadOptions:
    """What a file alone may not say."""

    weights: Path | None = None
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    gate_order: GateOrder | None = None
    custom_objects: Mapping[str, Any] | str | None = None
    """Keras classes and functions by name, or the module or .py file that defines them."""
    trust: bool = False
    """Code embedded in the model may run."""

    @property
    def files(self) -> list[Path]:
        """The user's files that these options name."""
        is_script = isinstance(self.custom_objects, str) and self.custom_objects.endswith(".py")
        return [*filter(None, [self.weights]), *([Path(str(self.custom_objects))] if is_script else [])]


@dataclass(frozen=True)
class ExportOptions:
    signature: str | None = None
    opset: int | None = None
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    expose_state: bool = False


@dataclass(frozen=True)
class VerifyOptions:
    mode: VerifyMode = VerifyMode.AUTO
    samples: Path | None = None
    atol: float | None = None
    rtol: float | None = None


@dataclass(frozen=True)
class Options:
    target: Target
    read: ReadOptions = field(default_factory=ReadOptions)
    export: ExportOptions = field(default_factory=ExportOptions)
    verify: VerifyOptions = field(default_factory=VerifyOptions)
    force: bool = False
