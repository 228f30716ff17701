"""Traces a Keras model to a SavedModel, the way into every format that is not Keras's own."""

import copy
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rnnrewrite.errors import RefusedError
from rnnrewrite.keras.code.installed import explained, from_config, neutral_keras, permitted_objects
from rnnrewrite.keras.model import KerasModel
from rnnrewrite.keras.passes.restating import restated
from rnnrewrite.keras.write.config import emit
from rnnrewrite.keras.write.saving import save, stamp
from rnnrewrite.options import ReadOptions
from rnnrewrite.patching import patched


def trace(model: KerasModel, folder: Path, options: ReadOptions) -> list[str]:
    """Writes `serving_default`, whose inputs and outputs are `model.input_names` and `model.output_names`.

    The Keras of the model's own generation does the tracing. Returns warnings.
    """
    generation = model.release.generation
    try:
        ready = restated(model, generation)
        ready.release = stamp(generation)
        with neutral_keras(generation) as keras, ExitStack() as stack:
            if generation == 3:
                stack.enter_context(patched(keras.layers.TimeDistributed, "call", _time_into_batch))
            built = _build(keras, ready, options)
            with explained(keras, "trace it"):
                _save(built, model, folder)
    except RefusedError as error:
        raise RefusedError(f"{model.path}: {error}") from error
    return list(model.notes)


def _build(keras: Any, model: KerasModel, options: ReadOptions) -> Any:
    """Goes through the kind of file that the weights came in, since custom layers fit no other."""
    config = emit(model.root, model.release.generation, model.container)
    provided = permitted_objects(keras, config, options)
    with TemporaryDirectory() as scratch, explained(keras, "build it"):
        path = Path(scratch, "model.keras" if model.container == "archive" else "model.h5")
        save(model, path, model.container)
        if model.container == "archive":
            return keras.models.load_model(str(path), provided, compile=False, safe_mode=not options.trust)
        built = from_config(keras, copy.deepcopy(config), provided, options)
        built.load_weights(str(path))
        return built


def _save(built: Any, model: KerasModel, folder: Path) -> None:
    import tensorflow as tf

    specs = [
        tf.TensorSpec(given.shape, given.dtype, name) for given, name in zip(built.inputs, model.input_names)
    ]
    structure = model.network.inputs

    def serve(*inputs: Any) -> dict[str, Any]:
        given = tf.nest.pack_sequence_as(structure, inputs) if isinstance(structure, dict) else list(inputs)
        outputs = built(given[0] if len(inputs) == 1 and isinstance(given, list) else given, training=False)
        return dict(zip(model.output_names, tf.nest.flatten(outputs), strict=True))

    # Saving the Keras model itself would trace every layer again, and bring Keras's metadata along.
    root = tf.__internal__.tracking.AutoTrackable()
    root.serve = tf.function(serve, input_signature=specs)
    signature = root.serve.get_concrete_function()
    used = {id(variable): variable for variable in signature.variables}
    root.variables = list(used.values())
    root.trainable_variables = [variable for variable in root.variables if variable.trainable]
    root.tables = [layer.lookup_table for layer in _lookups(built)]
    tf.saved_model.save(root, str(folder), {"serving_default": signature})


def _lookups(built: Any) -> list[Any]:
    return [layer for layer in built._flatten_layers() if hasattr(layer, "lookup_table")]


def _time_into_batch(self: Any, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
    """Keras 3's own TimeDistributed would trace the inner layer once for every step."""
    import tensorflow as tf

    def reshaped(tensor: Any, leading: list[Any], skip: int) -> Any:
        sizes = [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]
        return tf.reshape(tensor, [*leading, *sizes[skip:]])

    arguments = {}
    if self.layer._call_has_mask_arg and mask is not None and mask.shape.rank > 2:
        arguments["mask"] = reshaped(mask, [-1], 2)
    if self.layer._call_has_training_arg:
        arguments["training"] = training
    outputs = self.layer.call(reshaped(inputs, [-1], 2), **arguments)
    return reshaped(outputs, [inputs.shape[0] or -1, inputs.shape[1] or tf.shape(inputs)[1]], 1)
