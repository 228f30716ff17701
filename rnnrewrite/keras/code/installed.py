"""The installed Keras of either generation, with the user's classes and without the host's settings."""

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rnnrewrite.errors import InputError, RefusedError, RnnRewriteError, brief
from rnnrewrite.keras import catalog
from rnnrewrite.keras.code.trust import embedded_code
from rnnrewrite.keras.nest import Config, objects
from rnnrewrite.options import ReadOptions
from rnnrewrite.training import generic_loops


def import_keras(generation: int) -> Any:
    chosen = os.environ.get("KERAS_BACKEND")
    os.environ["KERAS_BACKEND"] = "tensorflow"  # It outranks keras.json, and is read on the first import.
    try:
        keras = importlib.import_module("keras" if generation == 3 else "tf_keras")
    finally:
        if chosen is None:
            del os.environ["KERAS_BACKEND"]
        else:
            os.environ["KERAS_BACKEND"] = chosen
    if keras.backend.backend() != "tensorflow":
        raise InputError(
            f"Keras is already running on {keras.backend.backend()}: set KERAS_BACKEND=tensorflow"
        )
    return keras


@contextmanager
def neutral_keras(generation: int) -> Iterator[Any]:
    """Keras as it is on a host with no GPU and no keras.json."""
    keras = import_keras(generation)
    import tensorflow as tf

    with ExitStack() as stack:
        for setting, value in (
            ("image_data_format", "channels_last"),
            ("floatx", "float32"),
            ("epsilon", 1e-7),
        ):
            setter = getattr(keras.backend, f"set_{setting}")
            stack.callback(setter, getattr(keras.backend, setting)())
            setter(value)
        stack.enter_context(generic_loops(keras))
        stack.enter_context(tf.device("/CPU:0"))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield keras


def permitted_objects(keras: Any, config: Config, options: ReadOptions) -> dict[str, Any]:
    """The user's classes and functions. Refuses a config that needs more trust than was given."""
    given = options.custom_objects or {}
    if isinstance(given, str):
        members = vars(_import_definitions(given)).items()
        given = {name: value for name, value in members if not name.startswith("__")}
    provided = {**keras.utils.get_custom_objects(), **given}
    for entry in objects(config):
        if catalog.is_namesake(entry) and entry["class_name"] not in provided:
            raise RefusedError(f"its class {entry['class_name']} is not Keras's own: pass --custom-objects")
    if not options.trust and (reason := next(embedded_code(config, provided), None)):
        remedy = "--trust if you trust the file" if "bytecode" in reason else "--custom-objects, or --trust"
        raise RefusedError(f"{reason}: pass {remedy}")
    if "tf_keras" in keras.__name__:  # The usual names that a Lambda's bytecode looks up.
        provided = {"tf": sys.modules["tensorflow"], "K": keras.backend, **provided}
    return provided


def _import_definitions(source: str) -> ModuleType:
    try:
        if not source.endswith(".py"):
            return importlib.import_module(source)
        path = Path(source).resolve(strict=True)
        name = f"rnnrewrite_custom_objects_{path.stem}"
        if getattr(sys.modules.get(name), "__file__", None) != str(path):
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec and spec.loader
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            sys.modules[name] = module
        return sys.modules[name]
    except Exception as error:
        raise InputError(f"cannot import the custom objects {source!r}: {brief(error)}") from error


@contextmanager
def explained(keras: Any, action: str) -> Iterator[None]:
    """Keras reports a model that it cannot build with any exception, around pages of config."""
    try:
        yield
    except RnnRewriteError:
        raise
    except Exception as error:
        cause = brief(Exception(str(error).rpartition("Exception encountered: ")[2]), 240)
        if cause.startswith(("Unknown ", "Could not locate", "Could not deserialize", "Could not interpret")):
            library = "tf_keras" if "tf_keras" in keras.__name__ else "keras"
            cause = (
                f"{cause.split('. ')[0]}. Pass its definition, written for {library}, with --custom-objects"
            )
        if "marshal data" in cause or "EOF read" in cause:
            cause = "a Lambda's bytecode is for another version of Python"
        raise RefusedError(f"Keras {keras.__version__} cannot {action}: {cause}") from error


def from_config(keras: Any, config: Config, provided: dict[str, Any], options: ReadOptions) -> Any:
    """Builds a model without weights. `config` must have passed `permitted_objects`."""
    if "tf_keras" in keras.__name__ and "module" not in config:
        return keras.models.model_from_config(config, provided)
    with keras.utils.custom_object_scope(provided):
        config = {key: value for key, value in config.items() if key != "compile_config"}
        return keras.saving.deserialize_keras_object(config, provided, safe_mode=not options.trust)
