"""Feeds a source and a result the same inputs, and judges whether that shows them to be equal."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnrewrite.errors import MismatchError, brief
from rnnrewrite.options import VerifyOptions
from rnnrewrite.results import Verification
from rnnrewrite.runner import Arrays, CannotRun, InputSpec, Runner
from rnnrewrite.verification.inputs.sample_file import SampleFile
from rnnrewrite.verification.inputs.scenarios import LARGE_VALUES, LONG
from rnnrewrite.verification.reference import Reference
from rnnrewrite.verification.reference.stand_ins import GUARD_MESSAGE
from rnnrewrite.verification.sensitivity import Sensitivity
from rnnrewrite.verification.tolerance import Tolerance
from rnnrewrite.verification.trial import Call, Trial

_TRIVIAL = ("one step", "an empty mask")
"""In these no state is carried."""
_WINDOWED = ("Conv", "DepthwiseConv", "MaxPool", "AvgPool")
_CHAOTIC = 100
"""Where rounding alone moves an output by this many tolerances, agreement means nothing."""
_MOST_DISTURBED = 32
"""Layers. Disturbing each takes a run of all, so more are quicker to compare directly."""


@dataclass(frozen=True)
class Pair:
    """One signature of each model."""

    source: Reference
    result: Runner
    chunk: int | None = None
    """The result is fed this many steps at a time."""
    reach: int = 0
    """How many steps back its convolutions see."""
    fits_masks: bool = True
    """The result promises to take a mask of any length. A Keras file does not."""


class _LeftOut(Exception):
    """A call cannot be judged. The message says why."""


def compare(
    pair: Pair,
    options: VerifyOptions,
    samples: SampleFile | None = None,
    compare_layers: Callable[[], Verification] | None = None,
    *,
    has_head: bool = True,
) -> Verification:
    """Raises MismatchError if the two differ, and CannotRun if an error might have gone unseen.

    `compare_layers` compares the recurrent layers' own outputs, where the model's say too little of them.
    It calls this function again, without `has_head`.
    """
    source = replace(pair.source, inputs=common_inputs(pair.source, pair.result))
    trial = Trial(source, pair.chunk, pair.reach)
    if samples:
        trial.run_samples(samples)
    trial.run_ordinary()
    trial.run_extremes()
    random = trial.random_outputs()
    tolerance = Tolerance.of(options, source.precision, has_softmax="Softmax" in (source.ops or ()))
    sensitivity = Sensitivity(source, random, tolerance.by_ratio)
    judge = _Judge(replace(pair, source=source), options, samples, sensitivity, random)
    errors, judged = [], []
    for call in trial.calls:
        try:
            error = judge.largest_error(call)
        except _LeftOut as reason:
            trial.left_out[call.name] = str(reason)
            continue
        errors.append(0.0 if call.name == LARGE_VALUES else error)
        judged += [] if call.name == LARGE_VALUES else [call]
    if random:
        raise CannotRun(f"output {min(random)!r} of the source answers differently from one run to the next")
    if all(call.name in _TRIVIAL for call in judged):
        raise CannotRun(
            f"no ordinary input could be compared ({[*trial.left_out.values()][-1]}); pass --samples"
        )

    left_out = tuple(f"{name}: {reason}" for name, reason in trial.left_out.items())
    verification = Verification(
        "verified", max(errors), len(errors), left_out=left_out, caveats=source.caveats
    )
    if compare_layers and len(source.probes) > _MOST_DISTURBED:
        blind_spot: str | None = "it has many layers"
    else:
        blind_spot = sensitivity.blind_layer(judged) or (
            sensitivity.dead_output(judged) if has_head else None
        )
    if blind_spot is None:
        return verification
    if compare_layers is None or not source.probes:
        raise CannotRun(f"{blind_spot}; pass --samples with varied inputs")
    layers = compare_layers()
    caveat = f"{blind_spot}. Its recurrent layers were compared directly, in a second conversion"
    return merged([replace(verification, caveats=(*source.caveats, caveat)), replace(layers, samples=0)])


def compare_with_recording(result: Runner, samples: SampleFile, options: VerifyOptions) -> Verification:
    """Compares with the recorded outputs alone, for a source that cannot run here."""
    trial = Trial(Reference(result.inputs, lambda feed: {}))
    trial.run_samples(samples)
    sensitivity = Sensitivity(trial.source, ())
    judge = _Judge(Pair(trial.source, result), options, samples, sensitivity, set())
    try:
        errors = [judge.largest_error(call) for call in trial.calls]
    except _LeftOut as reason:
        raise CannotRun(str(reason)) from None
    if dead := sensitivity.dead_output([replace(call, outputs=call.recorded) for call in trial.calls]):
        raise CannotRun(dead)
    caveat = (
        "the source cannot run here, so only its recorded outputs were compared, and no layer was disturbed"
    )
    return Verification("verified", max(errors), len(errors), caveats=(caveat,))


def merged(parts: list[Verification]) -> Verification:
    return Verification(
        "verified",
        max(part.max_error or 0.0 for part in parts),
        sum(part.samples for part in parts),
        left_out=tuple(dict.fromkeys(entry for part in parts for entry in part.left_out)),
        caveats=tuple(dict.fromkeys(entry for part in parts for entry in part.caveats)),
    )


class _Judge:
    """Runs the result on each call in turn, and holds its answer against the source's."""

    def __init__(
        self,
        pair: Pair,
        options: VerifyOptions,
        samples: SampleFile | None,
        sensitivity: Sensitivity,
        random: set[str],
    ) -> None:
        self._pair, self._sensitivity, self._random = pair, sensitivity, random
        precision = pair.source.precision
        self._tolerance = Tolerance.of(options, precision, has_softmax=sensitivity.tolerance.by_ratio)
        self._on_device = Tolerance.of(
            options, precision, *(() if samples and samples.device == "CPU" else ["tf32"])
        )
        # Large values round coarsely. They are there to show an overflow.
        self._coarse = Tolerance.of(VerifyOptions(), precision, "float16")
        self._parted = False

    def largest_error(self, call: Call) -> float:
        if self._parted:
            raise _LeftOut("the two models' states had parted")
        try:
            return self._largest_error(call, self._answer(call))
        except _LeftOut:
            self._parted = self._pair.source.snapshot is not None
            raise
        except MismatchError:
            if not self._is_shorter_than_a_window(call):
                raise
            self._parted = self._pair.source.snapshot is not None
            raise _LeftOut("it is shorter than a window, so the source answers with no number") from None

    def _is_shorter_than_a_window(self, call: Call) -> bool:
        """TensorFlow then goes on with no steps, where other runtimes fail or take a partial window."""
        if call.scenario is None or call.name in (LARGE_VALUES, LONG):
            return False
        floats = (value for value in call.outputs.values() if value.dtype.kind == "f")
        has_windows = any(op.startswith(_WINDOWED) for op in self._pair.source.ops or ())
        return has_windows and any(not np.isfinite(value).any() for value in floats)

    def _answer(self, call: Call) -> Arrays:
        try:
            return answer_of(self._pair, call)
        except Exception as error:
            if GUARD_MESSAGE in str(error):
                raise _LeftOut("the source asserts right padding, and the result keeps that check") from None
            if call.scenario and call.scenario.mask_steps and not self._pair.fits_masks:
                raise _LeftOut("Keras takes only a mask that is as long as its input") from None
            raise MismatchError(f"the result fails {call.where}: {brief(error)}") from error

    def _largest_error(self, call: Call, got: Arrays) -> float:
        errors = [0.0]
        for name, answer in self._paired(call.recorded, got).items():
            gap = self._on_device.gap(call.recorded[name], answer)
            if gap.excess > 1:
                raise MismatchError(f"output {name!r} {gap.description} {call.where}, as recorded")
            errors.append(gap.error)
        doubt = None
        for name, answer in self._paired(call.outputs, got).items():
            expected = call.outputs[name]
            if expected.dtype.kind in "fV" and np.isnan(expected).any():
                doubt = f"output {name!r} of the source is not finite"
                if call.name == LARGE_VALUES:
                    continue
            gap = self._tolerance.gap(expected, answer)
            if gap.excess > 1:
                rounding = self._rounding_behind(call, name, answer)
                if rounding is None:
                    raise MismatchError(f"output {name!r} {gap.description} {call.where}")
                if rounding > _CHAOTIC:
                    doubt = f"rounding alone changes output {name!r} of the source"
            errors.append(gap.error)
        if doubt:
            raise _LeftOut(doubt)
        return max(errors)

    def _rounding_behind(self, call: Call, output: str, answer: NDArray[Any]) -> float | None:
        """Returns the rounding error, in tolerances, that explains an answer's distance, if any does."""
        expected = call.outputs[output]
        if call.name == LARGE_VALUES and self._coarse.gap(expected, answer).excess <= 1:
            return 1
        rounding = 2 * self._sensitivity.rounding(call, output)
        distance = self._sensitivity.tolerance.gap(expected, answer).excess
        return rounding if rounding > 1 and distance <= rounding else None

    def _paired(self, expected: Arrays, got: Arrays) -> Arrays:
        return {
            name: value for name, value in paired_outputs(expected, got).items() if name not in self._random
        }


def answer_of(pair: Pair, call: Call) -> Arrays:
    values = [call.inputs[name] for name in pair.source.inputs]
    return pair.result.run(dict(zip(_counterparts(pair.source, pair.result), values)))


def paired_outputs(expected: Arrays, got: Arrays) -> Arrays:
    """Gives the result's outputs the source's names: by name if both have the same, else by position."""
    if expected and len(expected) != len(got):
        raise MismatchError(f"the outputs are {list(got)} instead of {list(expected)}")
    return got if expected.keys() == got.keys() else dict(zip(expected, got.values()))


def _counterparts(source: Runner, result: Runner) -> list[str]:
    """Lists the result's name for each input of the source."""
    if source.inputs.keys() == result.inputs.keys():
        return list(source.inputs)
    if len(source.inputs) == len(result.inputs) == 1:
        return list(result.inputs)
    raise MismatchError(f"the inputs are {list(result.inputs)} instead of {list(source.inputs)}")


def common_inputs(source: Runner, result: Runner) -> dict[str, InputSpec]:
    """Returns the source's inputs, with the sizes that the result fixes and what only it knows."""
    specs = {}
    for (name, spec), own in zip(source.inputs.items(), _counterparts(source, result)):
        other = result.inputs[own]
        shape = other.shape if spec.shape is None else spec.shape
        if spec.shape and other.shape and len(spec.shape) == len(other.shape):
            shape = tuple(size or fixed for size, fixed in zip(spec.shape, other.shape))
        specs[name] = replace(
            spec, shape=shape, id_limit=spec.id_limit or other.id_limit, words=spec.words or other.words
        )
    return specs
