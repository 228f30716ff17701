"""When two sets of outputs count as equal."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnrewrite.errors import MismatchError
from rnnrewrite.options import VerifyOptions
from rnnrewrite.verification.runner import Arrays, CannotRun

_DEFAULTS = {
    "float32": (1e-5, 1e-4, 2e-6),
    "tf32": (1e-2, 1e-2, 4e-3),
    "float16": (1e-2, 1e-2, 4e-3),
    "bfloat16": (4e-2, 4e-2, 3e-2),
}


@dataclass(frozen=True)
class Tolerance:
    """A value may be off by `atol`, plus `of_spread` times its output's spread, plus `rtol` times itself.

    Rounding errors follow the size of what a layer computes. A bias of 50,000 or one logit of -1e9 is no
    part of that, and must not excuse the other values.
    """

    atol: float
    of_spread: float
    rtol: float

    @staticmethod
    def of(options: VerifyOptions, *precisions: str) -> "Tolerance":
        atol, of_spread, rtol = max(_DEFAULTS[precision] for precision in precisions)
        atol = atol if options.atol is None else options.atol
        return Tolerance(atol, of_spread, rtol) if options.rtol is None else Tolerance(atol, 0, options.rtol)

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
        expected, errors = expected[finite], np.abs(expected[finite] - got[finite])
        allowed = self.atol + self.of_spread * _spread(expected) + self.rtol * np.abs(expected)
        if not (errors <= allowed).all():
            worst = np.argmax(np.nan_to_num(errors - allowed, nan=np.inf))
            raise MismatchError(
                f"{name} is off by {errors[worst]:.2g} {where}, and {allowed[worst]:.2g} is allowed"
            )
        return float(errors.max(initial=0))


def _spread(values: NDArray[Any]) -> NDArray[Any]:
    """Each value's distance from the median or from zero, plus a typical such distance."""
    if values.size < 3:
        return np.abs(values)
    distances = np.minimum(np.abs(values), np.abs(values - np.median(values)))
    return (
        distances + np.quantile(distances[distances > 0], 0.25, method="lower")
        if distances.any()
        else distances
    )


def require_numbers(outputs: Arrays) -> None:
    """An answer that is NaN proves nothing."""
    for name, value in outputs.items():
        if value.dtype.kind in "fV" and np.isnan(value).any():
            raise CannotRun(f"output {name!r} is not finite")


def require_variety(answers: list[Arrays]) -> None:
    """A classifier that gives one label whatever it is fed would do so with any weights."""
    for name in answers[0]:
        values = [answer[name].ravel() for answer in answers]
        if values[0].dtype.kind not in "OSUbiu" or len(np.unique(np.concatenate(values))) > 1:
            return
    raise CannotRun("its answer is the same for every input that was tried; pass --samples with varied ones")
