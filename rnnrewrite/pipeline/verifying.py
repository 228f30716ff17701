"""Opens a source and a result for verification, and makes the second conversions that it asks for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from rnnrewrite.errors import InputError, InternalError, MismatchError, RefusedError
from rnnrewrite.options import ExportOptions, Format, VerifyOptions
from rnnrewrite.pipeline.locating import where_it_begins
from rnnrewrite.pipeline.request import Request
from rnnrewrite.pipeline.source import Source
from rnnrewrite.pipeline.writing import write
from rnnrewrite.pipeline.written import Written
from rnnrewrite.results import Verification
from rnnrewrite.runner import Arrays, CannotLoad, CannotRun, NonFiniteWeights, Runner, TrainableRunner
from rnnrewrite.sources.detect import EXPORTS
from rnnrewrite.sources.soundness import require_loadable
from rnnrewrite.targets import target_for
from rnnrewrite.verification.compare import Need, compare
from rnnrewrite.verification.gradients import with_gradients
from rnnrewrite.verification.inputs.sample_file import SampleFile
from rnnrewrite.verification.judge import Pair
from rnnrewrite.verification.keras_layers import layer_pairs
from rnnrewrite.verification.recordings import compare_with_recordings
from rnnrewrite.verification.reference import Masks, Reference
from rnnrewrite.verification.signatures import (
    all_of,
    fitting_samples,
    merged,
    narrowed_inputs,
    shared_signatures,
    without_signatures,
)
from rnnrewrite.verification.states import Stream, Streaming, states_of
from rnnrewrite.verification.streams import guessed_streaming, needs_any_length, pairs_of_states
from rnnrewrite.verification.tokenizing import taking_text

_NUMPY_KERNELS = "the result keeps ops that only a GPU runs, so NumPy stood in for them on both sides"


@dataclass(frozen=True)
class Verifier:
    source: Source
    result: Written
    options: VerifyOptions
    samples: SampleFile | None
    request: Request | None = None
    """How the result was made, where that is known. A second conversion is made the same way."""
    on_feed: Callable[[Arrays], None] | None = None
    """It is told each input that the result is run on."""
    streams: dict[str, Written] = field(default_factory=dict)
    """Conversions of the source that take chunks of any length, by signature."""

    def verify(self) -> Verification:
        """Raises MismatchError, or says whether the two were shown to be equal."""
        path = self.source.location.path
        try:
            return self._verify()
        except NonFiniteWeights as reason:
            raise RefusedError(f"{path}: {reason}, so no runtime would give right answers") from reason
        except CannotRun as reason:
            require_loadable(path)
            return Verification("unverified", reason=str(reason))
        except MismatchError:
            require_loadable(path)
            raise

    def whole_pairs(self) -> Iterator[Pair]:
        """Yields, for each signature, the source and the result as a caller would drive it."""
        for key, (reference, runner) in shared_signatures(self._references(), self._runners()).items():
            samples = fitting_samples(self.samples, {key: reference}).get(key)
            yield self._pairs(key, reference, runner, samples)[-1]

    def _verify(self) -> Verification:
        try:
            references = self._references()
        except NonFiniteWeights:
            raise
        except CannotRun as reason:
            return self._verify_without_source(reason)
        shared = shared_signatures(references, self._runners())
        # Signatures may share a state, and each comparison leaves the result's changed.
        for key in list(shared)[1:]:
            if references[key].snapshot:
                shared[key] = references[key], self._runners()[key]
        samples = fitting_samples(self.samples, references)
        done = all_of({key: partial(self._signature, key, *shared[key], samples.get(key)) for key in shared})
        return without_signatures(done, references.keys() - shared.keys(), "the result does not have it")

    def _references(self) -> Mapping[str, Reference]:
        return self.source.references(self.result.signature, masks=self.result.masks)

    def _runners(self) -> Mapping[str, Runner]:
        try:
            return self.result.open(fixing_noise=self.source.fixes_noise)
        except CannotLoad as reason:
            raise MismatchError(f"the result does not load: {reason}") from reason

    def _verify_without_source(self, reason: CannotRun) -> Verification:
        """Makes the comparisons that are left when the source cannot be run whole."""
        doubt = f"the source cannot be run: {reason}"
        if self.samples is not None and self.samples.has_outputs:
            return compare_with_recordings(self._runners(), self.samples, self.options, self.result.tokenizer)
        with suppress(CannotRun):  # A result that does not load is a mismatch all the same.
            self._runners()
        if self.source.is_keras and self.result.is_keras:
            pairs = layer_pairs(self.source.location.path, self.result.location.path, self.source.read)
            if pairs:
                all_of({name: partial(self._compare_alone, pair) for name, pair in pairs.items()})
                doubt += ". Its recurrent and convolutional layers agree, one by one"
        raise CannotRun(doubt) from reason

    def _compare_alone(self, pair: Pair) -> Verification:
        return compare(pair, self.options).verification

    def _signature(
        self, key: str, reference: Reference, runner: Runner, samples: SampleFile | None
    ) -> Verification:
        pairs = self._pairs(key, reference, runner, samples)
        try:
            verdicts = [compare(pair, self.options, may_ask=self._views()) for pair in pairs]
        except MismatchError as error:
            signature = None if self.source.is_keras else key.rpartition("/")[2]
            if error.inputs and (
                place := where_it_begins(self.source, self.result, signature, {**error.inputs})
            ):
                error.args = (f"{error}. {place}",)
            raise
        parts = [verdict.verification for verdict in verdicts]
        for need in dict.fromkeys(verdict.need for verdict in verdicts):
            if need is not None:
                parts.append(replace(self._verify_view(key, need, samples), samples=0))
        return self._with_gradients(merged(parts), runner)

    def _with_gradients(self, done: Verification, runner: Runner) -> Verification:
        if not isinstance(runner, TrainableRunner) or self.source.exposes_layers or self.source.fixes_noise:
            return done
        source = self.source.for_writing(self.request) if self.request else self.source
        if not source.is_keras:
            return replace(done, left_out=(*done.left_out, "gradients: the source is no Keras file"))
        reference = partial(_only_reference, source, self.result.masks)
        return with_gradients(done, source.location.path, source.read, reference, runner, source.scaling)

    def _pairs(
        self, key: str, reference: Reference, runner: Runner, samples: SampleFile | None
    ) -> list[Pair]:
        """Lists what to compare for one signature. The last pair drives the result as a caller would."""
        caveats = [*reference.caveats, *([_NUMPY_KERNELS] if isinstance(runner, Reference) else [])]
        if self.result.target is None:  # Else the sizes are those that the user asked for.
            caveats += narrowed_inputs(reference, runner)
        reference = replace(reference, caveats=tuple(caveats))
        if self.on_feed:
            runner = _watched(runner, self.on_feed)
        if self.result.tokenizer:
            runner = taking_text(runner, self.result.tokenizer, reference.inputs)
        has_head = not self.source.exposes_layers
        pair = Pair(
            reference, runner, samples, fits_masks=self.result.masks is Masks.FITTED, has_head=has_head
        )
        pair = replace(pair, on_tensorflow=self.result.location.container not in EXPORTS)
        if not states_of(runner) or states_of(reference):
            return [pair]
        streaming = self.result.streaming or self._guess_streaming(key, pair)
        if not needs_any_length(pair, streaming):
            return pairs_of_states(pair, streaming)
        any_length = self._any_length(key)
        assert any_length.streaming
        (opened,) = any_length.open().values()
        return pairs_of_states(pair, streaming, Stream(opened, any_length.streaming))

    def _guess_streaming(self, key: str, pair: Pair) -> Streaming:
        """Finds out how a file is to be fed, by making a streaming model of its source."""
        try:
            streaming = self._any_length(key).streaming
        except CannotRun:
            if pair.source.snapshot is None:
                raise
            return Streaming()
        assert streaming
        return guessed_streaming(pair.result, streaming)

    def _any_length(self, key: str) -> Written:
        if key not in self.streams:
            export = ExportOptions(expose_state=True)
            request = Request(Format.SAVEDMODEL, target_for(Format.SAVEDMODEL), export=export)
            self.streams[key] = _second_conversion(self.source, self._for_signature(request, key))
        return self.streams[key]

    def _views(self) -> set[Need]:
        """Returns the needs that a second conversion could still meet."""
        if self.request is None:
            return set()
        is_met = {Need.LAYER_OUTPUTS: self.source.exposes_layers, Need.FIXED_NOISE: self.source.fixes_noise}
        return {need for need in Need if not is_met[need]}

    def _verify_view(self, key: str, need: Need, samples: SampleFile | None) -> Verification:
        assert self.request is not None
        source = self.source.for_writing(self.request)
        if need is Need.FIXED_NOISE:
            view, request = source.with_fixed_noise(), self.request
        else:
            request = self._for_signature(self.request, key)
            view = source.with_layers_exposed(request.export.signature)
        result = _second_conversion(view, request)
        return Verifier(view, result, self.options, samples and samples.without_outputs(), request)._verify()

    def _for_signature(self, request: Request, key: str) -> Request:
        return request.exporting(signature=None if self.source.is_keras else key.rpartition("/")[2])


def _only_reference(source: Source, masks: Masks) -> Reference:
    (reference,) = source.references(masks=masks).values()
    return reference


def _watched(runner: Runner, on_feed: Callable[[Arrays], None]) -> Runner:
    def run(feed: Arrays) -> Arrays:
        on_feed(feed)
        return runner.run(feed)

    return replace(runner, run=run)


def _second_conversion(source: Source, request: Request) -> Written:
    folder = source.new_folder()
    if request.export.tokenizer:
        request = request.exporting(tokenizer=folder / "tokenizer.json")
    try:
        return write(source, folder / f"result{request.format.suffix}", request)
    except InternalError:
        raise
    except (RefusedError, InputError) as error:
        raise CannotRun(f"the second conversion that it takes to tell was refused: {error}") from error
