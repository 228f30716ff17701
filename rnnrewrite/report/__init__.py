"""Results as text, JSON, SARIF and GitHub annotations. Nothing here prints."""

from dataclasses import dataclass, field
from pathlib import Path

from rnnrewrite.results import CheckReport


@dataclass(frozen=True)
class Gate:
    """What one `rnnrewrite check` saw."""

    reports: list[CheckReport] = field(default_factory=list)
    unusable: dict[Path, str] = field(default_factory=dict)
    """Why each of these paths could not be checked."""
