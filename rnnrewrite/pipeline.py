"""read → rules → backend → verify → move into place."""

import json
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from rnnrewrite.backends.frozen.freeze import freeze
from rnnrewrite.backends.frozen.signature import Frozen
from rnnrewrite.backends.frozen.streaming import expose_state, keep_hidden_state
from rnnrewrite.backends.frozen.tokenizer import extract_tokenizer
from rnnrewrite.errors import InputError, MismatchError, UnverifiedError
from rnnrewrite.formats import saved_model
from rnnrewrite.formats.cutting import advising_cuts
from rnnrewrite.formats.destination import staged
from rnnrewrite.formats.detect import Container, Source, detect
from rnnrewrite.formats.graph_model import GraphModel
from rnnrewrite.formats.reading import Model, read_model
from rnnrewrite.formats.soundness import require_loadable
from rnnrewrite.graph.live import infer_shapes
from rnnrewrite.graph.module import LOOPS, Module
from rnnrewrite.graph.prune import serving
from rnnrewrite.keras.write.tracing import trace
from rnnrewrite.options import ExportOptions, Format, ReadOptions, VerifyMode, VerifyOptions
from rnnrewrite.results import Conversion, State, Verification
from rnnrewrite.rules.driver import Journal, parts_met_by, rewrite
from rnnrewrite.rules.rule import Settings
from rnnrewrite.targets import Target, target_for
from rnnrewrite.verification.models import Converter, Converters, verify_models
from rnnrewrite.verification.side import Side
from rnnrewrite.verification.states import Streaming


@dataclass(frozen=True)
class Options:
    format: Format
    target: Target
    read: ReadOptions = field(default_factory=ReadOptions)
    export: ExportOptions = field(default_factory=ExportOptions)
    verify: VerifyOptions = field(default_factory=VerifyOptions)
    force: bool = False


@dataclass(frozen=True)
class _Written:
    result: Side
    signature: str | None = None
    """The source's signature that it holds, if it holds only one."""
    states: tuple[State, ...] = ()


def convert(path: Path, output: Path, options: Options) -> Conversion:
    source, journal = detect(path), Journal()
    _check_flags(source, options)
    original = Side(source.path, options.read, options.export.signature)
    model = _read(original)
    options.target.backend.require_writable(model, options.format, options.export)
    whole = options.target.backend.keeps_whole(model, options.format, options.export)
    if whole and options.export.signature and isinstance(model, GraphModel):
        raise InputError("--signature applies to outputs that hold one signature; a SavedModel keeps all")
    files = [*source.paths, *options.read.files, *filter(None, [options.verify.samples])]
    with ExitStack() as stack:
        if tokenizer := options.export.tokenizer:
            # The outer of the two, so that it is moved into place only once the model has been.
            tokenizer = stack.enter_context(staged(tokenizer, [*files, output], force=options.force))
            options = replace(options, export=replace(options.export, tokenizer=tokenizer))
        staging = stack.enter_context(staged(output, files, force=options.force))
        written = (_write_whole if whole else _write_frozen)(model, staging, options, journal)
        verification = Verification("off")
        if options.verify.mode is not VerifyMode.OFF:
            original = replace(original, signature=written.signature)
            verification = verify(original, written.result, options.verify, partial(_again, options))
        if verification.status == "unverified" and options.verify.mode is VerifyMode.REQUIRE:
            raise UnverifiedError(f"could not be verified: {verification.reason}")
    findings, warnings = journal.findings, journal.warnings
    return Conversion(
        path,
        output,
        str(options.format),
        str(options.target),
        findings,
        warnings,
        verification,
        written.states,
        tuple(journal.notes),
    )


def verify(
    source: Side, result: Side, options: VerifyOptions, alike: Converter | None = None
) -> Verification:
    """Compares two models. `alike` converts as the result was converted."""
    streaming = Options(
        Format.SAVEDMODEL, target_for(Format.SAVEDMODEL), export=ExportOptions(expose_state=True)
    )
    converters = Converters(partial(_again, streaming), alike)
    try:
        verification = verify_models(source, result, options, converters)
    except MismatchError:
        require_loadable(source.path)
        raise
    if verification.status == "unverified":
        require_loadable(source.path)
    return verification


def _again(options: Options, source: Side, folder: Path) -> Side:
    """Makes one of the second conversions that verification may ask for."""
    export = replace(
        options.export,
        signature=source.signature,
        tokenizer=options.export.tokenizer and folder / "tokenizer.json",
    )
    options = replace(options, read=source.read, export=export)
    model = _read(source)
    whole = source.is_keras and options.target.backend.keeps_whole(model, options.format, options.export)
    write = _write_whole if whole else _write_frozen
    return write(model, folder / f"result{options.format.suffix}", options, Journal()).result


def _read(side: Side) -> Model:
    return read_model(detect(side.path), side.read) if side.is_keras else side.read_graphs()


def _check_flags(source: Source, options: Options) -> None:
    export, read = options.export, options.read
    flags = {
        "--opset": export.opset is not None,
        "--input-shape": export.input_shapes,
        "--tokenizer": export.tokenizer,
    }
    for flag, given in flags.items():
        if given and flag not in options.target.backend.flags:
            raise InputError(f"{flag} does not apply to the {options.format} format")
    if export.tokenizer and export.expose_state:
        raise InputError("--tokenizer and --expose-state do not go together: a text is not fed in chunks")
    for flag, value in {"--weights": read.weights, "--keras-backend": read.keras_backend}.items():
        if value and source.container is not Container.KERAS:
            raise InputError(f"{flag} applies to Keras files only")


def _write_whole(model: Model, path: Path, options: Options, journal: Journal) -> _Written:
    """Rewrites a model in place, and writes it back as the kind of file that it is."""
    if isinstance(model, GraphModel):
        journal.warn(*model.warnings)
        for module in model.modules:
            _complete_shapes(module)
    rewrite(parts_met_by(options.target, model), Settings(options.target, options.read.gate_order), journal)
    journal.warn(*options.target.backend.write_whole(model, path, options.format, options.read))
    return _Written(Side(path, options.read.for_result(), streaming=Streaming(), target=options.target))


def _write_frozen(model: Model, path: Path, options: Options, journal: Journal) -> _Written:
    """Rewrites one signature, and writes it with its weights as constants."""
    if isinstance(model, GraphModel):
        with advising_cuts(model, options.export.signature):
            frozen, key = _frozen(model, options, journal)
            journal.warn(*([] if options.export.signature else model.left_behind(key)))
            return replace(_export(frozen, path, options, journal), signature=key)
    rewrite([model], Settings(options.target), journal)
    with TemporaryDirectory() as scratch:
        journal.warn(*trace(model, Path(scratch, "traced"), options.read))
        traced = saved_model.read(detect(Path(scratch, "traced")))
        if options.target.backend.keeps_whole(traced, options.format, options.export):
            return _write_whole(traced, path, options, journal)
        frozen, _ = _frozen(traced, options, journal)
    # A Keras model's inputs and outputs have an order, and a signature's have none.
    frozen.inputs = {name: frozen.inputs[name] for name in model.input_names} | frozen.inputs
    frozen.outputs = {name: frozen.outputs[name] for name in model.output_names} | frozen.outputs
    return _export(frozen, path, options, journal)


def _frozen(model: GraphModel, options: Options, journal: Journal) -> tuple[Frozen, str]:
    journal.warn(*model.warnings)
    module, key = model.pick_signature(options.export.signature)
    module = serving(module, [key], twins=True)
    _complete_shapes(module)
    settings = Settings(
        options.target,
        options.read.gate_order,
        defer_lowering=True,
        expose_state=options.export.expose_state,
        moves_text=options.export.tokenizer is not None,
    )
    rewrite([module], settings, journal)
    return freeze(model, module, key, trust=options.read.trust), key


def _export(frozen: Frozen, path: Path, options: Options, journal: Journal) -> _Written:
    if tokenizer := options.export.tokenizer:
        tokenizer.write_text(json.dumps(extract_tokenizer(frozen), ensure_ascii=False, indent=1), "utf-8")
    (expose_state if options.export.expose_state else keep_hidden_state)(frozen, options.export.input_shapes)
    options.target.backend.write(frozen, path, options.format, options.export)
    journal.warn(*frozen.warnings)
    journal.notes += dict.fromkeys(frozen.notes)
    # A frozen graph does not record its inputs and outputs.
    read = replace(options.read.for_result(), inputs=tuple(frozen.inputs), outputs=tuple(frozen.outputs))
    streaming = Streaming(frozen.initial_states, frozen.time_axis, frozen.sequences, frozen.reach)
    return _Written(
        Side(path, read, streaming=streaming, target=options.target, tokenizer=tokenizer),
        states=tuple(frozen.states),
    )


def _complete_shapes(module: Module) -> None:
    """Has TensorFlow infer the shapes that rules judge by, if the file lacks them as old ones do."""
    top = module.top
    judged = (
        node
        for node in top.nodes.values()
        if node.op.startswith(("Cudnn", *LOOPS)) or "data_format" in node.attr
    )
    if any("_output_shapes" not in node.attr for node in judged):
        infer_shapes(module)
