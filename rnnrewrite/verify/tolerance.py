"""When two sets of outputs count as equal."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnrewrite.errors import MismatchError
from rnnrewrite.options import VerifyOptions
from rnnrewrite.verify.runner import Arrays, CannotRun

_DEFAULTS = {"float32": (1e-5, 1e-4), "tf32": (1e-2, 1e-2), "float16": (1e-2, 1e-2), "bfloat16": (4e-2, 4e-2)}


@dataclass(frozen=True)
class Tolerance:
    """An output may be off by `atol` plus `rtol` times its largest magnitude.

    Rounding errors follow the size of a layer's values, not of each single entry.
    """

    atol: float
    rtol: float

    @staticmethod
    def of(options: VerifyOptions, *precisions: str) -> "Tolerance":
        atol, rtol = max(_DEFAULTS[precision] for precision in precisions)
        return Tolerance(
            atol if options.atol is None else options.atol, rtol if options.rtol is None else options.rtol
        )

    def largest_error(self, expected: Arrays, got: Arrays, where: str) -> float:
        """Outputs pair up by name if both sides have the same names, and otherwise by position."""
        if len(expected) != len(got):
            raise MismatchError(f"the outputs are {list(got)} instead of {list(expected)}")
        counterparts = [got[name] for name in expected] if expected.keys() == got.keys() else got.values()
        pairs = zip(expected.items(), counterparts)
        return max((self._error(f"output {name!r}", a, b, where) for (name, a), b in pairs), default=0.0)

    def _error(self, name: str, expected: NDArray[Any], got: NDArray[Any], where: str) -> float:
        if expected.shape != got.shape:
            raise MismatchError(
                f"{name} has shape {list(got.shape)} instead of {list(expected.shape)} {where}"
            )
        if expected.dtype.kind in "OSUbiu":
            if differing := np.count_nonzero(expected != got):
                raise MismatchError(f"{name} differs in {differing} of {expected.size} values {where}")
            return 0.0
        expected, got = (
            np.asarray(array, np.complex128 if array.dtype.kind == "c" else np.float64)
            for array in (expected, got)
        )
        finite = np.isfinite(expected)
        if not np.array_equal(expected[np.isinf(expected)], got[np.isinf(expected)]):
            raise MismatchError(f"{name} is finite where it should be infinite {where}")
        error = float(np.abs(expected[finite] - got[finite]).max(initial=0))
        allowed = self.atol + self.rtol * float(np.abs(expected[finite]).max(initial=0))
        if not error <= allowed:
            raise MismatchError(f"{name} is off by {error:.2g} {where}, and {allowed:.2g} is allowed")
        return error


def require_numbers(outputs: Arrays) -> None:
    """An answer that is NaN proves nothing."""
    for name, value in outputs.items():
        if value.dtype.kind in "fV" and np.isnan(value).any():
            raise CannotRun(f"output {name!r} is not finite")
