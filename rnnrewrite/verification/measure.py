"""Measures how far a quantized result is from its source. Unlike verification, it expects them to differ."""

from dataclasses import dataclass, field, replace

import numpy as np

from rnnrewrite.errors import MismatchError, brief
from rnnrewrite.options import Precision
from rnnrewrite.results import Verification
from rnnrewrite.runner import Arrays
from rnnrewrite.verification.compare import Pair, answer_of, common_inputs, paired_outputs
from rnnrewrite.verification.inputs.sample_file import SampleFile
from rnnrewrite.verification.tolerance import are_probabilities, is_discrete
from rnnrewrite.verification.trial import Trial

_ALLOWED = {Precision.FLOAT16: 0.01, Precision.INT8: 0.1}
"""As a share of an output's largest value, or of 1 if that is more."""


@dataclass
class Meter:
    """Takes the place of the comparison for each signature, and adds up what it sees."""

    precision: Precision
    atol: float | None
    only_samples: bool
    errors: list[float] = field(default_factory=list)
    same_labels: list[bool] = field(default_factory=list)

    def __call__(self, pair: Pair, samples: SampleFile | None) -> Verification:
        trial = Trial(replace(pair.source, inputs=common_inputs(pair.source, pair.result)), pair.chunk)
        if samples:
            trial.run_samples(samples)
        elif not self.only_samples:
            trial.run_ordinary()
        for call in trial.calls:
            try:
                answer = answer_of(pair, call)
            except Exception as error:
                raise MismatchError(f"the quantized result fails {call.where}: {brief(error)}") from error
            self._add(call.outputs, paired_outputs(call.outputs, answer), call.where)
        return Verification("verified", 0.0, len(trial.calls))

    def _add(self, expected: Arrays, got: Arrays, where: str) -> None:
        largest = 0.0
        for name, wanted in expected.items():
            if is_discrete(wanted):
                self.same_labels += list(
                    np.ravel(wanted == got[name]) if wanted.shape == got[name].shape else [False]
                )
                continue
            finite = np.isfinite(wanted)
            error = float(np.abs(np.float64(wanted) - got[name])[finite].max(initial=0))
            scale = float(np.abs(wanted[finite]).max(initial=1))
            allowed = _ALLOWED[self.precision] * scale if self.atol is None else self.atol
            if not error <= allowed:
                raise MismatchError(
                    f"quantized to {self.precision}, output {name!r} is off by {error:.2g} {where}, and "
                    f"{allowed:.2g} is allowed. Measure on real inputs with --samples, or raise --atol"
                )
            largest = max(largest, error)
            if are_probabilities(wanted) and wanted.shape[-1] > 1:
                self.same_labels += list(np.ravel(wanted.argmax(-1) == got[name].argmax(-1)))
        self.errors.append(largest)
