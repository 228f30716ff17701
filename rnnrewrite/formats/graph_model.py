"""A model that is held as graphs, whichever files it came from."""

from dataclasses import dataclass, field
from pathlib import Path

from rnnrewrite.errors import InputError
from rnnrewrite.formats.detect import Source
from rnnrewrite.graph.lint import Malformed, lint_module
from rnnrewrite.graph.module import Module
from rnnrewrite.keras.metadata import KerasMetadata

DEFAULT_SIGNATURE = "serving_default"


@dataclass
class GraphModel:
    source: Source
    modules: list[Module]
    checkpoint: Path | None = None
    """The prefix of the files that hold the variables."""
    keras_metadata: KerasMetadata | None = None
    warnings: list[str] = field(default_factory=list)
    """What reading had to change, to make an inference graph of a training graph."""

    @property
    def parts(self) -> list[object]:
        """What rules look at."""
        return [*self.modules, *([self.keras_metadata] if self.keras_metadata else [])]

    def pick_signature(self, wanted: str | None) -> tuple[Module, str]:
        """For the formats that hold only one."""
        serving_first = sorted(
            self.modules, key=lambda module: list(module.meta_graph.meta_info_def.tags) != ["serve"]
        )
        offered = [(module, key) for module in serving_first for key in module.signatures]
        keys = list(dict.fromkeys(key for _, key in offered))
        wanted = wanted or (keys[0] if len(keys) == 1 else DEFAULT_SIGNATURE)
        if wanted not in keys:
            choice = f"pass --signature with one of: {', '.join(keys)}" if keys else "it has none at all"
            raise InputError(f"{self.source.path}: no signature {wanted!r}; {choice}")
        return next((module, key) for module, key in offered if key == wanted)


def checked(module: Module, path: Path) -> Module:
    if not module.top.nodes:
        raise InputError(f"{path}: truncated or damaged; it holds no graph")
    try:
        lint_module(module)
    except Malformed as problem:
        raise InputError(f"{path}: the graph cannot be used: {problem}") from None
    return module
