"""What one runtime that reads ONNX takes, where runtimes differ."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """The defaults are onnxruntime's."""

    runtime: str = "onnxruntime"
    opsets: range = range(13, 19)
    ops: frozenset[str] | None = None
    """The only ops that it takes, if it lacks some."""
    coefficients_by_position: bool = False
    """It gives the nth alpha to the nth activation, and not to the nth that takes one."""
