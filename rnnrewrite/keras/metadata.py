"""The keras_metadata.pb of a Keras 2 SavedModel, from which `load_model` builds the layers anew."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from rnnrewrite.errors import InputError
from rnnrewrite.keras.nest import Config, is_object, objects, parse_json
from rnnrewrite.keras.passes.cells import around_cell

_LAYER_IDENTIFIERS = ("_tf_keras_layer", "_tf_keras_rnn_layer")
_WRAPPERS = ("Bidirectional", "TimeDistributed")
_TRACED = "Traced"


@dataclass(frozen=True)
class Record:
    """One saved layer. A wrapper and what it wraps have a record each."""

    owner: str
    """The name of the layer, or of the outermost wrapper around it."""
    entry: Config

    @property
    def kind(self) -> str:
        return str(self.entry["class_name"])

    @property
    def config(self) -> Config:
        return self.entry["config"]

    @property
    def input_rank(self) -> int | None:
        shape = self.entry.get("build_input_shape")
        items = shape.get("items") if isinstance(shape, dict) else None
        return len(items) if isinstance(items, list) else None


class KerasMetadata:
    """The records, open for edits. A layer's weights and children stay, as the variables do."""

    def __init__(self, data: bytes) -> None:
        from rnnrewrite.graph.protos import messages

        self._data = data
        try:
            self._message = messages.SavedMetadata.FromString(data)
        except DecodeError:
            raise InputError("keras_metadata.pb is truncated or damaged") from None
        self._entries = [
            parse_json(node.metadata or "{}", "keras_metadata.pb") for node in self._message.nodes
        ]
        self._edited = False

    def records(self) -> list[Record]:
        saved = {
            node.node_path: entry
            for node, entry in zip(self._message.nodes, self._entries)
            if node.identifier in _LAYER_IDENTIFIERS and _is_layer(entry)
        }

        def owner(path: str) -> str:
            steps = path.split(".")
            around = (saved.get(".".join(steps[:count])) for count in range(1, len(steps)))
            wrapper = next((entry for entry in around if entry and entry["class_name"] in _WRAPPERS), None)
            return str((wrapper or saved[path]).get("name"))

        return [Record(owner(path), entry) for path, entry in saved.items()]

    def make_generic(self, record: Record) -> None:
        """Makes it an `RNN`, which keeps its cell where `LSTM` and `GRU` do, so the variables fit."""

        def edit(entry: Config) -> None:
            entry["config"] = around_cell(entry["class_name"], entry["config"])
            entry["class_name"] = "RNN"

        self._edit(record, edit)

    def configure(self, record: Record, **settings: Any) -> None:
        self._edit(record, lambda entry: entry["config"].update(settings))

    def revive_from_trace(self, record: Record) -> None:
        """Renames its class, since Keras runs the saved functions of a class that it cannot find."""
        self._edit(record, lambda entry: entry.update(class_name=_TRACED + entry["class_name"]))

    def _edit(self, record: Record, edit: Callable[[Config], None]) -> None:
        """Edits each copy of a layer's config, which every model and wrapper above it repeats."""
        kind, name = record.kind, record.config.get("name")
        names = {name, str(name).removeprefix("forward_"), str(name).removeprefix("backward_")}
        settings = _behaviour(record.config)
        for entry in list(objects(self._entries)):
            alike = (
                _is_layer(entry) and entry["class_name"] == kind and _behaviour(entry["config"]) == settings
            )
            if alike and entry["config"].get("name") in names:
                edit(entry)
        self._edited = True

    def to_bytes(self) -> bytes:
        if not self._edited:
            return self._data
        for node, entry in zip(self._message.nodes, self._entries):
            node.metadata = json.dumps(entry)
            holds_traced = any(inner["class_name"].startswith(_TRACED) for inner in objects(entry))
            if holds_traced and node.identifier == "_tf_keras_rnn_layer":  # Keras revives no such kind.
                node.identifier = "_tf_keras_layer"
        return self._message.SerializeToString()


def _is_layer(entry: Any) -> bool:
    return is_object(entry) and isinstance(entry["config"], dict)


def _behaviour(config: Config) -> list[Any]:
    """Tells a layer's copies from its namesakes in other nested models."""
    keys = ("activation", "recurrent_activation", "recurrent_dropout", "use_bias", "unroll", "reset_after")
    return [config.get(key) for key in (*keys, "data_format", "units", "filters")]
