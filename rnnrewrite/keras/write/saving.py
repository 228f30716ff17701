"""Writes a model as a `.keras` archive for Keras 3, or as HDF5 for Keras 2."""

from importlib.metadata import version
from pathlib import Path

from rnnrewrite.errors import RefusedError
from rnnrewrite.keras.model import Container, KerasModel, Release, Training
from rnnrewrite.keras.passes.dialect import (
    too_new_for_tensorflow_2_10,
)
from rnnrewrite.keras.passes.restating import restated
from rnnrewrite.keras.passes.short_masks import pad_short_masks
from rnnrewrite.keras.write.config import emit
from rnnrewrite.keras.write.containers import gather_archive, gather_hdf5, write_archive, write_hdf5
from rnnrewrite.options import Format, ReadOptions

OLDEST_KERAS_2 = "2.10.0"


def write(model: KerasModel, path: Path, format: Format, options: ReadOptions) -> list[str]:
    """Leaves `model` as it is, and returns warnings."""
    from rnnrewrite.keras.write.compiling import carry_training

    generation = 3 if format is Format.KERAS else 2
    container: Container = "archive" if format is Format.KERAS else "hdf5"
    try:
        result = restated(model, generation)
        if generation == 2:
            pad_short_masks(result)
        renamed = dict(zip(model.output_names, result.network.output_names()))
        training = carry_training(result, generation, container, renamed)
        result.release = stamp(generation)
        save(result, path, container, training)
        if generation != model.release.generation:
            _prove_loadable(result, path, container, training, options)
    except RefusedError as error:
        native = Format.KERAS if model.release.generation == 3 else Format.H5
        others = "a SavedModel or .onnx" if native is format else f"{native.suffix}, a SavedModel or .onnx"
        raise RefusedError(
            f"{model.path} cannot become {format.suffix}: {error}. Convert it to {others}"
        ) from error
    return result.notes + _cautions(result, format)


def stamp(generation: int) -> Release:
    """The release that a written file claims to be from."""
    return Release.parse(version("keras") if generation == 3 else OLDEST_KERAS_2)


def save(model: KerasModel, path: Path, container: Container, training: Training | None = None) -> None:
    config = emit(model.root, model.release.generation, container)
    config.pop("compile_config", None)
    if container == "hdf5":
        settings, state = (training.settings, training.state) if training else (None, [])
        write_hdf5(path, str(model.release), config, gather_hdf5(model), settings, state)
        return
    contents = gather_archive(model)
    if training:
        config["compile_config"] = training.settings
        for weight in training.state:
            contents.variables.setdefault(str(weight.folder), []).append(weight.value)
    write_archive(path, str(model.release), config, contents)


def _prove_loadable(
    model: KerasModel, path: Path, container: Container, training: Training | None, options: ReadOptions
) -> None:
    """Only Keras knows every setting that it accepts. Compile settings that it refuses are left out."""
    from rnnrewrite.keras.code.installed import explained, neutral_keras, permitted_objects

    with neutral_keras(model.release.generation) as keras:
        permitted_objects(keras, emit(model.root, model.release.generation, container), options)
        try:
            with explained(keras, "load it"):
                keras.models.load_model(str(path))
        except RefusedError as error:
            if not training:
                raise
            save(model, path, container)
            _prove_loadable(model, path, container, None, options)
            model.notes.append(f"the compile settings and the optimizer's state were dropped. {error}")


def _cautions(model: KerasModel, format: Format) -> list[str]:
    cautions = []
    if custom := [layer.name for layer in model.layers() if layer.role == "custom"]:
        names = ", ".join(map(repr, custom))
        cautions.append(f"custom layers were copied unopened, so an LSTM or GRU within is unchanged: {names}")
    if format is Format.H5 and (newer := too_new_for_tensorflow_2_10(model)):
        cautions.append(f"TensorFlow 2.10 lacks the class of {', '.join(map(repr, newer))}")
    return cautions
