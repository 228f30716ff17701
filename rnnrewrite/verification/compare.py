"""Feeds two runners the same inputs, and compares their answers."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from rnnrewrite.errors import InputError, MismatchError, brief
from rnnrewrite.options import VerifyOptions
from rnnrewrite.results import Verification
from rnnrewrite.verification.inputs.sample_file import SampleFile
from rnnrewrite.verification.inputs.scenarios import TIERS, candidates
from rnnrewrite.verification.reference.stand_ins import GUARD_MESSAGE
from rnnrewrite.verification.runner import Arrays, CannotRun, InputSpec, Runner
from rnnrewrite.verification.tolerance import Tolerance, require_numbers, require_variety


@dataclass(frozen=True)
class Call:
    where: str
    inputs: Arrays
    outputs: Arrays


def generated_calls(runner: Runner) -> Iterator[Call]:
    """The scenarios that a model accepts, with its answers. Raises CannotRun if it accepts none."""
    first_failure, accepted = None, False
    specs = runner.inputs.values()
    can_grow = any(spec.shape is None or None in (spec.shape[1:] or spec.shape) for spec in specs)
    for scenarios in TIERS:
        for seed, scenario in enumerate(scenarios):
            for feed in candidates(runner.inputs, scenario, seed):
                try:
                    outputs = runner.run(feed)
                except Exception as error:  # Each runtime has its own, and any means "not an input for me".
                    first_failure = first_failure or brief(error)
                    continue
                accepted = True
                sizes = ", ".join(f"{name} {list(value.shape)}" for name, value in feed.items())
                yield Call(f"on {scenario.name} ({sizes})", feed, outputs)
                break
        if not can_grow or (accepted and not runner.wants_longer()):
            break
    if not accepted:
        raise CannotRun(f"it rejects every generated input ({first_failure}); pass --samples")


def given_calls(
    run: Callable[[Arrays], Arrays], specs: Mapping[str, InputSpec], file: SampleFile
) -> Iterator[Call]:
    for number, sample in enumerate(file.samples):
        feed = file.feed(sample, specs)
        try:
            outputs = run(feed)
        except Exception as error:
            raise InputError(f"{file.path}: the model rejects sample {number}: {brief(error)}") from error
        yield Call(f"on sample {number}", feed, outputs)


def compare(
    reference: Runner | None, candidate: Runner, file: SampleFile | None, options: VerifyOptions
) -> Verification:
    """Without a reference, only the outputs recorded in the file are compared with."""
    precisions = [runner.precision for runner in (reference, candidate) if runner]
    tolerance, errors, doubt = Tolerance.of(options, *precisions), [], None
    on_device = Tolerance.of(options, *precisions, *(() if file and file.device == "CPU" else ("tf32",)))
    answers: list[Arrays] = []
    specs = _common_inputs(reference or candidate, candidate)

    def answer(call: Call) -> Arrays | None:
        try:
            return candidate.run(
                dict(zip(_counterparts(specs, candidate), (call.inputs[name] for name in specs)))
            )
        except MismatchError:
            raise
        except Exception as error:
            if GUARD_MESSAGE in str(error):
                return None  # The source fails on this mask too, and its Assert was kept.
            raise MismatchError(f"the result fails {call.where}: {brief(error)}") from error

    def judge(call: Call, recorded: Arrays) -> None:
        nonlocal doubt
        if (got := answer(call)) is None:
            return
        found = [on_device.largest_error(recorded, got, f"{call.where}, as recorded")] if recorded else []
        found += [tolerance.largest_error(call.outputs, got, call.where)] if reference else []
        try:
            require_numbers(call.outputs or recorded)
            errors.extend([max(found)] if found else [])
            answers.append(got)
        except CannotRun as reason:
            doubt = reason

    if file is not None:
        for call, sample in zip(
            given_calls(reference.run if reference else lambda _: {}, specs, file), file.samples
        ):
            judge(call, sample.outputs)
    try:
        for call in generated_calls(replace(reference, inputs=specs)) if reference else ():
            judge(call, {})
    except CannotRun as reason:
        doubt = reason
    if not errors:
        raise doubt or CannotRun("no input was accepted by both models; pass --samples")
    require_variety(answers)
    return Verification("verified", max(errors), len(errors))


def _counterparts(specs: Mapping[str, InputSpec], candidate: Runner) -> list[str]:
    """The candidate's name for each input."""
    if specs.keys() == candidate.inputs.keys():
        return list(specs)
    if len(specs) == len(candidate.inputs) == 1:
        return list(candidate.inputs)
    raise MismatchError(f"the inputs are {list(candidate.inputs)} instead of {list(specs)}")


def _common_inputs(reference: Runner, candidate: Runner) -> dict[str, InputSpec]:
    """The reference's inputs, with the sizes that the candidate fixes and what only it knows."""
    specs = {}
    for (name, spec), own in zip(reference.inputs.items(), _counterparts(reference.inputs, candidate)):
        other = candidate.inputs[own]
        shape = other.shape if spec.shape is None else spec.shape
        if spec.shape and other.shape and len(spec.shape) == len(other.shape):
            shape = tuple(size or fixed for size, fixed in zip(spec.shape, other.shape))
        specs[name] = replace(
            spec, shape=shape, id_limit=spec.id_limit or other.id_limit, words=spec.words or other.words
        )
    return specs
