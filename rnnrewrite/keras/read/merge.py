"""Replaces `Merge`, which lasted from Keras 1 until 2.1, by the layers that took over its modes."""

from typing import Any

from rnnrewrite.errors import InputError, RefusedError
from rnnrewrite.keras.model import KerasModel, Layer
from rnnrewrite.keras.nest import Config, objects
from rnnrewrite.keras.ranks import Ranks

_MERGES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}
_COSINE = "cosine_merge"
"""Marks a `Dot` from `upgrade` to `shape_cosines`."""


def make_functional(config: Config) -> None:
    """Rewrites, in place, each Sequential that starts with a `Merge` of other models."""
    while merged := next(filter(_starts_with_merge, objects(config)), None):
        merged.update(class_name="Model", config=_MergedSequential(merged).config)


def _layers_of(sequential: Config) -> list[Config]:
    config = sequential["config"]
    return config["layers"] if isinstance(config, dict) else config


def _starts_with_merge(entry: Config) -> bool:
    first = _layers_of(entry)[:1] if entry["class_name"] == "Sequential" else []
    return any(layer["class_name"] == "Merge" for layer in first)


class _MergedSequential:
    """A Sequential whose first layer merges other models, as the functional model that it is.

    Layers are listed branch by branch, which is the order of their weights. Those of one name are one.
    """

    def __init__(self, sequential: Config) -> None:
        self._layers: dict[str, Config] = {}
        self._inputs: list[list[Any]] = []
        output = self._add_sequential(sequential)
        self.config = {
            "name": sequential.get("name", "model"),
            "layers": list(self._layers.values()),
            "input_layers": self._inputs,
            "output_layers": [output],
        }

    def _add_sequential(self, sequential: Config) -> list[Any]:
        layers = _layers_of(sequential)
        if _starts_with_merge(sequential):
            given = [self._add_branch(branch) for branch in layers[0]["config"].pop("layers")]
        else:
            given = [self._add_input(layers[0])]
        for layer in layers:
            if layer["class_name"] != "InputLayer":
                given = [self._add_call(layer, given)]
        return given[0]

    def _add_branch(self, branch: Config) -> list[Any]:
        if branch["class_name"] == "Sequential":
            return self._add_sequential(branch)
        if branch["class_name"] != "Model":
            return self._add_sequential({"class_name": "Sequential", "config": [branch]})
        config = branch["config"]
        for layer in config["layers"]:
            if self._layers.setdefault(layer["name"], layer) != layer:
                raise RefusedError(f"the models that it merges use layer {layer['name']!r} in different ways")
        self._inputs += [given for given in config["input_layers"] if given not in self._inputs]
        return list(config["output_layers"][0])

    def _add_input(self, first: Config) -> list[Any]:
        candidates = (entry["config"] for entry in objects(first))
        holder = next((each for each in candidates if "batch_input_shape" in each), None)
        if holder is None:
            raise InputError("a model that it merges does not record the shape of its input")
        name = self._name(first) + ("" if first["class_name"] == "InputLayer" else "_input")
        config = {key: holder[key] for key in ("batch_input_shape", "input_dtype", "dtype") if key in holder}
        if name not in self._layers:
            entry = {"class_name": "InputLayer", "config": config | {"name": name}}
            self._layers[name] = entry | {"name": name, "inbound_nodes": []}
            self._inputs.append([name, 0, 0])
        return [name, 0, 0]

    def _add_call(self, layer: Config, given: list[list[Any]]) -> list[Any]:
        name = self._name(layer)
        nodes = self._layers.setdefault(name, layer | {"name": name, "inbound_nodes": []})["inbound_nodes"]
        if given not in nodes:
            nodes.append(given)
        return [name, nodes.index(given), 0]

    @staticmethod
    def _name(layer: Config) -> str:
        """A layer's name. A Sequential records none, and is named after its first and last layers."""
        if isinstance(layer["config"], dict):
            return str(layer["config"]["name"])
        first, last = (_MergedSequential._name(layer["config"][at]) for at in (0, -1))
        return f"{first}_to_{last}"


def upgrade(entry: Config) -> None:
    """Turns one `Merge` of a functional model into the layer for its mode."""
    old = entry["config"]
    mode, config = old["mode"], {"name": old["name"], "trainable": True}
    if old.get("mode_type", "raw") != "raw":
        kind = "Lambda"
        config |= {"function": mode, "function_type": old["mode_type"]}
        config |= {key: old[key] for key in ("output_shape", "output_shape_type", "arguments") if key in old}
        if old.get("output_mask") is not None:
            config |= {"mask": old["output_mask"], "mask_type": old["output_mask_type"]}
    elif mode == "concat":
        kind, config["axis"] = "Concatenate", old["concat_axis"]
    elif mode in ("dot", "cos"):
        kind = "Dot"
        config |= {"axes": old["dot_axes"], "normalize": mode == "cos"}
        if mode == "cos":
            entry[_COSINE] = True
    else:
        kind = _MERGES[mode]
    for node in entry["inbound_nodes"]:  # Keras 2.0 records a `mask` argument, which is always None.
        node[:] = [given[:3] for given in node]
    entry.update(class_name=kind, config=config)


def shape_cosines(model: KerasModel) -> None:
    """Gives a `Merge` in the mode `cos` the extra axis that it had, which `Dot` lacks.

    The two agree only on one vector a sample, and on no other input can the `Reshape` be built.
    """
    for network in model.networks():
        for call in [call for call in network.calls if call.layer.envelope.pop(_COSINE, False)]:
            name, rank = call.layer.name, Ranks(network).of(call.inputs[0])
            if rank is None:
                raise RefusedError(f"the rank of what layer {name!r} takes the cosine of is not known")
            call.layer.config["name"] = f"{name}_dot"
            cosine = network.insert(call, call.layer, *call.args)
            call.layer = Layer("Reshape", {"name": name, "trainable": True, "target_shape": [1] * rank})
            call.args = [cosine]
