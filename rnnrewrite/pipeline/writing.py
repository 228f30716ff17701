"""Takes a copy of a source through the rules and a backend."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

from rnnrewrite.errors import InputError
from rnnrewrite.frozen.freeze import freeze
from rnnrewrite.frozen.ops.admitted import converts
from rnnrewrite.frozen.ops.site import Runtime
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.frozen.streaming import expose_state, keep_hidden_state
from rnnrewrite.frozen.tokenizer import extract_tokenizer
from rnnrewrite.frozen.tokenizer_json import write_tokenizer
from rnnrewrite.graph.cut import serving
from rnnrewrite.graph.module import LOOPS, Module
from rnnrewrite.graph.shapes import infer_shapes
from rnnrewrite.graph.values import Node
from rnnrewrite.keras.model import KerasModel
from rnnrewrite.options import VerifyMode
from rnnrewrite.pipeline.request import Request
from rnnrewrite.pipeline.source import Source
from rnnrewrite.pipeline.written import Written
from rnnrewrite.rules.driver import Journal, parts_met_by, rewrite
from rnnrewrite.rules.rule import Settings
from rnnrewrite.sources.cut_advice import advising_cuts, advising_layer_cuts
from rnnrewrite.sources.detect import detect
from rnnrewrite.sources.graph_model import GraphModel
from rnnrewrite.sources.reading import Model
from rnnrewrite.support import progress
from rnnrewrite.support.startup import import_tensorflow
from rnnrewrite.verification.states import Streaming


def write(source: Source, path: Path, request: Request) -> Written:
    source = source.for_writing(request)
    model, backend, signature = source.model, request.target.backend, request.export.signature
    progress.announce("rewriting")
    backend.require_writable(model, request.format, request.export)
    request = replace(request, read=source.read)
    keeps_whole = backend.keeps_whole(model, request.format, request.export)
    if not keeps_whole or request.verify.mode is not VerifyMode.OFF:
        import_tensorflow()
    if keeps_whole:
        if signature and isinstance(model, GraphModel):
            raise InputError("--signature applies to outputs that hold one signature; a SavedModel keeps all")
        return _write_whole(source.copy(), path, request, Journal())
    if isinstance(model, KerasModel):
        with advising_layer_cuts(model, request.format):
            return _write_traced(source, model, path, request)
    journal = Journal()
    with advising_cuts(model, signature, partial(_lacks, backend.runtime)):
        frozen, key = _frozen(model, request, journal)
        journal.warn(*([] if signature else model.left_behind(key)))
        return replace(_export(frozen, path, request, journal), signature=key)


def _lacks(runtime: Runtime | None, node: Node) -> bool:
    return runtime is not None and not converts(node, runtime)


def _write_whole(model: Model, path: Path, request: Request, journal: Journal) -> Written:
    """Rewrites a model in place, and writes it back as the kind of file that it is."""
    if isinstance(model, GraphModel):
        journal.warn(*model.warnings)
        for module in model.modules:
            _complete_shapes(module)
    rewrite(parts_met_by(request.target, model), Settings(request.target, request.read.gate_order), journal)
    journal.warn(*request.target.backend.write_whole(model, path, request.format, request.read))
    return Written(detect(path), request.read.for_result(), request.target, Streaming(), journal=journal)


def _write_traced(source: Source, model: KerasModel, path: Path, request: Request) -> Written:
    graphs, journal = source.trace.graphs, deepcopy(source.trace.journal)
    if request.target.backend.keeps_whole(graphs, request.format, request.export):
        return _write_whole(graphs.copy(), path, request, journal)
    frozen, _ = _frozen(graphs, request, journal)
    # A Keras model's inputs and outputs have an order, and a signature's have none.
    frozen.inputs = {name: frozen.inputs[name] for name in model.input_names} | frozen.inputs
    frozen.outputs = {name: frozen.outputs[name] for name in model.output_names} | frozen.outputs
    return _export(frozen, path, request, journal)


def _frozen(model: GraphModel, request: Request, journal: Journal) -> tuple[Frozen, str]:
    """Rewrites a copy of one signature and makes constants of its weights. Also returns its key."""
    journal.warn(*model.warnings)
    module, key = model.pick_signature(request.export.signature)
    module = serving(module, [key], twins=True)
    _complete_shapes(module)
    settings = Settings(
        request.target,
        request.read.gate_order,
        defer_lowering=True,
        expose_state=request.export.expose_state,
        fixes_sizes=bool(request.export.input_shapes),
        moves_text=request.export.tokenizer is not None,
    )
    rewrite([module], settings, journal)
    return freeze(model, module, key, trust=request.read.trust), key


def _export(frozen: Frozen, path: Path, request: Request, journal: Journal) -> Written:
    export = request.export
    if export.tokenizer:
        write_tokenizer(extract_tokenizer(frozen), export.tokenizer)
    if export.expose_state:
        expose_state(frozen, export.input_shapes)
    else:
        keep_hidden_state(frozen, export.input_shapes)
    progress.announce("writing")
    request.target.backend.write(frozen, path, request.format, export)
    journal.warn(*frozen.warnings)
    journal.notes += dict.fromkeys(frozen.notes)
    return Written(
        detect(path),
        # A frozen graph does not record its inputs and outputs.
        replace(request.read.for_result(), inputs=tuple(frozen.inputs), outputs=tuple(frozen.outputs)),
        request.target,
        Streaming(frozen.initial_states, frozen.time_axis, frozen.sequences, frozen.reach),
        export.tokenizer,
        states=tuple(frozen.states),
        journal=journal,
    )


def _complete_shapes(module: Module) -> None:
    """Has TensorFlow infer the shapes that rules judge by, if the file lacks them as old ones do."""
    judged = (
        node
        for node in module.top.nodes.values()
        if node.op.startswith(("Cudnn", *LOOPS)) or "data_format" in node.attr
    )
    if any("_output_shapes" not in node.attr for node in judged):
        infer_shapes(module)
