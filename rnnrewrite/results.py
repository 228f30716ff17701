"""What the public functions return."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rnnrewrite.errors import RnnRewriteError


@dataclass(frozen=True)
class Finding:
    """One fault in one layer, however many functions of the graph repeat it."""

    code: str
    name: str
    layer: str
    problem: str
    error: str
    """What the target says when it meets the fault."""
    fixable: bool
    remedy: str
    """What `convert` does about it, or why it cannot."""
    blocking: bool = False
    """`convert` refuses the model for it. A loop that only stays a loop is neither fixable nor blocking."""


@dataclass(frozen=True)
class CheckReport:
    path: Path
    target: str
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Verification:
    """A comparison that found no mismatch. A mismatch raises `MismatchError` instead."""

    status: Literal["verified", "unverified", "off"]
    max_error: float | None = None
    samples: int = 0
    reason: str | None = None
    """Why the status is "unverified"."""
    left_out: tuple[str, ...] = ()
    """The inputs that could not be compared, each with the reason."""
    caveats: tuple[str, ...] = ()
    """Where the comparison rests on something less than an independent reference and the stock runtime."""


@dataclass(frozen=True)
class Quantization:
    """What quantizing gained and cost. The errors are None where the source was not run."""

    precision: str
    size: int
    float_size: int
    """Both in bytes."""
    max_error: float | None = None
    """Against the source."""
    top_label_agreement: float | None = None
    """For a classifier: the share of rows that get the source's label."""
    samples: int = 0


@dataclass(frozen=True)
class State:
    """A tensor that the caller carries from one call to the next."""

    input: str
    output: str
    layer: str


@dataclass(frozen=True)
class Conversion:
    source: Path
    output: Path
    format: str
    target: str
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    verification: Verification
    states: tuple[State, ...] = ()
    notes: tuple[str, ...] = ()
    """What it takes to deploy the result, such as the size of a microcontroller's arena."""
    quantization: Quantization | None = None
    """If there is one, `verification` is of the float model that was then quantized."""


@dataclass(frozen=True)
class Outcome:
    """What became of one model of a batch."""

    source: Path
    output: Path
    status: Literal["converted", "skipped", "failed"]
    conversion: Conversion | None = None
    """For a skipped model, the earlier one that still holds."""
    error: RnnRewriteError | None = None
