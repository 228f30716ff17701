"""read → rules → export → verify → move into place."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from rnnrewrite.backends.frozen.freeze import fix_input_shapes, freeze
from rnnrewrite.backends.frozen.signature import Frozen
from rnnrewrite.backends.frozen.streaming import expose_state
from rnnrewrite.backends.tensorflow.writing import write_graph_def, write_saved_model
from rnnrewrite.errors import InputError, MismatchError, RefusedError, UnverifiedError
from rnnrewrite.formats import saved_model
from rnnrewrite.formats.destination import staged
from rnnrewrite.formats.detect import Container, Source, detect
from rnnrewrite.formats.graph_model import GraphModel
from rnnrewrite.formats.reading import read_model
from rnnrewrite.formats.soundness import require_loadable
from rnnrewrite.graph.live import infer_shapes
from rnnrewrite.graph.module import LOOPS, Module
from rnnrewrite.graph.prune import serving
from rnnrewrite.keras.model import KerasModel
from rnnrewrite.keras.write import saving
from rnnrewrite.keras.write.tracing import trace
from rnnrewrite.options import ExportOptions, Options, VerifyMode, VerifyOptions
from rnnrewrite.results import Conversion, State, Verification
from rnnrewrite.rules.driver import Journal, rewrite
from rnnrewrite.rules.rewiring import tensorflow_lowering
from rnnrewrite.rules.rule import Settings
from rnnrewrite.targets import GPU_TARGETS, Format, Target
from rnnrewrite.verification.models import Converter, Converters, verify_models
from rnnrewrite.verification.side import Side
from rnnrewrite.verification.states import Streaming

_KERAS_FORMATS = (Format.KERAS, Format.H5)


@dataclass(frozen=True)
class _Written:
    result: Side
    signature: str | None = None
    """The source's signature that it holds, if it holds only one."""
    states: tuple[State, ...] = ()


def convert(path: Path, output: Path, format: Format, options: Options) -> Conversion:
    source, journal = detect(path), Journal()
    _check_options(source, format, options)
    original = Side(source.path, options.read, options.export.signature)
    model = _read(original)
    with staged(output, _files_of(source, options), force=options.force) as staging:
        written = _write(model, staging, format, options, journal)
        verification = Verification("off")
        if options.verify.mode is not VerifyMode.OFF:
            original = replace(original, signature=written.signature)
            verification = verify(original, written.result, options.verify, partial(_again, format, options))
        if verification.status == "unverified" and options.verify.mode is VerifyMode.REQUIRE:
            raise UnverifiedError(f"could not be verified: {verification.reason}")
    findings, warnings = journal.findings, journal.warnings
    return Conversion(
        path, output, str(format), str(options.target), findings, warnings, verification, written.states
    )


def verify(
    source: Side, result: Side, options: VerifyOptions, alike: Converter | None = None
) -> Verification:
    """Compares two models. `alike` converts as the result was converted."""
    streaming = Options(Target.PORTABLE, export=ExportOptions(expose_state=True))
    converters = Converters(partial(_again, Format.SAVEDMODEL, streaming), alike)
    try:
        verification = verify_models(source, result, options, converters)
    except MismatchError:
        require_loadable(source.path)
        raise
    if verification.status == "unverified":
        require_loadable(source.path)
    return verification


def _again(format: Format, options: Options, source: Side, folder: Path) -> Side:
    """Makes one of the second conversions that verification may ask for."""
    options = replace(options, read=source.read, export=replace(options.export, signature=source.signature))
    return _write(_read(source), folder / f"result{format.suffix}", format, options, Journal()).result


def _read(side: Side) -> GraphModel | KerasModel:
    return read_model(detect(side.path), side.read) if side.is_keras else side.read_graphs()


def _write(
    model: GraphModel | KerasModel, path: Path, format: Format, options: Options, journal: Journal
) -> _Written:
    if isinstance(model, GraphModel):
        return _convert_graphs(model, path, format, options, journal)
    rewrite([model], Settings(options.target), journal)
    if format in _KERAS_FORMATS:
        journal.warn(*saving.write(model, path, format, options.read))
        return _Written(_result(path, options))
    with TemporaryDirectory() as scratch:
        journal.warn(*trace(model, Path(scratch, "traced"), options.read))
        traced = saved_model.read(detect(Path(scratch, "traced")))
        return replace(_convert_graphs(traced, path, format, options, journal, model), signature=None)


def _result(path: Path, options: Options, frozen: Frozen | None = None) -> Side:
    """Describes a written file to verification. A frozen graph does not record its inputs and outputs."""
    inputs, outputs = (tuple(frozen.inputs), tuple(frozen.outputs)) if frozen else ((), ())
    streaming = (
        Streaming(frozen.initial_states, frozen.time_axis, frozen.sequences) if frozen else Streaming()
    )
    read = replace(options.read, weights=None, inputs=inputs, outputs=outputs)
    return Side(path, read, streaming=streaming, for_gpu=options.target in GPU_TARGETS)


def _check_options(source: Source, format: Format, options: Options) -> None:
    export, read = options.export, options.read
    is_tf1 = source.container in (Container.FROZEN_GRAPH, Container.CHECKPOINT)
    is_keras = source.container is Container.KERAS
    misplaced = {
        f"--target {options.target} does not read the {format} format": options.target not in format.targets,
        "--opset applies to ONNX only": export.opset is not None and format is not Format.ONNX,
        "--input-shape applies to ONNX and TFLite only": export.input_shapes
        and format not in (Format.ONNX, Format.TFLITE),
        "--signature applies to outputs that hold one signature; a SavedModel keeps all": export.signature
        and _keeps_everything(source, format, export),
        "--expose-state does not apply to Keras files": export.expose_state and format in _KERAS_FORMATS,
        "--inputs and --outputs apply to frozen graphs and checkpoints only": (read.inputs or read.outputs)
        and not is_tf1,
        "--weights applies to Keras files only": read.weights and not is_keras,
    }
    if problem := next((message for message, applies in misplaced.items() if applies), None):
        raise InputError(problem)
    if (
        format in _KERAS_FORMATS
        and not is_keras
        and source.container not in (Container.ONNX, Container.TFLITE)
    ):
        raise RefusedError(
            f"a {source.container.value} has no layers to write a Keras file from; write a SavedModel"
        )


def _files_of(source: Source, options: Options) -> list[Path]:
    return [*source.paths, *options.read.files, *filter(None, [options.verify.samples])]


def _keeps_everything(source: Source, format: Format, export: ExportOptions) -> bool:
    """A SavedModel is edited. Everything else is one signature, frozen."""
    return (
        source.container is Container.SAVED_MODEL and format is Format.SAVEDMODEL and not export.expose_state
    )


def _convert_graphs(
    model: GraphModel,
    path: Path,
    format: Format,
    options: Options,
    journal: Journal,
    traced_from: KerasModel | None = None,
) -> _Written:
    journal.warn(*model.warnings)
    settings = Settings(options.target, options.read.gate_order)
    if _keeps_everything(model.source, format, options.export) and options.export.signature is None:
        for module in model.modules:
            _complete_shapes(module)
        rewrite(model.parts, settings, journal)
        saved_model.write(model, path)
        return _Written(_result(path, options))

    module, key = model.pick_signature(options.export.signature)
    module = serving(module, [key], twins=True)
    _complete_shapes(module)
    rewrite(
        [module], replace(settings, defer_lowering=True, expose_state=options.export.expose_state), journal
    )
    frozen = freeze(model, module, key, trust=options.read.trust)
    if traced_from:  # A Keras model's inputs and outputs have an order, and a signature's have none.
        frozen.inputs = {name: frozen.inputs[name] for name in traced_from.input_names} | frozen.inputs
        frozen.outputs = {name: frozen.outputs[name] for name in traced_from.output_names} | frozen.outputs
    (expose_state if options.export.expose_state else fix_input_shapes)(frozen, options.export.input_shapes)
    _export(frozen, path, format, options)
    journal.warn(*frozen.warnings)
    return _Written(_result(path, options, frozen), key, tuple(frozen.states))


def _complete_shapes(module: Module) -> None:
    """TensorFlow 1 rarely recorded them."""
    top = module.top
    judged = (
        node
        for node in top.nodes.values()
        if node.op.startswith(("Cudnn", *LOOPS)) or "data_format" in node.attr
    )
    if any("_output_shapes" not in node.attr for node in judged):
        infer_shapes(module)


def _export(frozen: Frozen, path: Path, format: Format, options: Options) -> None:
    if format is Format.ONNX:
        from rnnrewrite.backends.onnx.writing import write_onnx

        frozen.drop_control_edges()
        write_onnx(frozen, path, options.target, options.export.opset)
    elif format is Format.TFLITE:
        from rnnrewrite.backends.tflite.writing import write_tflite

        frozen.drop_control_edges()
        write_tflite(frozen, path)
    else:
        frozen.lower(tensorflow_lowering(options.target))
        (write_graph_def if format is Format.GRAPHDEF else write_saved_model)(frozen, path)
