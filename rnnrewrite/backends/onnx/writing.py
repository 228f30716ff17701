"""Writes ONNX. Recurrent layers are ours to lower; tf2onnx converts the rest."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx

from rnnrewrite.backends.onnx import handlers
from rnnrewrite.backends.onnx.canonical import all_graphs, canonicalize
from rnnrewrite.backends.onnx.comparisons import compare_by_less
from rnnrewrite.backends.onnx.dialect import Dialect
from rnnrewrite.backends.onnx.loops import prepare_loops
from rnnrewrite.backends.onnx.names import named_apart
from rnnrewrite.backends.onnx.nodes import write_recurrent_nodes
from rnnrewrite.backends.onnx.noise import remove_seeds
from rnnrewrite.backends.onnx.quantize import quantized
from rnnrewrite.backends.onnx.rearranging import rearrange
from rnnrewrite.backends.onnx.running import start_session
from rnnrewrite.backends.onnx.shortening import shorten
from rnnrewrite.backends.onnx.storing import Store
from rnnrewrite.errors import InputError, RefusedError, RnnRewriteError, brief
from rnnrewrite.frozen.ops.rewrites import rewrite_ops
from rnnrewrite.frozen.ops.site import Runtime, live_nodes
from rnnrewrite.frozen.ops.spelling_out import replace_idioms, require_convertible, spell_out
from rnnrewrite.frozen.precision import widen_to_float32
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.graph import ops
from rnnrewrite.graph.emit import Emitter, replace
from rnnrewrite.graph.expr import Leaf, op
from rnnrewrite.graph.graph import Tensor
from rnnrewrite.graph.inline import inline_settled_branches
from rnnrewrite.graph.live import imported
from rnnrewrite.graph.module import BRANCHES, LOOPS
from rnnrewrite.graph.values import BFLOAT16, BOOL, FLOAT, INT32, INT64, attribute
from rnnrewrite.options import ExportOptions
from rnnrewrite.patches.onnx_tools import no_thresholded_relu
from rnnrewrite.recurrence.summary import LAYERS_KEY
from rnnrewrite.support.version import __version__

DEFAULT_OPSET = 15
_OPSETS = range(13, 19)


def write_onnx(frozen: Frozen, path: Path, dialect: Dialect, options: ExportOptions, layers: str) -> None:
    """Writes a lowered signature. Weights that need it go to a second file beside `path`."""
    opset = options.opset or DEFAULT_OPSET
    if opset not in _OPSETS:
        raise InputError(f"--opset {opset} is not supported: choose from {_OPSETS[0]} to {_OPSETS[-1]}")
    for name, tensor in frozen.inputs.items():
        if frozen.module.top.shape(tensor) is None:
            raise RefusedError(
                f"ONNX needs the rank of input {name!r}, which is not known; pass --input-shape"
            )
    if shared := frozen.inputs.keys() & frozen.outputs.keys():
        raise RefusedError(f"{min(shared)!r} names both an input and an output, which ONNX cannot express")
    _require_exact_ops(frozen, dialect)
    spell_out(frozen, Runtime.ONNX)
    prepare_loops(frozen)
    rewrite_ops(frozen, Runtime.ONNX)
    if dialect.own_rows:
        rewrite_ops(frozen, dialect.own_rows)
    if any(attribute(node, "DstT") == BFLOAT16 for _, node in frozen.module.find("Cast")):
        widen_to_float32(frozen)
    if dialect.plans_ahead:
        _count_in_floats(frozen)
    _fold_constants(frozen)
    require_convertible(frozen, Runtime.ONNX)
    _write(frozen, path, dialect, options, layers)
    try:
        onnx.checker.check_model(str(path))
        start_session(path)
    except Exception as error:
        raise RefusedError(f"tf2onnx wrote a graph that onnxruntime cannot load: {brief(error)}") from error


def _fold_constants(frozen: Frozen) -> None:
    """Takes the branches that constants choose, too: an axis must be a constant where it is used."""
    while True:
        frozen.fold_constants(lambda reader: reader.op in (*LOOPS, *BRANCHES) or "Conv" in reader.op)
        if not any(map(inline_settled_branches, frozen.module.graphs)):
            return
        frozen.commit()


def _write(frozen: Frozen, path: Path, dialect: Dialect, options: ExportOptions, layers: str) -> None:
    model, interface = _convert(frozen, options.opset or DEFAULT_OPSET)
    store, in_one_file = Store(model), frozen.fits_one_protobuf
    for value in [value for value in model.graph.input if value.name not in interface]:
        store.add(model.graph, value.name, frozen.large.pop(Tensor.parse(value.name).node))
        model.graph.input.remove(value)
    write_recurrent_nodes(model, store)
    remove_seeds(model)
    compare_by_less(model)
    shorten(model, options.opset or DEFAULT_OPSET)
    rearrange(model)
    _require_known_ops(model, dialect)
    if dialect.plans_ahead:
        _require_trip_counts(model, dialect)
    frozen.warnings += dict.fromkeys(_cautions(model, dialect))
    canonicalize(model.graph, interface)
    _state_ranks(model)
    if options.quantize:
        if not in_one_file:
            raise RefusedError("--quantize takes at most 1 GiB of weights")
        store.fill()
        model, in_floats = quantized(model, options.quantize, has_int8_lstm=dialect.has_int8_lstm)
        store = Store(model)
        frozen.notes += [f"its {op} nodes compute in float32, so they gain in size only" for op in in_floats]
    model.producer_name, model.producer_version = "rnnrewrite", __version__
    onnx.helper.set_model_props(model, {LAYERS_KEY: layers})
    store.save(path, in_one_file=in_one_file)


def _state_ranks(model: Any) -> None:
    """Gives an output of unknown rank the empty shape, since ONNX's checker demands one.

    An Identity keeps that shape from the other readers of the value, whose optimisers would believe it.
    """
    for output in [each for each in model.graph.output if not each.type.tensor_type.HasField("shape")]:
        inner = f"{output.name}/of_any_rank"
        for node in (node for graph in all_graphs(model.graph) for node in graph.node):
            for names in (node.input, node.output):
                names[:] = [inner if name == output.name else name for name in names]
        model.graph.node.append(onnx.helper.make_node("Identity", [inner], [output.name]))
        output.type.tensor_type.shape.SetInParent()


def _require_exact_ops(frozen: Frozen, dialect: Dialect) -> None:
    if dialect.inexact_ops:
        replace_idioms(frozen, Runtime.ONNX)  # Keras's argmax holds a BitwiseAnd, which then goes.
    for node in (node for graph in frozen.module.graphs for node in live_nodes(graph)):
        if dialect.lacks(node):
            raise RefusedError(
                f"op {node.op} (node {node.name!r}) has no exact form on {dialect.runtime}", ops=[node.op]
            )


def _count_in_floats(frozen: Frozen) -> None:
    """Sums flags as floats, which count exactly to 2^24. TensorRT 8.5 has no ReduceSum of integers."""
    for graph, node in list(frozen.module.find("Sum")):
        flags, axes = graph.inputs(node)
        cast = graph.producer(flags, "Cast")
        if cast is not None and attribute(cast, "SrcT") == BOOL and attribute(node, "T") in (INT32, INT64):
            keeps = attribute(node, "keep_dims", False)
            total = op("Sum", ops.cast(Leaf(graph.inputs(cast)[0]), FLOAT), Leaf(axes), keep_dims=keeps)
            replace(graph, node, {0: ops.cast(total, attribute(node, "T"))})
    frozen.commit()


def _require_trip_counts(model: Any, dialect: Dialect) -> None:
    graphs = list(all_graphs(model.graph))
    constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    for loop in (node for graph in graphs for node in graph.node if node.op_type == "Loop"):
        count, collects = constants.get(loop.input[0]), len(loop.output) > len(loop.input[2:])
        if collects and (
            not loop.input[0] or (count and onnx.numpy_helper.to_array(count).item() >= 2**31 - 1)
        ):
            raise RefusedError(
                f"a Loop has no trip count, so {dialect.runtime} would always collect 1,024 steps. "
                "Give the loop maximum_iterations, or use --target onnxruntime"
            )


def _cautions(model: Any, dialect: Dialect) -> Iterator[str]:
    """Names what an older release lacks. It then fails to read the file."""
    for node in (node for graph in all_graphs(model.graph) for node in graph.node):
        if release := dialect.recent_ops.get(node.op_type):
            yield f"{release} lacks the op {node.op_type}"
    if dialect.plans_ahead and any(not each.domain and each.version > 17 for each in model.opset_import):
        yield "TensorRT 8.5 reads opsets up to 17"


def _convert(frozen: Frozen, opset: int) -> tuple[Any, dict[str, str]]:
    """Runs tf2onnx. Returns its model, and the signature's name for each input and output."""
    from tf2onnx import optimizer, tfonnx

    # Two outputs may be one tensor, and each needs a name.
    graph = frozen.module.top
    outputs = {key: Emitter(graph, "output")(op("Identity", Leaf(t))) for key, t in frozen.outputs.items()}
    inputs = [*frozen.inputs.values(), *map(Tensor, frozen.large)]
    names = {_name(tensor): key for key, tensor in (frozen.inputs | outputs).items()}
    frozen.module = named_apart(frozen.module)
    try:
        with imported(frozen.module) as live, _failed_nodes() as failed, no_thresholded_relu():
            converted = tfonnx.process_tf_graph(
                live,
                opset=opset,
                input_names=list(map(_name, inputs)),
                output_names=list(map(_name, outputs.values())),
                custom_op_handlers=handlers.HANDLERS,
                initialized_tables={name.encode(): table for name, table in frozen.tables.items()},
            )
            model = optimizer.optimize_graph(converted, catch_errors=False).make_model("")
    except RnnRewriteError:
        raise
    except Exception as error:
        node = next((g.nodes[name] for name in failed for g in frozen.module.graphs if name in g.nodes), None)
        what = "the graph" if node is None else f"op {node.op} (node {node.name!r})"
        raise RefusedError(
            f"tf2onnx cannot convert {what}: {brief(error)}", ops=[node.op] if node else []
        ) from error
    return model, names


def _name(tensor: Tensor) -> str:
    return f"{tensor.node}:{tensor.slot}"


@contextmanager
def _failed_nodes() -> Iterator[list[str]]:
    """Collects the nodes that tf2onnx fails on. It names them only in its log, which is otherwise noise."""
    names: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if str(record.msg).startswith("Failed to convert node") and isinstance(record.args, tuple):
                names.append(str(record.args[0]))

    logger, collector = logging.getLogger("tf2onnx"), Collector()
    propagates, logger.propagate = logger.propagate, False
    logger.addHandler(collector)
    try:
        yield names
    finally:
        logger.removeHandler(collector)
        logger.propagate = propagates


def _require_known_ops(model: Any, dialect: Dialect) -> None:
    """Refuses an op that the runtime lacks. tf2onnx copies one that it does not know, and carries on."""
    for graph in all_graphs(model.graph):
        for node in graph.node:
            if not onnx.defs.has(node.op_type, node.domain):
                raise RefusedError(
                    f"tf2onnx cannot convert op {node.op_type} (node {node.name!r})", ops=[node.op_type]
                )
            if dialect.ops is not None and node.op_type not in dialect.ops:
                raise RefusedError(
                    f"{dialect.runtime} does not document op {node.op_type} (node {node.name!r}). "
                    "Move that step out of the model, or use --target onnxruntime"
                )
