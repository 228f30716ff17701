"""Tensor operations as the layers that stand for them in a Keras 2 or Keras 3 config."""

from typing import Any, NamedTuple

from rnnrewrite.errors import RefusedError
from rnnrewrite.keras.model import Call, Layer, Network, Tensor
from rnnrewrite.keras.nest import Config, is_object, objects, substitute, without_tuples


class _Spelling(NamedTuple):
    function: str
    """The TensorFlow function of Keras 2."""
    operands: tuple[str, ...]
    """Its names for the operands after the first."""
    kind: str
    """The class of Keras 3."""
    settings: tuple[str, ...] = ()
    """The arguments that both name alike, and that Keras 3 keeps in the config."""


_REDUCTION = ("axis", "keepdims")
_OPERATIONS = {
    "add": _Spelling("math.add", ("y",), "Add"),
    "and": _Spelling("math.logical_and", ("y",), "LogicalAnd"),
    "any": _Spelling("math.reduce_any", (), "Any", _REDUCTION),
    "cast": _Spelling("cast", (), "Cast", ("dtype",)),
    "concatenate": _Spelling("concat", (), "Concatenate", ("axis",)),
    "convert": _Spelling("convert_to_tensor", (), "ConvertToTensor"),
    "cumsum": _Spelling("math.cumsum", (), "Cumsum", ("axis",)),
    "divide": _Spelling("math.truediv", ("y",), "TrueDivide"),
    "exp": _Spelling("math.exp", (), "Exp"),
    "expand_dims": _Spelling("expand_dims", (), "ExpandDims", ("axis",)),
    "flip": _Spelling("reverse", (), "Flip", ("axis",)),
    "max": _Spelling("math.reduce_max", (), "Max", _REDUCTION),
    "mean": _Spelling("math.reduce_mean", (), "Mean", _REDUCTION),
    "multiply": _Spelling("math.multiply", ("y",), "Multiply"),
    "not_equal": _Spelling("math.not_equal", ("y",), "NotEqual"),
    "or": _Spelling("math.logical_or", ("y",), "LogicalOr"),
    "relu": _Spelling("nn.relu", (), "Relu"),
    "sigmoid": _Spelling("math.sigmoid", (), "Sigmoid"),
    "squeeze": _Spelling("squeeze", (), "Squeeze", ("axis",)),
    "subtract": _Spelling("math.subtract", ("y",), "Subtract"),
    "sum": _Spelling("math.reduce_sum", (), "Sum", _REDUCTION),
    "tanh": _Spelling("math.tanh", (), "Tanh"),
    "where": _Spelling("where", ("x", "y"), "Where"),
}
_OFF = [("sparse", False), ("ragged", False)]
_ALIASES = {
    "__operators__.add": "math.add",
    "compat.v1.squeeze": "squeeze",
    "__operators__.ne": "math.not_equal",
}


def operation(generation: int, name: str, layer_name: str, *operands: Any, **settings: Any) -> Call:
    """A call that belongs to no network yet."""
    spelling = _OPERATIONS[name]
    if generation == 3:
        return Call(Layer(spelling.kind, {"name": layer_name, **settings}, "operation"), [*operands])
    if name == "flip" and isinstance(settings.get("axis"), int):
        settings["axis"] = [settings["axis"]]
    config = {"name": layer_name, "trainable": True, "function": spelling.function}
    kwargs = dict(zip(spelling.operands, operands[1:])) | settings
    return Call(Layer("TFOpLambda", config, "operation"), [operands[0]], kwargs)


class Builder:
    """Adds operations to a network, just before one of its calls."""

    def __init__(self, network: Network, before: Call, generation: int) -> None:
        self._network, self._before, self._generation = network, before, generation

    def __call__(self, name: str, *operands: Any, **settings: Any) -> Tensor:
        call = operation(self._generation, name, f"{self._before.layer.name}_{name}", *operands, **settings)
        return self._network.insert(self._before, call.layer, *call.args, **call.kwargs)


def translate_operation(call: Call, generation: int) -> Call:
    """The same operation as the other generation spells it."""
    layer = call.layer
    function = layer.config.get("function", "")
    kwargs = {key: value for key, value in without_tuples(call.kwargs).items() if key != "name"}
    if generation == 3 and function == "__operators__.getitem" and kwargs.keys() == {"slice_spec"}:
        key = _keras_3_key(kwargs["slice_spec"])
        if key is not None and not call.inputs[1:]:
            return Call(Layer("GetItem", {"name": layer.name}, "operation"), [*call.args, key])
    if generation == 2 and layer.kind == "GetItem" and not call.inputs[1:]:
        spec = substitute(call.args[1], _is_keras_3_slice, lambda bounds: bounds["config"])
        if not any(objects(spec)):
            config = {"name": layer.name, "trainable": True, "function": "__operators__.getitem"}
            return Call(Layer("SlicingOpLambda", config, "operation"), call.args[:1], {"slice_spec": spec})
    for name, spelling in _OPERATIONS.items():
        if generation == 3 and spelling.function == _ALIASES.get(function, function):
            operands = [*call.args, *(kwargs.pop(key) for key in spelling.operands if key in kwargs)]
            settings = kwargs
        elif generation == 2 and spelling.kind == layer.kind and not kwargs:
            operands = without_tuples(call.args)
            settings = {
                k: v
                for k, v in without_tuples(layer.config).items()
                if k != "name" and v is not None and (k, v) not in _OFF
            }
        else:
            continue
        if len(operands) == 1 + len(spelling.operands) and settings.keys() <= set(spelling.settings):
            return operation(generation, name, layer.name, *operands, **settings)
    raise RefusedError(f"Keras {generation} has no known equal of the operation {layer.name!r}")


def _keras_3_key(spec: Any) -> list[Any] | None:
    def is_slice(value: Any) -> bool:
        return isinstance(value, dict) and value.keys() == {"start", "stop", "step"}

    items = substitute(spec if isinstance(spec, list) else [spec], is_slice, _keras_3_slice)
    if all(item is None or isinstance(item, int) or is_object(item) for item in items):
        return list(items)
    return None


def _is_keras_3_slice(value: Any) -> bool:
    return is_object(value) and value["class_name"] == "__slice__"


def _keras_3_slice(bounds: Config) -> Config:
    return {"class_name": "__slice__", "config": bounds}
