"""Drives a model whose states are inputs and outputs, so that it can be compared with one that hides them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from rnnrewrite.verification.runner import Arrays, InputSpec, Runner

_IN, _OUT = "state_in_", "state_out_"


def has_states(runner: Runner) -> bool:
    return any(name.startswith(_IN) for name in runner.inputs)


def _split_inputs(runner: Runner) -> tuple[dict[str, InputSpec], dict[str, InputSpec]]:
    states = {name: spec for name, spec in runner.inputs.items() if name.startswith(_IN)}
    return {name: spec for name, spec in runner.inputs.items() if name not in states}, states


def _zeros(specs: Mapping[str, InputSpec], batch: int) -> Arrays:
    return {
        name: np.zeros([size or batch for size in spec.shape or ()], spec.dtype)
        for name, spec in specs.items()
    }


def _advance(runner: Runner, feed: Arrays, states: Arrays) -> Arrays:
    outputs = runner.run(feed | states)
    states.update({name: outputs.pop(_OUT + name.removeprefix(_IN)) for name in states})
    return outputs


def carrying_state(runner: Runner, initial: Arrays) -> Runner:
    """Each call starts from the states that the last one left."""
    inputs, specs = _split_inputs(runner)
    states = _zeros(specs, 1) | initial
    return replace(runner, inputs=inputs, run=lambda feed: _advance(runner, feed, states))


def starting_afresh(runner: Runner) -> Runner:
    """Each call starts from zeros. The first axis of the inputs is taken for the batch."""
    inputs, specs = _split_inputs(runner)

    def run(feed: Arrays) -> Arrays:
        return _advance(runner, feed, _zeros(specs, len(max(feed.values(), key=np.ndim))))

    return replace(runner, inputs=inputs, run=run)


def in_chunks(
    runner: Runner, whole: Runner, sequences: Sequence[str], axis: int, initial: Arrays
) -> tuple[Runner, Runner]:
    """`whole`, and a runner that answers like it by feeding `runner` a chunk at a time.

    `initial` names the states of stateful layers, which also last from one call to the next.
    """
    inputs, specs = _split_inputs(runner)
    chunk = (inputs[sequences[0]].shape or ())[axis]
    lasting = dict(initial)
    shapes: dict[str | int, tuple[int, ...]] = {}

    def run_whole(feed: Arrays) -> Arrays:
        outputs = whole.run(feed)
        shapes.update({position: value.shape for position, value in enumerate(outputs.values())})
        shapes.update({name: value.shape for name, value in outputs.items()})
        return outputs

    def run_chunks(feed: Arrays) -> Arrays:
        batch, steps = (feed[sequences[0]].shape[at] for at in (1 - axis, axis))
        cuts = range(0, steps + 1, chunk) if chunk else sorted({0, steps // 3, steps - 1, steps})
        states = _zeros(specs, batch) | lasting
        answers = [_advance(runner, _chunk(feed, sequences, axis, *span), states) for span in pairwise(cuts)]
        lasting.update({name: states[name] for name in lasting})
        return {
            name: last
            if last.shape == shapes.get(name, shapes[position]) or last.ndim <= axis
            else np.concatenate([answer[name] for answer in answers], axis)
            for position, (name, last) in enumerate(answers[-1].items())
        }

    def whole_spec(name: str, spec: InputSpec) -> InputSpec:
        if name not in sequences or not spec.shape:
            return spec
        steps = (whole.inputs.get(name, spec).shape or spec.shape)[axis] or (chunk and 3 * chunk)
        return replace(spec, shape=(*spec.shape[:axis], steps, *spec.shape[axis + 1 :]))

    whole_inputs = {name: whole_spec(name, spec) for name, spec in inputs.items()}
    return replace(whole, run=run_whole), replace(runner, inputs=whole_inputs, run=run_chunks)


def _chunk(feed: Arrays, sequences: Sequence[str], axis: int, start: int, stop: int) -> Arrays:
    chunk = {}
    for name, value in feed.items():
        if name in sequences:
            chunk[name] = value[(slice(None),) * axis + (slice(start, stop),)]
        else:
            is_length = value.dtype.kind in "iu" and value.ndim == 1
            chunk[name] = np.clip(value - start, 0, stop - start).astype(value.dtype) if is_length else value
    return chunk
