"""When two sets of outputs count as equal."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnrewrite.options import VerifyOptions

_DEFAULTS = {
    "float32": (1e-5, 1e-4, 2e-6),
    "tf32": (1e-2, 1e-2, 4e-3),
    "float16": (1e-2, 1e-2, 4e-3),
    "bfloat16": (4e-2, 4e-2, 3e-2),
}

_RATIO, _SMALLEST_PROBABILITY = 5e-3, 1e-30


class Gap(NamedTuple):
    """How far apart two answers are."""

    excess: float
    """The worst error, as a multiple of what is allowed. Above 1 the answers differ."""
    error: float = 0
    """The largest error."""
    description: str = ""


@dataclass(frozen=True)
class Tolerance:
    """A value may be off by `atol`, plus `of_spread` times its output's spread, plus `rtol` times itself.

    Rounding errors follow the size of what a layer computes. A bias of 50,000 or one logit of -1e9 is no
    part of that, and must not excuse the other values.
    """

    atol: float
    of_spread: float
    rtol: float
    by_ratio: bool = False
    """Probabilities must also agree by ratio, since a saturated softmax shows its errors in no other way."""

    @staticmethod
    def of(options: VerifyOptions, *precisions: str, has_softmax: bool = False) -> "Tolerance":
        atol, of_spread, rtol = max(_DEFAULTS[precision] for precision in precisions)
        is_loosened = (options.atol or 0) > atol or (options.rtol or 0) > of_spread
        by_ratio = has_softmax and set(precisions) == {"float32"} and not is_loosened
        atol = atol if options.atol is None else options.atol
        if options.rtol is None:
            return Tolerance(atol, of_spread, rtol, by_ratio)
        return Tolerance(atol, 0, options.rtol, by_ratio)

    def gap(self, expected: NDArray[Any], got: NDArray[Any]) -> Gap:
        if expected.shape != got.shape:
            return Gap(np.inf, 0, f"has shape {list(got.shape)} instead of {list(expected.shape)}")
        if is_discrete(expected):
            differing = int(np.count_nonzero(expected != got))
            return Gap(2 * differing, 0, f"differs in {differing} of {expected.size} values")
        expected, got = (
            np.asarray(array, np.complex128 if array.dtype.kind == "c" else np.float64)
            for array in (expected, got)
        )
        if not np.array_equal(expected[np.isinf(expected)], got[np.isinf(expected)]):
            return Gap(np.inf, 0, "is finite where it should be infinite")
        finite = np.isfinite(expected)
        gap = self._by_difference(expected[finite], got[finite])
        if self.by_ratio and gap.excess <= 1 and are_probabilities(expected):
            return max(gap, _by_ratio(expected, got)._replace(error=gap.error))
        return gap

    def _by_difference(self, expected: NDArray[Any], got: NDArray[Any]) -> Gap:
        errors = np.abs(expected - got)
        largest = float(errors.max(initial=0))
        if largest <= self.atol / 4:  # Spares sorting a large output.
            return Gap(largest and largest / self.atol, largest)
        allowed = self.atol + self.of_spread * _spread(expected) + self.rtol * np.abs(expected)
        with np.errstate(all="ignore"):
            excesses = np.nan_to_num(np.where(errors == 0, 0, errors / allowed), nan=np.inf, posinf=np.inf)
        worst = np.argmax(excesses)
        return Gap(
            excesses[worst], largest, f"is off by {errors[worst]:.2g} ({allowed[worst]:.2g} is allowed)"
        )


def is_discrete(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "OSUbiu"


def are_probabilities(values: NDArray[Any]) -> bool:
    if values.dtype.kind != "f" or not values.size or not values.ndim or values.min() < 0:
        return False
    return bool(np.allclose(values.sum(-1), 1, rtol=0, atol=1e-4))


def _by_ratio(expected: NDArray[Any], got: NDArray[Any]) -> Gap:
    logs = [np.log(np.maximum(values, _SMALLEST_PROBABILITY)) for values in (expected, got)]
    worst = float(np.abs(logs[0] - logs[1]).max())
    return Gap(worst / _RATIO, 0, f"holds a probability that is off by a factor of {np.exp(worst):.4g}")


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
