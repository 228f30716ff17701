"""Tells which Keras 3 wrote a config. Its `to_json()` names no release."""

from rnnrewrite.keras import catalog
from rnnrewrite.keras.nest import Config, objects


def keras_3_writer(config: Config) -> str:
    """A release that writes configs of this form."""
    entries = [entry for entry in objects(config) if isinstance(entry["config"], dict)]
    input_keys = {key for entry in entries if entry["class_name"] == "InputLayer" for key in entry["config"]}
    if "optional" in input_keys:  # From 3.13.
        return "3.16.0" if any(map(_leaves_out_defaults, entries)) else "3.15.0"
    if "ragged" in input_keys:  # From 3.9.
        return "3.11.0"
    has_policies = any(isinstance(entry["config"].get("dtype"), dict) for entry in entries)  # From 3.4.
    return "3.7.0" if has_policies else "3.3.3"


def _leaves_out_defaults(entry: Config) -> bool:
    """Whether a layer lacks something that every release up to 3.15 records."""
    kind, calls = entry["class_name"], entry.get("inbound_nodes", [])
    if kind == "Sequential":
        layers = entry["config"]["layers"]
        built = any(layer["class_name"] == "InputLayer" for layer in layers)
        return built and "build_input_shape" not in entry["config"]
    takes_mask = kind in {"Bidirectional", "GlobalAveragePooling1D", *catalog.RECURRENT, *catalog.CONV_LSTM}
    return takes_mask and any(not call["kwargs"] for call in calls)
