"""Opens a Keras file of any generation, told apart by content."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal

from rnnrewrite.errors import InputError, RefusedError, RnnRewriteError, brief
from rnnrewrite.files import head
from rnnrewrite.keras import catalog
from rnnrewrite.keras.masks import masked_layers
from rnnrewrite.keras.model import Container, KerasModel, Release, Training, Weight
from rnnrewrite.keras.nest import Config, objects, parse_json
from rnnrewrite.keras.order import as_listed, weights_of
from rnnrewrite.keras.passes.cells import untangle_cudnn_weights
from rnnrewrite.keras.read import archive, hdf5
from rnnrewrite.keras.read.binding import bind_archive, bind_hdf5
from rnnrewrite.keras.read.parse import parse_model
from rnnrewrite.keras.storage import CONFIG, METADATA
from rnnrewrite.limits import MAX_CONFIG_BYTES
from rnnrewrite.options import ReadOptions

_ASSUMED_KERAS_3 = "3.15.0"


def read(path: Path, options: ReadOptions | Path | None = None) -> KerasModel:
    """Reads the description. The weights wait for `load_weights`."""
    options = options if isinstance(options, ReadOptions) else ReadOptions(weights=options)
    weights = options.weights
    with _blaming(path):
        config, version, backend, settings = _describe(path)
        if weights and sniff(path) != "json":
            raise InputError("it has weights of its own: --weights goes with the JSON from `model.to_json()`")
        notes = []
        if version is None:
            if not any("batch_shape" in entry["config"] for entry in objects(config)):
                raise InputError("it does not say which Keras wrote it")
            version = _ASSUMED_KERAS_3
            notes.append("the file does not say which Keras 3 wrote it, so masks flow as they do up to 3.15")
        release = Release.parse(version)
        if release.generation not in (2, 3):
            raise RefusedError(f"it was written by Keras {version}, and only Keras 2 and 3 are understood")
        root = parse_model(config, release.generation)
        if backend == "theano" and any(
            layer.is_a(*catalog.CONVOLUTIONS, *catalog.CONV_LSTM) for layer in root.walk()
        ):
            raise RefusedError("it was trained on Theano, whose convolutions flip their kernels")
        model = KerasModel(path, release, "hdf5", root, config, notes=notes)
        model.training = Training(settings) if settings else None
        model.weight_loader = partial(_load_weights, weights or path)
        _require_sound_layers(model)
        return model


def sniff(path: Path) -> Literal["hdf5", "archive", "json"]:
    start = head(path)
    if start.startswith(hdf5.MAGIC):
        return "hdf5"
    if start.startswith(archive.MAGIC):
        return "archive"
    if start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        return "json"
    raise InputError("it is neither HDF5, a Keras archive nor JSON")


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Names the file. A damaged one can trip any line that reads it, with any exception."""
    try:
        yield
    except RnnRewriteError as error:
        raise type(error)(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {brief(error)}"
        raise InputError(f"{path}: it is truncated, damaged or not a Keras file ({cause})") from error


def _describe(path: Path) -> tuple[Config, str | None, str | None, Config | None]:
    """The config, the version of Keras, its backend and the compile settings."""
    kind = sniff(path)
    if kind == "archive":
        with archive.open_archive(path) as file:
            config = archive.read_json(file, CONFIG)
            version = archive.read_json(file, METADATA)["keras_version"]
        return config, version, None, config.get("compile_config")
    if kind == "json":
        with path.open("rb") as stream:
            config = parse_json(stream.read(MAX_CONFIG_BYTES + 1), "it")
        if "class_name" not in config:
            raise InputError("its JSON does not describe a Keras model")
        return config, config.get("keras_version"), config.get("backend"), None
    with hdf5.open_hdf5(path, path.stat().st_size) as file:
        wanted = ("model_config", "keras_version", "backend", "training_config")
        found = {key: hdf5.text(file.attrs[key]) for key in wanted if key in file.attrs}
        has_weights = "layer_names" in file.attrs or "layer_names0" in file.attrs or "vars" in file
    if "model_config" not in found and has_weights:
        raise InputError(
            "it holds weights but no architecture. Give the JSON from `model.to_json()` as the model, "
            "and this file as --weights"
        )
    if "model_config" not in found:
        raise InputError("it is an HDF5 file with no Keras model in it")
    config = parse_json(found["model_config"], "its model_config")
    settings = parse_json(found.get("training_config", "null"), "its training_config")
    return config, found.get("keras_version"), found.get("backend"), settings


def _require_sound_layers(model: KerasModel) -> None:
    """Rules trust these settings, so a file that lacks them must fail here."""
    for layer in model.layers():
        if layer.role == "builtin" and not layer.network:
            catalog.slots(layer.kind, layer.config)
        if layer.is_a(*catalog.RECURRENT - {"RNN"}) and not isinstance(layer.config.get("units"), int):
            raise InputError(f"layer {layer.name!r} does not give its units as an integer")
    masked_layers(model)


def weight_layout(path: Path) -> Container:
    """`.weights.h5` from Keras 3 is laid out like the inside of an archive."""
    kind = sniff(path)
    if kind == "json":
        raise InputError("it holds an architecture but no weights: name their file with --weights")
    if kind == "hdf5":
        with hdf5.open_hdf5(path, path.stat().st_size) as file:
            return "archive" if "vars" in file and "layer_names" not in file.attrs else "hdf5"
    return kind


def _load_weights(path: Path, model: KerasModel) -> None:
    with _blaming(path):
        model.container = weight_layout(path)
        if model.container == "hdf5":
            with hdf5.open_hdf5(path, path.stat().st_size) as file:
                bind_hdf5(model, hdf5.read_layers(file))
                state = hdf5.read_group(file["optimizer_weights"]) if "optimizer_weights" in file else []
        else:
            if sniff(path) == "archive":
                contents = archive.read_contents(path)
            else:
                with hdf5.open_hdf5(path, path.stat().st_size) as file:
                    contents = archive.read_variables(file)
            bind_archive(model, contents)
            saved = {key: v for key, v in contents.variables.items() if key.partition("/")[0] == "optimizer"}
            state = [Weight("state", value, folder) for folder, values in saved.items() for value in values]
        if model.training:
            model.training.state = state
            model.training.subjects = [w for _, w in weights_of(model.root, as_listed, trainable=True)]
        for layer in model.layers():
            # Keras 2 lets a plain layer load the weights of a CuDNN one, so such pairs exist.
            if layer.is_a("LSTM", "GRU"):
                layer.weights = untangle_cudnn_weights(layer)
        _settle_dtypes(model)


def _settle_dtypes(model: KerasModel) -> None:
    """Old files leave a layer's dtype to keras.json, or give an Embedding that of its input."""
    dtypes = (weight.value.dtype for layer in model.layers() for weight in layer.weights)
    default = next((dtype.name for dtype in dtypes if dtype.kind == "f"), "float32")
    for layer in model.layers():
        dtype = layer.config.get("dtype")
        unstated = dtype is None or (layer.is_a("Embedding") and str(dtype).startswith("int"))
        if layer.role == "builtin" and not layer.network and unstated:
            layer.config["dtype"] = default
