"""Has the installed Keras load a file, with the meaning that its writer gave it."""

import copy
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

import numpy as np

from rnnrewrite.errors import RefusedError
from rnnrewrite.keras import catalog
from rnnrewrite.keras.code.installed import explained, from_config, neutral_keras
from rnnrewrite.keras.model import KerasModel, Layer, Release
from rnnrewrite.keras.nest import Config, objects
from rnnrewrite.keras.read.opening import read, sniff
from rnnrewrite.keras.storage import CONFIG
from rnnrewrite.options import ReadOptions
from rnnrewrite.runner import CannotRun

# Keras 3.16 and tf-keras 2.22 write these, and earlier releases refuse them even when they are off.
_NEW_SWITCHES = ("input_axes", "output_axes", "quantization_config", "optional", "sliding_window", "use_gate")


def read_with_weights(path: Path, options: ReadOptions) -> KerasModel:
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
def as_written(writer: Release) -> Iterator[Any]:
    try:
        with neutral_keras(writer.generation) as keras, ExitStack() as stack:
            from rnnrewrite.verification.reference.keras_as_written import adjustments

            for adjustment in adjustments(keras, writer):
                stack.enter_context(adjustment)
            yield keras
    except RefusedError as error:
        raise CannotRun(str(error)) from error


def load(keras: Any, model: KerasModel, provided: dict[str, Any], options: ReadOptions) -> Any:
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
