"""Finds what in a config would run the file's own code, or reach outside the model, when Keras loads it."""

import re
from collections.abc import Container, Iterator

from rnnrewrite.keras import catalog
from rnnrewrite.keras.nest import Config, objects

_WRAPS_OTHER_CODE = ("FlaxLayer", "JaxLayer", "TFSMLayer", "TorchModuleWrapper")
_MODEL_MODULES = re.compile(
    r"builtins$|(tf_)?keras($|(\.src)?\.(activations|constraints|dtype_policies|engine|initializers|layers"
    r"|legacy\.layers|mixed_precision|models|ops|quantizers|regularizers)\b)"
)
_PURE_FUNCTIONS = re.compile(
    r"(compat\.v1\.)?((__operators__|bitwise|image|linalg|math|nn|ragged|random|signal|sparse|strings)\.[\w.]+"
    r"|(?!.*(func|print|load|import|file))\w+)$"
)
_IMPURE_OPS = re.compile("File|PyFunc|Save|Restore|Print|Dataset|Summary|Reader|Debug|Call")


def embedded_code(config: Config, provided: Container[str]) -> Iterator[str]:
    """Describes each such place. What the user has `provided` by name is not the file's code."""
    for entry in objects({key: value for key, value in config.items() if key != "compile_config"}):
        if reason := _risk(entry, provided):
            name = entry["config"].get("name") if isinstance(entry["config"], dict) else None
            yield f"layer {name!r} {reason}" if name else f"it {reason}"


def _risk(entry: Config, provided: Container[str]) -> str | None:
    kind, module = entry["class_name"], entry.get("module")
    config = entry["config"] if isinstance(entry["config"], dict) else {}
    name = entry["config"] if kind == "function" else kind
    function = config.get("function")
    if kind == "__lambda__" or "lambda" in (
        config.get(f"{k}_type") for k in ("function", "output_shape", "mask")
    ):
        return "holds Python bytecode"
    if kind == "Lambda":
        for key in ("function", "output_shape", "mask"):
            target = config.get(key)
            target = target.get("config") if isinstance(target, dict) else target
            if key == "function" and not isinstance(target, str):
                return "holds Python bytecode"
            if isinstance(target, str) and target not in provided:
                return f"calls the function {target!r} of the file's choosing"
    if kind in _WRAPS_OTHER_CODE:
        return "loads code of its own"
    if kind in ("TFOpLambda", "SlicingOpLambda") and not _PURE_FUNCTIONS.match(str(function)):
        return f"calls tf.{function}"
    if kind == "TensorFlowOpLayer" and _IMPURE_OPS.search(op := str(config.get("node_def", {}).get("op"))):
        return f"runs the op {op}"
    if kind in catalog.LOOKUPS and isinstance(config.get("vocabulary"), str):
        return f"reads the file {config['vocabulary']!r}"
    is_provided = any(str(key) in provided for key in (name, entry.get("registered_name")))
    if module and not is_provided and not _MODEL_MODULES.match(str(module)):
        return f"needs {name} from the module {module!r}"
    return None
