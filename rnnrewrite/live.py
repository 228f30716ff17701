"""Takes a Keras model object for a source: saves it in a scratch folder, and records its own answers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from rnnrewrite import pipeline
from rnnrewrite.errors import InputError, RefusedError
from rnnrewrite.keras.code.installed import explained
from rnnrewrite.keras.write.tracing import save_serving
from rnnrewrite.options import Format, ReadOptions, VerifyMode
from rnnrewrite.results import Conversion
from rnnrewrite.runner import Arrays, CannotRun
from rnnrewrite.training import generic_loops
from rnnrewrite.translation import Options
from rnnrewrite.verification.inputs.sample_file import Sample, SampleFile, read_samples, write_samples
from rnnrewrite.verification.side import Side
from rnnrewrite.verification.trial import Trial

_RECORDED = ("full rows", "right padding", "left padding")


def convert(model: Any, output: Path, options: Options) -> Conversion:
    is_cut = bool(options.read.inputs or options.read.outputs)
    as_layers = is_cut or options.format in (Format.KERAS, Format.H5)
    with saved(model, options.read, as_layers=as_layers) as source:
        options = replace(options, read=source.read)
        if options.verify.mode is not VerifyMode.OFF and not is_cut:
            samples = _record(model, source, options.verify.samples) or options.verify.samples
            options = replace(options, verify=replace(options.verify, samples=samples))
        return replace(pipeline.convert(source.path, output, options), source=Path(model.name))


@contextmanager
def saved(model: Any, options: ReadOptions, *, as_layers: bool) -> Iterator[Side]:
    """Yields the model as a Keras file, or else traced, which needs neither a config nor readable Lambdas."""
    keras = _library_of(model)
    if not model.built:
        raise InputError(f"the model {model.name!r} has not been built: call it once")
    with TemporaryDirectory() as scratch:
        with generic_loops(keras), explained(keras, "save it"):
            if as_layers:
                model.save(str(path := Path(scratch, "model.keras")))
            else:
                save_serving(model, _serving_function(model), path := Path(scratch, "model"))
        # Its code is the caller's, and is running already.
        classes = {type(layer).__name__: type(layer) for layer in model._flatten_layers()}
        own = {
            name: kind
            for name, kind in classes.items()
            if not kind.__module__.startswith(("keras", "tf_keras"))
        }
        given = options.custom_objects or {}
        yield Side(
            path,
            replace(
                options, custom_objects=given if isinstance(given, str) else {**own, **given}, trust=True
            ),
        )


def has_layers(model: Any) -> bool:
    """Whether a model is a graph of layers, rather than a subclass whose `call` is code."""
    return bool(getattr(model, "inputs", None))


def _library_of(model: Any) -> Any:
    for name in ("keras", "tf_keras"):
        if name in sys.modules and isinstance(model, sys.modules[name].Model):
            if sys.modules[name].backend.backend() != "tensorflow":
                raise InputError("the model does not run on TensorFlow: save it, and convert the file")
            return sys.modules[name]
    raise InputError(f"a model is a path or a Keras model, not {type(model).__name__}")


def _input_specs(model: Any) -> Any:
    """Returns what the model is called on, as a nest of TensorSpecs."""
    import tensorflow as tf

    if has_layers(model):
        given = model.input if isinstance(getattr(model, "input", None), dict) else model.inputs
        specs = tf.nest.map_structure(
            lambda x: tf.TensorSpec(x.shape, x.dtype, x._keras_history[0].name), given
        )
        return specs[0] if isinstance(specs, list) and len(specs) == 1 else specs
    # A subclassed model knows only its first call, of whose rows and steps it may take any number.
    called = model.save_spec()[0][0] if hasattr(model, "save_spec") else _built_on(model)
    is_fixed = any(getattr(layer, "stateful", False) for layer in model._flatten_layers())
    specs = []
    for number, spec in enumerate(tf.nest.flatten(called)):
        free = 0 if is_fixed else 2 if spec.shape.rank > 2 or spec.dtype.is_integer else 1
        shape = [None if axis < free else size for axis, size in enumerate(spec.shape)]
        specs.append(tf.TensorSpec(shape, spec.dtype, f"input_{number}" if number else "input"))
    return tf.nest.pack_sequence_as(called, specs)


def _built_on(model: Any) -> Any:
    """Returns the specs of Keras 3's first call. It keeps no types, so ids are told by an Embedding."""
    import keras
    import tensorflow as tf

    config = model.get_build_config() or {}
    if "input_shape" not in config:
        raise RefusedError(f"{model.name!r} takes several arguments; wrap it in keras.Model(inputs, outputs)")
    embeds = any(isinstance(layer, keras.layers.Embedding) for layer in model._flatten_layers())

    def spec(shape: Any) -> Any:
        return tf.TensorSpec(shape, tf.int32 if embeds and len(shape) == 2 else model.compute_dtype)

    return keras.tree.map_shape_structure(spec, config["input_shape"])


def _named_outputs(model: Any, outputs: Any) -> dict[str, Any]:
    import tensorflow as tf

    if isinstance(outputs, dict) and not any(map(tf.nest.is_nested, outputs.values())):
        return dict(outputs)
    flat, names = tf.nest.flatten(outputs), getattr(model, "output_names", None) or ()
    return dict(
        zip(names if len(set(names)) == len(flat) else (f"output_{at}" for at in range(len(flat))), flat)
    )


def _serving_function(model: Any) -> Any:
    import tensorflow as tf

    specs = _input_specs(model)

    def serve(*inputs: Any) -> dict[str, Any]:
        return _named_outputs(model, model(tf.nest.pack_sequence_as(specs, list(inputs)), training=False))

    return tf.function(serve, input_signature=tf.nest.flatten(specs))


def _record(model: Any, source: Side, given: Path | None) -> Path | None:
    """Saves what the object itself answers, eagerly, as a sample file beside the source."""
    import tensorflow as tf

    try:
        (reference,) = source.open_source().values()
        trial = Trial(reference)
        if given and any(sample.outputs for sample in read_samples(given).samples):
            return None
        if given:
            trial.run_samples(read_samples(given))
        else:
            trial.run_ordinary()
    except CannotRun:
        return None  # Verification will say why.
    specs = _input_specs(model)
    names = list(reference.inputs) if source.is_keras else [spec.name for spec in tf.nest.flatten(specs)]

    def answer(feed: Arrays) -> Arrays:
        outputs = model(
            tf.nest.pack_sequence_as(specs, [tf.constant(feed[name]) for name in names]), training=False
        )
        named = (
            dict(zip(trial.calls[0].outputs, tf.nest.flatten(outputs)))
            if source.is_keras
            else _named_outputs(model, outputs)
        )
        return {name: np.asarray(value) for name, value in named.items()}

    calls = [call for call in trial.calls if given or call.name in _RECORDED]
    with generic_loops(_library_of(model)), _leaving_state(model), tf.device("CPU"):
        try:
            samples = [Sample(call.inputs, answer(call.inputs)) for call in calls]
        except tf.errors.OpError:
            return None  # It needs a GPU, and the reference stands in for that.
    write_samples(file := SampleFile(source.path.with_name("answers.npz"), samples, "CPU"))
    return file.path


@contextmanager
def _leaving_state(model: Any) -> Iterator[None]:
    import tensorflow as tf

    layers = [layer for layer in model._flatten_layers() if getattr(layer, "stateful", False)]
    states = [
        state
        for layer in layers
        for state in tf.nest.flatten(getattr(layer, "states", ()))
        if state is not None
    ]
    saved = [(variable, variable.numpy()) for variable in (*states, *model.non_trainable_variables)]
    try:
        yield
    finally:
        for variable, value in saved:
            variable.assign(value)
