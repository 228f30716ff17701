"""Verifies whole models: opens both sides by their format, and compares every signature that they share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import TypeAlias

from rnnrewrite.errors import InputError, MismatchError
from rnnrewrite.formats.detect import Container, Source, detect
from rnnrewrite.formats.graph_model import DEFAULT_SIGNATURE
from rnnrewrite.formats.reading import read_graphs
from rnnrewrite.options import ReadOptions, VerifyOptions
from rnnrewrite.results import Verification
from rnnrewrite.verification.compare import compare, generated_calls
from rnnrewrite.verification.graph_runner import needs_reference, open_as_saved, open_reference
from rnnrewrite.verification.inputs.sample_file import SampleFile, read_samples
from rnnrewrite.verification.keras_runner import layer_pairs, open_keras
from rnnrewrite.verification.onnx_runner import open_onnx
from rnnrewrite.verification.runner import Arrays, CannotLoad, CannotRun, Runner
from rnnrewrite.verification.states import carrying_state, has_states, in_chunks, starting_afresh
from rnnrewrite.verification.tflite_runner import open_tflite

Runners: TypeAlias = dict[str, Runner]
"""By signature. A SavedModel with several meta graphs puts their tags in front."""


@dataclass(frozen=True)
class Side:
    """One of the two models."""

    path: Path
    read: ReadOptions
    signature: str | None = None
    """Only this one. By default, all."""
    traced: Path | None = None
    """For a Keras file: its graph, which answers for the masks on which Keras itself fails."""

    def open(self, *, as_reference: bool) -> Runners:
        source = detect(self.path)
        if source.container is Container.ONNX:
            return {DEFAULT_SIGNATURE: open_onnx(source.path)}
        if source.container is Container.TFLITE:
            return {DEFAULT_SIGNATURE: open_tflite(source.path)}
        if source.container is Container.KERAS:
            return {DEFAULT_SIGNATURE: self._with_fallback(open_keras(source.path, self.read))}
        return self._open_graphs(source, as_reference)

    def _open_graphs(self, source: Source, as_reference: bool) -> Runners:
        model = read_graphs(source, self.read)
        wanted = [(module, list(module.signatures)) for module in model.modules]
        if self.signature is not None:
            module, key = model.pick_signature(self.signature)
            wanted = [(module, [key])]
        runners: Runners = {}
        for module, keys in wanted:
            opener = open_reference if as_reference or needs_reference(module, keys) else open_as_saved
            tags = ",".join(module.meta_graph.meta_info_def.tags) + "/" if len(wanted) > 1 else ""
            runners |= {tags + key: runner for key, runner in opener(model, module, keys, self.read).items()}
        if not runners:
            raise CannotRun("it has no signature")
        return runners

    def _with_fallback(self, keras: Runner) -> Runner:
        if self.traced is None:
            return keras
        graph = cache(
            lambda: Side(self.traced or self.path, self.read).open(as_reference=True)[DEFAULT_SIGNATURE]
        )
        answered = False

        def run(feed: Arrays) -> Arrays:
            nonlocal answered
            try:
                outputs, answered = keras.run(feed), True
            except Exception:
                # The graph is our own work, so it never answers alone.
                if not answered:
                    raise
                return graph().run(feed)
            return outputs

        return replace(keras, run=run)


@dataclass(frozen=True)
class Streaming:
    """How to drive a result whose states are inputs and outputs."""

    initial: Arrays = field(default_factory=dict)
    time_axis: int | None = None
    sequences: tuple[str, ...] = ()
    """The inputs that are to be fed in chunks, along `time_axis`."""
    guessed: bool = False
    """Nothing is known but the two files, so the source is asked whether it keeps state."""


def verify_models(source: Side, result: Side, options: VerifyOptions, streaming: Streaming) -> Verification:
    """Raises MismatchError, or says whether the two could be compared."""
    samples = None if options.samples is None else read_samples(options.samples)
    try:
        return _verify(source, result, samples, options, streaming)
    except CannotRun as reason:
        return Verification("unverified", reason=str(reason))
    except MismatchError as error:
        if _is_random(source, options):
            return Verification(
                "unverified", reason="the source answers differently from one run to the next"
            )
        if streaming.time_axis is not None:
            hint = "Only recurrent layers may look across steps"
            raise MismatchError(f"fed in chunks, {error}. {hint}") from error
        raise


def _verify(
    source: Side, result: Side, samples: SampleFile | None, options: VerifyOptions, streaming: Streaming
) -> Verification:
    recorded = samples is not None and all(sample.outputs for sample in samples.samples)
    try:
        references = source.open(as_reference=True)
    except CannotRun as reason:
        if {detect(side.path).container for side in (source, result)} == {Container.KERAS}:
            pairs = layer_pairs(source.path, result.path, source.read)
            return _merged(
                {name: partial(compare, old, new, None, options) for name, old, new in pairs}, reason
            )
        if not recorded:
            raise CannotRun(f"the source cannot be run: {reason}") from reason
        references = {}
    try:
        candidates = result.open(as_reference=False)
    except CannotLoad as reason:
        raise MismatchError(f"the result does not load, so the source may be damaged: {reason}") from reason

    comparisons, unused = {}, samples
    for key, (reference, candidate) in _paired(references, candidates).items():
        if reference is not None and has_states(candidate) and not has_states(reference):
            if streaming.guessed and not _keeps_state(source, key):
                candidate = starting_afresh(candidate)
            elif streaming.time_axis is None:
                candidate = carrying_state(candidate, streaming.initial)
            else:
                reference, candidate = in_chunks(
                    candidate, reference, streaming.sequences, streaming.time_axis, streaming.initial
                )
        fits = samples is not None and samples.fits(key.rpartition("/")[2], (reference or candidate).inputs)
        unused = None if fits else unused
        if reference is not None or fits:
            comparisons[key] = partial(compare, reference, candidate, samples if fits else None, options)
    if unused is not None:
        inputs = " or ".join(
            dict.fromkeys(str(list(each.inputs)) for each in (references or candidates).values())
        )
        raise InputError(
            f"{unused.path}: it holds {list(unused.samples[0].inputs)}, and the model takes {inputs}"
        )
    return _merged(comparisons, CannotRun("nothing was compared"))


def _paired(references: Runners, candidates: Runners) -> dict[str, tuple[Runner | None, Runner]]:
    if not references:
        return {key: (None, candidate) for key, candidate in candidates.items()}
    if len(references) == len(candidates) == 1:
        (candidate,) = candidates.values()
        return {key: (reference, candidate) for key, reference in references.items()}
    shared = {key: (references[key], candidates[key]) for key in references if key in candidates}
    if not shared:
        raise InputError(
            f"the models share no signature; pass --signature with one of: {', '.join(references)}"
        )
    if len(candidates) > 1 and (lost := references.keys() - candidates.keys()):
        raise MismatchError(f"the result lacks signature {min(lost)!r}")
    return dict(shared)


def _merged(comparisons: Mapping[str, Callable[[], Verification]], if_none: CannotRun) -> Verification:
    """A mismatch anywhere counts, even if something else could not be run."""
    done, doubt = [], None if comparisons else if_none
    for name, comparison in comparisons.items():
        prefix = f"{name}: " if len(comparisons) > 1 else ""
        try:
            done.append(comparison())
        except CannotRun as reason:
            doubt = doubt or CannotRun(f"{prefix}{reason}")
        except MismatchError as error:
            raise MismatchError(f"{prefix}{error}") from error
    if doubt is not None:
        raise doubt
    return Verification(
        "verified", max(each.max_error or 0.0 for each in done), sum(each.samples for each in done)
    )


def _keeps_state(source: Side, key: str) -> bool:
    runner = source.open(as_reference=True)[key]
    call = next(generated_calls(runner))
    return any((value != call.outputs[name]).any() for name, value in runner.run(call.inputs).items())


def _is_random(source: Side, options: VerifyOptions) -> bool:
    try:
        first, second = source.open(as_reference=True), source.open(as_reference=True)
        for key in first:
            compare(first[key], second[key], None, options)
    except MismatchError:
        return True
    except CannotRun:
        pass
    return False
