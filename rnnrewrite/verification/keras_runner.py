"""Runs a Keras file on the CPU, as the Keras that wrote it did."""

import copy
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

import numpy as np

from rnnrewrite.errors import RefusedError
from rnnrewrite.formats.keras import KerasModel, catalog, read
from rnnrewrite.formats.keras.archive import CONFIG
from rnnrewrite.formats.keras.emit import emit
from rnnrewrite.formats.keras.installed import explained, from_config, neutral_keras, permitted_objects
from rnnrewrite.formats.keras.model import Layer, Release
from rnnrewrite.formats.keras.nest import Config, objects
from rnnrewrite.formats.keras.reading import sniff
from rnnrewrite.options import ReadOptions
from rnnrewrite.verification.keras_inputs import input_specs, layer_input, precision_of
from rnnrewrite.verification.runner import Arrays, CannotLoad, CannotRun, InputSpec, Runner

# Keras 3.16 and tf-keras 2.22 write these, and earlier releases refuse them even when they are off.
_NEW_SWITCHES = ("input_axes", "output_axes", "quantization_config", "optional", "sliding_window", "use_gate")


def open_keras(path: Path, options: ReadOptions) -> Runner:
    """`options.weights` is used only if the file has no weights of its own."""
    model = _read(path, options)
    with _as_written(model.release) as keras:
        provided = permitted_objects(keras, model.source_config, options)
        try:
            built = _load(keras, model, provided, options)
        except RefusedError as error:
            raise CannotLoad(str(error)) from error
        specs = input_specs(model, built)
        structure = model.network.inputs

        def call(inputs: list[Any]) -> Any:
            if isinstance(structure, dict):
                return built(dict(zip(sorted(structure), inputs)), training=False)
            return built(inputs if len(inputs) > 1 else inputs[0], training=False)

        return _runner(keras, built, call, specs, model.output_names, precision_of(model.layers()))


def layer_pairs(source: Path, result: Path, options: ReadOptions) -> list[tuple[str, Runner, Runner]]:
    """Each layer that may have been rewritten, alone, from both files. No code of the model's runs."""
    before, after = _read(source, options), _read(result, options)
    counterparts = _rewritable(after)
    pairs = []
    for name, layers in _rewritable(before).items():
        if len(counterparts.get(name, ())) != len(layers):
            raise CannotRun(f"layer {name!r} has no counterpart in {result}")
        for old, new in zip(layers, counterparts[name]):
            spec = layer_input(old)
            transposed = old.config.get("data_format") != new.config.get("data_format")
            pairs.append((name, _alone(before, old, spec, False), _alone(after, new, spec, transposed)))
    return pairs


def _read(path: Path, options: ReadOptions) -> KerasModel:
    model = read(path, options.weights if sniff(path) == "json" else None)
    model.load_weights()
    for layer in model.layers():
        for weight in layer.weights:
            if weight.value.dtype.kind == "f" and not np.isfinite(weight.value).all():
                raise CannotRun(
                    f"weight {weight.name!r} of layer {layer.name!r} is not finite (NaN or infinity)"
                )
    return model


@contextmanager
def _as_written(writer: Release) -> Iterator[Any]:
    try:
        with neutral_keras(writer.generation) as keras, ExitStack() as stack:
            from rnnrewrite.verification.keras_as_written import adjustments

            for adjustment in adjustments(keras, writer):
                stack.enter_context(adjustment)
            yield keras
    except RefusedError as error:
        raise CannotRun(str(error)) from error


def _load(keras: Any, model: KerasModel, provided: dict[str, Any], options: ReadOptions) -> Any:
    """By `load_model` on the file itself, unless the installed Keras would misread its config."""
    config = _spelled_out(model)
    kind = sniff(model.path)
    with TemporaryDirectory() as scratch, explained(keras, "load it"):
        stored = options.weights if kind == "json" and options.weights else model.path
        suffix = (
            ".keras" if sniff(stored) == "archive" else ".h5" if model.container == "hdf5" else ".weights.h5"
        )
        path = Path(scratch, f"model{suffix}")  # Keras goes by the suffix.
        if kind == "archive" and config != model.source_config:
            with ZipFile(stored) as original, ZipFile(path, "w") as edited:
                for name in original.namelist():
                    edited.writestr(name, json.dumps(config) if name == CONFIG else original.read(name))
        else:
            shutil.copyfile(stored, path)
        if kind == "archive" or (kind == "hdf5" and config == model.source_config):
            return keras.models.load_model(str(path), provided, compile=False, safe_mode=not options.trust)
        built = from_config(keras, config, provided, options)
        built.load_weights(str(path))
        return built


def _spelled_out(model: KerasModel) -> Config:
    config = copy.deepcopy(model.source_config)
    layers = {layer.name: layer for layer in model.layers()}
    for entry in objects(config):
        kind, settings = entry["class_name"], entry["config"]
        if not isinstance(settings, dict):
            continue
        if kind == "GRU" and "reset_after" not in settings:
            settings["reset_after"] = False
        if kind in ("OrthogonalInitializer", "IdentityInitializer"):  # Names that Keras 3 has dropped.
            entry |= {"class_name": kind.removesuffix("Initializer"), "registered_name": None}
        if kind.startswith("SpatialDropout") and model.release.generation == 3:
            settings.pop("trainable", None)
        if kind == "Embedding" and str(settings.get("dtype")).startswith("int"):
            settings["dtype"] = "float32"
        if catalog.from_keras(entry.get("module") or "") or catalog.is_builtin(entry):
            for key in _NEW_SWITCHES:
                if key in settings and not settings[key]:
                    del settings[key]
        # The HDF5 files of Keras 3 do not say where their classes live, and it cannot find them all.
        layer = layers.get(settings.get("name", ""))
        if model.release.generation == 3 and "module" not in entry and layer and not kind.startswith("__"):
            entry |= (
                {"module": None, "registered_name": kind} if layer.role == "custom" else _home(kind, layer)
            )
            if kind == "Sequential":
                entry["build_config"] = {"input_shape": settings["layers"][0]["config"].get("batch_shape")}
    return config


def _home(kind: str, layer: Layer) -> Config:
    from keras.src import ops

    if layer.role == "operation":
        homes = (module for module in (ops.numpy, ops.nn, ops.core, ops.math) if hasattr(module, kind))
        return {"module": next(homes, ops.numpy).__name__, "registered_name": kind}
    if kind == "Functional":
        return {"module": "keras.src.models.functional", "registered_name": kind}
    return {"module": "keras" if kind == "Sequential" else "keras.layers", "registered_name": None}


def _runner(
    keras: Any,
    built: Any,
    call: Callable[[list[Any]], Any],
    specs: dict[str, InputSpec],
    output_names: list[str],
    precision: str,
) -> Runner:
    import tensorflow as tf

    from rnnrewrite.verification.keras_as_written import run_channels_first_under_xla

    run_channels_first_under_xla(built)
    signature = [tf.TensorSpec(spec.shape, tf.as_dtype(spec.dtype)) for spec in specs.values()]
    with explained(keras, "run it"):
        traced = tf.function(call).get_concrete_function(signature)
    traced.model = built  # A traced function holds its variables only weakly.

    def run(feed: Arrays) -> Arrays:
        with tf.device("/CPU:0"):
            given = [tf.constant(feed[name], spec.dtype) for name, spec in zip(specs, signature)]
            outputs = tf.nest.flatten(traced(given))
        names = output_names or map(str, range(len(outputs)))
        return {name: np.asarray(output) for name, output in zip(names, outputs)}

    return Runner(specs, run, precision)


def _rewritable(model: KerasModel) -> dict[str, list[Layer]]:
    """By name, with the two sides of a Bidirectional apart."""
    found: dict[str, list[Layer]] = {}
    for member in model.members():
        inner = list(member.unwrapped())
        for layer, side in zip(inner, ("_forward", "_backward") if len(inner) == 2 else ("",)):
            known = layer.role == "builtin" and catalog.slots(layer.kind, layer.config)
            if known and layer.is_a(*catalog.RECURRENT, *catalog.CONVOLUTIONS):
                found.setdefault(member.name + side, []).append(layer)
    return found


def _alone(model: KerasModel, layer: Layer, spec: InputSpec, transposed: bool) -> Runner:
    entry = emit(layer, model.release.generation, "hdf5")
    for settings in (inner["config"] for inner in objects(entry) if isinstance(inner["config"], dict)):
        settings.pop("batch_input_shape", None)
    entry.pop("build_config", None)
    if layer.kind in catalog.RECURRENT:
        entry["config"]["stateful"] = False
    else:  # One that works across channels is moved out of the layer along with a change of layout.
        entry["config"]["activation"] = "linear"
    with _as_written(model.release) as keras:
        import tensorflow as tf

        provided = permitted_objects(keras, entry, ReadOptions())
        with explained(keras, f"build layer {layer.name!r} alone"):
            built = from_config(keras, entry, provided, ReadOptions())
            rank = len(spec.shape or ())
            to_last, to_first = [0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]
            shape = [(spec.shape or ())[axis] for axis in (to_last if transposed else range(rank))]
            built(keras.Input(shape[1:], dtype=spec.dtype.name))
            built.set_weights([weight.value for weight in layer.weights])

        def call(inputs: list[Any]) -> Any:
            if transposed:
                return tf.transpose(built(tf.transpose(inputs[0], to_last)), to_first)
            return built(inputs[0])

        return _runner(keras, built, call, {"inputs": spec}, [], precision_of([layer]))
