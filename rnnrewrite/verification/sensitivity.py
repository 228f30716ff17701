"""Asks a source how its answers move when it is disturbed.

A comparison proves something only if an error would move them, and fails fairly only if rounding would not.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from rnnrewrite.options import VerifyOptions
from rnnrewrite.runner import Arrays
from rnnrewrite.verification.inputs.scenarios import takes_any_value
from rnnrewrite.verification.reference import Probe, Reference, disturbed
from rnnrewrite.verification.tolerance import Tolerance, is_discrete
from rnnrewrite.verification.trial import Call

_ERROR = {"float32": 0.1, "float16": 1.0, "bfloat16": 1.0}
"""The share of a layer's output by which an error must be seen."""
_ROUNDING = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}
"""The share of a layer's input that stands for all the rounding within the layer."""
_OVERWHELMING = 1e30


class Sensitivity:
    def __init__(self, source: Reference, ignored: Collection[str], by_ratio: bool = False) -> None:
        """`ignored` names the outputs that are not compared, and `by_ratio` says how probabilities are."""
        self._source, self._ignored = source, ignored
        self.tolerance = Tolerance.of(VerifyOptions(), source.precision, has_softmax=by_ratio)

    def rounding(self, call: Call, output: str) -> float:
        """Measures how far an output moves, in tolerances, when the inputs move as rounding would."""
        moves = []
        for noise in (sign * _ROUNDING[self._source.precision] for sign in (1, -1)):
            specs, probes = self._source.inputs, self._source.probes
            feed = {
                name: disturbed(value, noise) if takes_any_value(specs[name]) and not probes else value
                for name, value in call.inputs.items()
            }
            with _setting(probes, "input_noise", noise):
                moves.append(self.tolerance.gap(call.outputs[output], call.replay(feed)[output]).excess)
        return max(moves)

    def blind_layer(self, calls: Sequence[Call]) -> str | None:
        """Describes a layer in which an error would not have shown on these calls."""
        ran = {probe.layer for probe in self._source.probes if probe.width}
        # What did not run behind a switch that is set for inference belongs to training.
        has_switch = any(spec.value is not None for spec in self._source.inputs.values())
        for probe in self._source.probes:
            if probe.layer not in ran and not has_switch:
                return f"no input made {probe.layer} run"
            with _setting([probe], "output_noise", _ERROR[self._source.precision]):
                if probe.width and not any(map(self._moved, calls)):
                    return f"its outputs hardly depend on {probe.layer}, so an error there would not show"
        return None

    def dead_output(self, calls: Sequence[Call]) -> str | None:
        """Describes an output that a layer feeds, and that is still the same for every input."""
        names = [name for name in calls[0].outputs if name not in self._ignored]
        constant = [name for name in names if self._is_constant([call.outputs[name] for call in calls])]
        if constant and self._source.probes:
            with _setting(self._source.probes, "output_noise", _OVERWHELMING):
                fed = {name for call in calls[:2] for name in self._moved(call)}
            constant = [name for name in constant if name in fed]
        elif constant != names or not self._source.inputs:
            return None
        return f"output {constant[0]!r} is the same for every input that was tried" if constant else None

    def _moved(self, call: Call) -> list[str]:
        try:
            outputs: Arrays = call.replay(call.inputs)
        except Exception:  # A source that fails has noticed, but shows nothing of its outputs.
            return []
        compared = (name for name in outputs if name not in self._ignored)
        return [name for name in compared if self.tolerance.gap(call.outputs[name], outputs[name]).excess > 1]

    def _is_constant(self, answers: list[np.ndarray]) -> bool:
        """Whether all rows of all answers are alike."""
        rows = [
            each.reshape(-1, each.shape[-1] if each.ndim > 1 and not is_discrete(each) else 1)
            for each in answers
            if each.size
        ]
        if not rows or len({each.shape[1] for each in rows}) > 1 or sum(map(len, rows)) < 2:
            return False
        return all(
            self.tolerance.gap(np.broadcast_to(rows[0][0], each.shape), each).excess <= 1 for each in rows
        )


@contextmanager
def _setting(probes: Sequence[Probe], name: str, noise: float) -> Iterator[None]:
    for probe in probes:
        setattr(probe, name, noise)
    try:
        yield
    finally:
        for probe in probes:
            setattr(probe, name, 0)
