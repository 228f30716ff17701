"""Runs a source on given and generated inputs, and keeps its answers and what it would not answer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from rnnrewrite.errors import InputError, brief
from rnnrewrite.runner import Arrays, CannotRun
from rnnrewrite.verification.inputs.sample_file import SampleFile
from rnnrewrite.verification.inputs.scenarios import (
    LARGE_VALUES,
    LONG,
    MANY_ROWS,
    SCENARIOS,
    Reading,
    Scenario,
    cost_of,
    generate,
    holds_texts,
    readings,
    shapes_of,
    takes_any_value,
)
from rnnrewrite.verification.reference import Reference

_LONGER = (64, 256, 4096, 32768)
"""For a model that shortens its input a lot, by pooling or by cutting it into frames."""
_ENOUGH_STEPS = 3
"""To show how a layer carries its state."""
_LONG_STEPS, _LEAST_ROWS = 272, 33
_WIDE_BATCH = 2048
"""Rows times units. No lowering branches above it."""
_LARGE = 300
_MOST_VALUES = 1 << 24
"""In one call, unless the model needs more for the shortest scenarios."""


@dataclass(frozen=True)
class Call:
    """One input, and the source's answer."""

    name: str
    inputs: Arrays
    outputs: Arrays
    replay: Callable[[Arrays], Arrays]
    """Runs the source from the state that this call began in. It leaves no trace."""
    scenario: Scenario | None = None
    recorded: Arrays = field(default_factory=dict)
    """What a real device answered."""

    @property
    def where(self) -> str:
        sizes = ", ".join(f"{name} {list(value.shape)}" for name, value in self.inputs.items())
        return f"on {self.name}" + (f" ({sizes})" if self.scenario else "")

    @property
    def size(self) -> int:
        return sum(value.size for value in (*self.inputs.values(), *self.outputs.values()))


@dataclass
class Trial:
    source: Reference
    chunk: int | None = None
    """The result takes this many steps at a time, so every input must be several such chunks."""
    reach: int = 0
    """How many steps back the model's convolutions see. The long input goes well past that."""
    calls: list[Call] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason, by scenario."""
    reading: Reading | None = None
    """The one that the source took first. Under another, a long input might pass as a large batch."""

    def run_samples(self, file: SampleFile) -> None:
        for number, sample in enumerate(file.samples):
            feed = file.feed(sample, self.source.inputs)
            try:
                self.calls.append(replace(self._call(f"sample {number}", feed), recorded=sample.outputs))
            except Exception as error:
                raise InputError(f"{file.path}: the model rejects sample {number}: {brief(error)}") from error

    def run_ordinary(self) -> None:
        """Tries every shape of mask. Raises CannotRun if all that the source took is some oddity."""
        given, (full, *others) = len(self.calls), SCENARIOS
        steps = self._working_length(full)
        for scenario in others:
            lengthened = replace(
                scenario, steps=steps, mask_steps=-steps if scenario.is_empty else scenario.mask_steps
            )
            self._try(scenario if steps == full.steps or scenario.steps == 1 else lengthened)
        if not given and self._typical() is None:
            raise CannotRun(f"generated inputs do not suit it ({self.left_out[full.name]}); pass --samples")

    def run_extremes(self) -> None:
        """Tries many rows, many steps and large values, as far as the model's sizes can vary."""
        typical = self._typical()
        if typical is None or typical.scenario is None:
            self.left_out |= dict.fromkeys((MANY_ROWS, LARGE_VALUES, LONG), "it takes only the given samples")
            return
        batch, steps = typical.scenario.batch, typical.scenario.steps
        typical.replay(typical.inputs)
        probes = self.source.probes
        if self._varies(batch=batch + 1):
            narrowest = min((probe.width for probe in probes if probe.width), default=_WIDE_BATCH)
            wanted = max(_WIDE_BATCH // narrowest + 1, _LEAST_ROWS)
            if rows := self._affordable(MANY_ROWS, wanted, _LEAST_ROWS, typical.size / batch):
                self._try(Scenario(MANY_ROWS, rows, steps))
        if any(map(takes_any_value, self.source.inputs.values())):
            self._try(Scenario(LARGE_VALUES, batch, steps, scale=_LARGE))
        if self._varies(steps=steps + 1):
            seen = max((probe.steps for probe in probes if probe.steps), default=steps)
            wanted = _LONG_STEPS * max(steps // seen, 1) + 2 * self.reach
            if length := self._affordable(LONG, wanted, _LONG_STEPS, 2 * typical.size / batch / steps):
                self._try(Scenario(LONG, 2, length))

    def random_outputs(self) -> set[str]:
        """Names the outputs that differ between two runs on the same input."""
        return {
            name
            for call in (self.calls if self.source.may_be_random else ())
            for name, value in call.replay(call.inputs).items()
            if not np.array_equal(value, call.outputs[name], equal_nan=value.dtype.kind == "f")
        }

    def _typical(self) -> Call | None:
        usual = [call for call in self.calls if call.scenario and call.name in ("full rows", "right padding")]
        return next((call for call in reversed(usual) if call.name == usual[0].name), None)

    def _working_length(self, full: Scenario) -> int:
        """Tries longer inputs until every layer gets enough steps, and returns the length that did best."""
        best, most = full.steps, -1
        for steps in (full.steps, *(_LONGER if self._varies(steps=full.steps + 1) else ())):
            if self._try(replace(full, steps=steps)):
                seen = min(
                    (p.steps for p in self.source.probes if p.steps is not None), default=_ENOUGH_STEPS
                )
                if seen > most:
                    best, most = steps, seen
                if seen >= _ENOUGH_STEPS:
                    break
        return best

    def _varies(self, **sizes: int) -> bool:
        """Whether the inputs' shapes follow a size of the scenario."""
        usual, other = SCENARIOS[0], replace(SCENARIOS[0], **sizes)  # type: ignore[arg-type]
        specs, reading = self.source.inputs, self.reading or Reading()
        if "steps" in sizes and any(map(holds_texts, specs.values())):
            return True
        return shapes_of(specs, usual, reading) != shapes_of(specs, other, reading)

    def _affordable(self, name: str, wanted: int, least: int, values_each: float) -> int | None:
        size = min(wanted, int(_MOST_VALUES / max(values_each, 1)))
        if size < wanted:
            reached = f" of {wanted}" if size >= least else ""
            self.left_out[name + reached] = "the model's inputs and outputs are too large for it"
        return size if size >= least else None

    def _try(self, scenario: Scenario) -> bool:
        if self.chunk:
            scenario = replace(scenario, steps=self.chunk * max(-(-scenario.steps // self.chunk), 3))
        specs, failures, accepted = self.source.inputs, [], False
        for reading in [self.reading] if self.reading else readings(specs):
            if (
                cost_of(specs, scenario, reading) > _MOST_VALUES
                and scenario.steps >= _LONGER[0]
                and not self.chunk
            ):
                continue
            feed = generate(specs, scenario, reading, seed=len(self.calls))
            try:
                self.calls.append(replace(self._call(scenario.name, feed), scenario=scenario))
            except Exception as error:  # Each runtime has its own, and any means "not an input for me".
                failures.append(f"the source rejects it: {brief(error, 160)}")
                continue
            # A time-major model takes a batch-major input too, and steps through its rows.
            seen = {probe.steps for probe in self.source.probes}
            swapped = seen == {scenario.batch} and scenario.batch != scenario.steps
            if not (accepted and swapped):
                self.reading, accepted = reading, True
            self.left_out.pop(scenario.name, None)
            if not swapped or reading.time_major:
                break
        if all(call.name != scenario.name for call in self.calls):
            self.left_out.setdefault(scenario.name, next(iter(failures), "its inputs would be too large"))
        return accepted

    def _call(self, name: str, feed: Arrays) -> Call:
        """Runs the source. An input that it rejects halfway must not advance its state."""
        rewind = self._snapshot()
        try:
            return Call(name, feed, self.source.run(feed), partial(self._replay, rewind))
        except Exception:
            rewind()
            raise

    def _replay(self, rewind: Callable[[], None], feed: Arrays) -> Arrays:
        resume = self._snapshot()
        rewind()
        try:
            return self.source.run(feed)
        finally:
            resume()

    def _snapshot(self) -> Callable[[], None]:
        return self.source.snapshot() if self.source.snapshot else lambda: None
