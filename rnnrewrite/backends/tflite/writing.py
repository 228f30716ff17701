"""Writes TFLite. Recurrent layers are ours to lower; TensorFlow's converter translates the graph."""

import re
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tensorflow as tf

from rnnrewrite.backends.tensorflow.writing import write_saved_model
from rnnrewrite.backends.tflite import large_weights, micro
from rnnrewrite.backends.tflite.flatbuffer import TfliteFile, schema
from rnnrewrite.backends.tflite.fused_operators import write_fused_lstms
from rnnrewrite.backends.tflite.int8_weights import store_as_int8
from rnnrewrite.backends.tflite.lowering import lower_layers
from rnnrewrite.backends.tflite.naming import name_tensors
from rnnrewrite.backends.tflite.respelling import respell_ops
from rnnrewrite.errors import RefusedError, brief
from rnnrewrite.frozen.ops.site import Runtime
from rnnrewrite.frozen.ops.spelling_out import require_convertible
from rnnrewrite.frozen.precision import widen_to_float32
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.options import ExportOptions, Precision
from rnnrewrite.recurrence.summary import LAYERS_KEY
from rnnrewrite.support.native_log import without_native_log
from rnnrewrite.support.version import __version__

_LIST_ADVICE = "it cannot turn this list into a tensor; export the model with fixed sizes, or write ONNX"


def write_tflite(frozen: Frozen, path: Path, options: ExportOptions, *, for_micro: bool) -> None:
    if for_micro:
        micro.require_fixed_sizes(frozen)
    frozen.require_one_protobuf("a TFLite file")
    layers = frozen.layers_as_json()
    # The converter quantizes no op that we write out ourselves, and calibrates no loop.
    recurrent = lower_layers(
        frozen,
        may_fuse=not options.quantize,
        unrolls=for_micro and bool(options.calibration),
        clamps=for_micro,
    )
    runtime = Runtime.MICRO if for_micro else Runtime.LITERT
    respell_ops(frozen, runtime, in_integers=bool(options.calibration))
    # The converter quantizes only the weights that it sees.
    frozen.fold_constants(lambda reader: bool(options.quantize) or large_weights.needs_constant(reader))
    require_convertible(frozen, runtime)
    widen_to_float32(frozen)
    weights = large_weights.make_inputs(frozen)
    file = TfliteFile(_convert(frozen, options, for_micro=for_micro))
    large_weights.make_constants(file, frozen, weights)
    write_fused_lstms(file)
    _remove_seeds(file)
    if not for_micro:
        _copy_moved_variables(file)
    if options.quantize is Precision.INT8 and not options.calibration:
        store_as_int8(file, for_micro=for_micro)
    _require_builtins(file, frozen)
    _require_signature(file, frozen)
    file.model.description = f"rnnrewrite {__version__}"
    file.add_metadata(LAYERS_KEY, layers)
    methods = micro.fit_file(file, frozen) if for_micro else []
    name_tensors(file, recurrent)
    path.write_bytes(file.serialize())
    if for_micro:
        for side, numbers in zip(("inputs", "outputs"), micro.numbering(file)):
            listed = (f"{numbers[name]} {name}" for name in sorted(numbers, key=numbers.__getitem__))
            frozen.notes.append(f"{side} by number: {', '.join(listed)}")
        frozen.notes.append(f"register {len(methods)} ops: {', '.join(methods)}")
        if arena := micro.arena_bytes(path):
            frozen.notes.append(f"the arena takes {arena:,} bytes on this host, with the reference kernels")


def _convert(frozen: Frozen, options: ExportOptions, *, for_micro: bool) -> bytes:
    with TemporaryDirectory() as scratch:
        write_saved_model(frozen, folder := Path(scratch, "model"))
        try:
            with without_native_log():
                converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
                # What has no builtin then reaches the file under its own name, where it can be reported.
                converter.allow_custom_ops = True
                converter.canonicalizing_inf_as_min_max_float = bool(options.quantize)
                _set_precision(converter, options, for_micro=for_micro)
                return converter.convert()
        except Exception as error:
            raise _refusal(error, frozen) from error


def _set_precision(converter: Any, options: ExportOptions, *, for_micro: bool) -> None:
    if options.quantize is Precision.FLOAT16 or options.calibration:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if options.quantize is Precision.FLOAT16:
        converter.target_spec.supported_types = [tf.float16]
    if options.calibration and for_micro:
        # An error in a state is fed back, so activations get 16 bits.
        converter.representative_dataset = lambda: map(dict, options.calibration)
        ops = tf.lite.OpsSet
        converter.target_spec.supported_ops = [
            ops.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8,
            ops.TFLITE_BUILTINS,
        ]


def _remove_seeds(file: TfliteFile) -> None:
    """LiteRT starts a seeded op afresh whenever it allocates, as a signature's runner does on every call."""
    for _, operator in file.operators():
        if isinstance(operator.builtinOptions, schema.RandomOptionsT):
            operator.builtinOptions.seed = operator.builtinOptions.seed2 = 0


def _copy_moved_variables(file: TfliteFile) -> None:
    """LiteRT updates a loop's variables in order, so one that takes an earlier one's value needs a copy."""
    loops = [operator for _, operator in file.operators() if file.builtin_name(operator) == "WHILE"]
    for body in (file.model.subgraphs[loop.builtinOptions.bodySubgraphIndex] for loop in loops):
        body.outputs, variables = list(body.outputs), list(body.inputs)
        for position, index in enumerate(body.outputs):
            if index in variables[:position] and body.tensors[index].type != schema.TensorType.STRING:
                body.outputs[position] = len(body.tensors)
                body.tensors.append(copy(body.tensors[index]))
                copying = file.operator("CAST", [index], [body.outputs[position]])
                body.operators = [*(body.operators or ()), copying]


def _refusal(error: Exception, frozen: Frozen) -> RefusedError:
    """Makes one sentence of the converter's diagnostics, which quote the graph as MLIR."""
    nodes = {node.name: node for graph in frozen.module.graphs for node in graph.nodes.values()}
    for diagnostic in getattr(error, "errors", ()):
        for node in (nodes[call.name] for call in diagnostic.location.call if call.name in nodes):
            failure = f"TensorFlow's TFLite converter cannot convert op {node.op} (node {node.name!r})"
            if node.op.startswith(("TensorList", "TensorArray", "EmptyTensorList")):
                return RefusedError(f"{failure}: {_LIST_ADVICE}", ops=[node.op])
            return RefusedError(f"{failure}: {_without_mlir(diagnostic.error_message)}", ops=[node.op])
    return RefusedError(
        f"TensorFlow's TFLite converter cannot convert the graph: {_without_mlir(str(error))}"
    )


def _without_mlir(message: str) -> str:
    first_line = message.strip().partition("\n")[0]
    return brief(Exception(re.sub(r"^.*error: (loc\(.*\): )?|:? %\w+ = .*", "", first_line)), limit=200)


def _require_builtins(file: TfliteFile, frozen: Frozen) -> None:
    for graph, operator, name in file.custom_operators():
        # A tensor bears the names of the nodes that it came from.
        results = [] if operator.outputs is None else operator.outputs
        names = [part for index in results for part in graph.tensors[index].name.decode().split(";")]
        nodes = [node.name for _, node in frozen.module.find(name)]
        node = next((node for node in nodes if node in names), [*nodes, *names, name][0])
        raise RefusedError(
            f"TFLite has no builtin for op {name} (node {node!r}) with these types and sizes", ops=[name]
        )


def _require_signature(file: TfliteFile, frozen: Frozen) -> None:
    (signature,) = file.model.signatureDefs
    for written, wanted in ((signature.inputs, frozen.inputs), (signature.outputs, frozen.outputs)):
        if lost := wanted.keys() - {entry.name.decode() for entry in written or ()}:
            raise RefusedError(f"TensorFlow's TFLite converter drops {min(lost)!r} from the signature")
