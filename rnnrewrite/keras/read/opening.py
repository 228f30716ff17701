"""Opens a Keras file of any generation and kind as a `KerasModel`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rnnrewrite.errors import InputError, RefusedError, RnnRewriteError, brief
from rnnrewrite.keras import catalog
from rnnrewrite.keras.code.settling import settle
from rnnrewrite.keras.fingerprints import keras_3_writer
from rnnrewrite.keras.masks import masked_layers
from rnnrewrite.keras.model import KerasModel, Release, Training
from rnnrewrite.keras.nest import objects
from rnnrewrite.keras.read import hdf5, keras1, merge, theano
from rnnrewrite.keras.read.description import Description, describe, sniff
from rnnrewrite.keras.read.parse import parse_model
from rnnrewrite.keras.read.weights import load_weights
from rnnrewrite.options import KerasBackend, ReadOptions

_MERGE_MODES = ("concat", "sum", "mul", "ave", None)


def read(path: Path, options: ReadOptions | None = None) -> KerasModel:
    """Reads the description. The weights wait for `load_weights`."""
    options = options or ReadOptions()
    stored = options.weights or path
    with _blaming(path):
        description = describe(path)
        if options.weights and description.has_weights:
            raise InputError("it has weights of its own: --weights goes with a model's JSON or YAML")
        model = _model(path, description)
    with _blaming(stored):
        if _ran_on_theano(model, description, stored, options.keras_backend):
            model.release = replace(model.release, on_theano=True)

    def load(model: KerasModel) -> None:
        with _blaming(stored):
            load_weights(model, stored, options.gate_order)

    model.weight_loader = load
    with _blaming(path):
        if model.release.on_theano and theano.affected_layers(model):
            model.shared_reading.append("the restating of what Theano computed")
            theano.restate_padding(model)
        _require_sound_layers(model)
        settle(model, options)
    return model


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Puts the file's name on every error. A damaged file can trip any line, with any exception."""
    try:
        yield
    except RnnRewriteError as error:
        raise type(error)(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {brief(error)}"
        raise InputError(f"{path}: it is truncated, damaged or not a Keras file ({cause})") from error


def _model(path: Path, description: Description) -> KerasModel:
    notes: list[str] = []
    release = Release.parse(description.version or _unstated_version(description, notes))
    if not (1,) <= release.number < (4,):
        raise RefusedError(f"it was written by Keras {description.version}, and only Keras 1 to 3 are read")
    config = keras1.upgraded(description.config, release, notes)
    model = KerasModel(path, release, "hdf5", parse_model(config, release.generation), config, notes=notes)
    model.training = Training(description.training) if description.training else None
    if config is not description.config:
        model.shared_reading.append("the upgrade of Keras 1's layers")
        merge.shape_cosines(model)
    return model


def _unstated_version(description: Description, notes: list[str]) -> str:
    if keras1.is_keras_1(description.config):
        notes.append(f"the file does not name its writer, so it was read as Keras {keras1.LAST_UNVERSIONED}")
        return keras1.LAST_UNVERSIONED
    if any("batch_shape" in entry["config"] for entry in objects(description.config)):
        version = keras_3_writer(description.config)
        notes.append(f"the file does not say which Keras 3 wrote it, so by its form it was read as {version}")
        return version
    raise InputError("it does not say which Keras wrote it")


def _ran_on_theano(
    model: KerasModel, description: Description, stored: Path, given: KerasBackend | None
) -> bool:
    """Whether the user, the files or the weights' names say so. An inference goes into the notes."""
    if model.release.generation == 3:
        if given is KerasBackend.THEANO:
            raise InputError(f"--keras-backend theano does not apply to Keras {model.release}")
        return False
    if given or sniff(stored) != "hdf5":
        return (given or description.backend) == KerasBackend.THEANO
    with hdf5.open_hdf5(stored) as file:
        # Keras flips the kernels of another backend as it loads them, so the weights' own word comes first.
        backend = hdf5.backend(file) or description.backend
        if backend or model.release.number >= (2,):
            return backend == KerasBackend.THEANO
        on_theano = not any(name.endswith(":0") for name in hdf5.weight_names(file))
    if affected := ", ".join(repr(layer.name) for layer in theano.affected_layers(model)):
        evidence = "do not end in ':0', so Theano" if on_theano else "end in ':0', so TensorFlow"
        model.notes.append(
            f"Keras 1 does not record its backend. The names of the weights {evidence} was inferred. "
            f"That decides the answers of {affected}: if it is wrong, pass --keras-backend "
            + ("tensorflow" if on_theano else "theano")
        )
    return on_theano


def _require_sound_layers(model: KerasModel) -> None:
    """Rejects a file that lacks a setting which the rules rely on."""
    for layer in model.layers():
        if layer.role == "builtin" and not layer.network:
            catalog.slots(layer.kind, layer.config)
        if layer.is_a(*catalog.RECURRENT - {"RNN"}) and not isinstance(layer.config.get("units"), int):
            raise InputError(f"layer {layer.name!r} does not give its units as an integer")
        if layer.is_a("Bidirectional") and layer.config.get("merge_mode") not in _MERGE_MODES:
            raise InputError(f"layer {layer.name!r} has a merge_mode that Keras lacks")
    for call in (call for network in model.networks() for call in network.calls):
        if call.layer.is_a(*catalog.RECURRENT, *catalog.WRAPPERS) and not call.inputs:
            raise InputError(f"layer {call.layer.name!r} is called on no input")
    masked_layers(model)
