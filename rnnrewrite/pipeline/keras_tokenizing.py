"""Writes the tokenizer for a model that was trained on the ids of Keras's old `Tokenizer`."""

from dataclasses import replace

from rnnrewrite.errors import InputError, UnverifiedError
from rnnrewrite.frozen.keras_tokenizer import as_document
from rnnrewrite.frozen.tokenizer_json import Rows, write_tokenizer
from rnnrewrite.options import KerasTokenizerOptions, VerifyMode
from rnnrewrite.pipeline.request import Request
from rnnrewrite.pipeline.source import Source
from rnnrewrite.pipeline.written import Written
from rnnrewrite.results import Verification
from rnnrewrite.runner import CannotRun, InputSpec
from rnnrewrite.sources.keras_tokenizer import KerasTokenizer
from rnnrewrite.verification.keras_tokenizing import verify_tokenizer


def add_tokenizer(
    tokenizer: KerasTokenizer,
    options: KerasTokenizerOptions,
    source: Source,
    written: Written,
    verification: Verification,
    request: Request,
) -> Verification:
    """Writes it for the length that the model takes, and returns the verification of both."""
    inputs = _inputs_of_ids(source, written, request)
    length = options.length or _length_of(inputs)
    for name, spec in inputs.items():
        if spec.shape and spec.shape[1] not in (None, length):
            raise InputError(
                f"input {name!r} takes {spec.shape[1]} ids, and the tokenizer would give {length}"
            )
    rows = Rows(length, padding=options.padding, truncating=options.truncating)
    write_tokenizer(as_document(tokenizer, rows), options.output)
    written.journal.warn(*_ids_past_the_table(tokenizer, inputs))
    if request.verify.mode is VerifyMode.OFF:
        return verification
    try:
        texts = verify_tokenizer(tokenizer, options, length)
    except CannotRun as reason:
        if request.verify.mode is VerifyMode.REQUIRE:
            raise UnverifiedError(f"the tokenizer could not be verified: {reason}") from reason
        return Verification("unverified", reason=verification.reason or str(reason))
    written.journal.notes.append(f"the tokenizer gives the ids of Keras's on {texts:,} texts")
    return verification


def _inputs_of_ids(source: Source, written: Written, request: Request) -> dict[str, InputSpec]:
    """Returns the inputs that take a row of ids for each text, with their sizes in the result."""
    try:
        references = source.references(written.signature, masks=written.masks)
    except CannotRun as reason:
        raise UnverifiedError(f"the input for --keras-tokenizer could not be found: {reason}") from reason
    fixed = request.export.input_shapes
    specs = {
        name: replace(spec, shape=fixed.get(name, spec.shape))
        for reference in references.values()
        for name, spec in reference.inputs.items()
    }
    rows = {name: spec for name, spec in specs.items() if len(spec.shape or ()) == 2 and spec.dtype != object}
    if not rows:
        raise InputError("--keras-tokenizer needs a model that takes ids, of shape [batch, length]")
    return {name: spec for name, spec in rows.items() if spec.id_limit} or rows


def _length_of(inputs: dict[str, InputSpec]) -> int:
    """Returns the length that the model is fixed to. Padding changes answers, so no length is guessed."""
    for spec in inputs.values():
        if spec.shape and spec.shape[1]:
            return spec.shape[1]
    raise InputError("the model takes any number of ids, so give the maxlen of pad_sequences as --maxlen")


def _ids_past_the_table(tokenizer: KerasTokenizer, inputs: dict[str, InputSpec]) -> list[str]:
    largest = max([*tokenizer.vocabulary.values(), tokenizer.unknown_id or 0])
    return [
        f"the tokenizer gives ids up to {largest}, and {name!r} takes only those below {spec.id_limit}"
        for name, spec in inputs.items()
        if spec.id_limit and largest >= spec.id_limit
    ]
