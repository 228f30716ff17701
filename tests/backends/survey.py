"""Converts everything in `survey_subjects` behind an LSTM, and writes the page of what does not verify.

    python -m tests.backends.survey [PATTERN]

Many subjects share a model, which is split only if it fails. With a pattern, it only prints.
"""

import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import rnnrewrite
from rnnrewrite.frozen.ops.foretelling import lacking_nodes
from rnnrewrite.frozen.ops.site import Runtime
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.protos import messages
from rnnrewrite.graph.values import DOUBLE, attribute
from tests.backends.survey_subjects import MODULES, NOT_FOR_INFERENCE, Operands, subjects

PAGE = Path(__file__).parents[2] / "docs/reference/ops.md"
FORMATS = {"ONNX": (Runtime.ONNX, ".onnx"), "TFLite": (Runtime.LITERT, ".tflite")}
SPECS = [tf.TensorSpec([None, 6, 3], name="frames"), tf.TensorSpec([None, 6], tf.int32, "numbers")]
SUBJECTS_PER_MODEL = 20


def tag(name):
    """Returns the name scope of a subject, which is also the start of its outputs' names."""
    return f"{name.replace('.', '_')}__"


def outputs_of(name, call, operands):
    with tf.name_scope(tag(name)):
        results = [tf.convert_to_tensor(each) for each in tf.nest.flatten(call(operands))]
        parts = [[tf.math.real(z), tf.math.imag(z)] if z.dtype.is_complex else z for z in results]
        return {f"{tag(name)}{at}": part for at, part in enumerate(tf.nest.flatten(parts))}


def _module(folder):
    return Module(messages.SavedModel.FromString(Path(folder, "saved_model.pb").read_bytes()).meta_graphs[0])


def _looking_for_nan(folder, names):
    nodes = [node for _, node in _module(folder).find("IsNan", "IsFinite")]
    return {name for name in names if any(tag(name) in node.name for node in nodes)}


def lacking_ops(folder, names, runtime):
    """Returns, for each subject that has any, the ops that `check` finds."""
    found = defaultdict(set)
    for node in (site.node for site in lacking_nodes(_module(folder), runtime)):
        for name in (name for name in names if tag(name) in node.name or len(names) == 1):
            found[name].add("float64" if attribute(node, "T") == DOUBLE else f"`{node.op}`")
    return {name: "lacks " + ", ".join(sorted(ops)) for name, ops in found.items()}


def save(calls, folder):
    module = tf.Module()
    keras.utils.set_random_seed(1)
    module.lstm = keras.layers.LSTM(4, return_sequences=True, bias_initializer="normal")
    module.lstm.build(SPECS[0].shape)
    module.layers = layers = [call.built() for call in calls.values() if hasattr(call, "built")]

    def serve(frames, numbers):
        # Saturated units would tie, and rounding would then decide their order.
        operands = Operands(
            module.lstm(frames) * 0.6 + np.sin(np.arange(1, 25, dtype="f")).reshape(6, 4) * 0.35, numbers
        )
        outputs = {"sequence": operands.x, "ids": operands.ids}
        for name, call in calls.items():
            outputs |= outputs_of(name, call, operands)
        return outputs

    # Some layers cannot be saved if they are built in a graph, and some hide their seeds from TensorFlow.
    operands = Operands(tf.zeros([1, 6, 4]), tf.zeros([1, 6], tf.int32))
    for call in (call for call in calls.values() if hasattr(call, "built")):
        call(operands)
    module.variables_of_layers = [each.value for layer in layers for each in layer.variables]
    module.tables = [getattr(layer, "lookup_table", None) for layer in layers]
    tf.saved_model.save(module, folder, tf.function(serve, autograph=False).get_concrete_function(*SPECS))


def failures(calls, formats):
    """Yields the subject, the format and the reason of each conversion that does not verify."""
    lacking, errors = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        save(calls, source := f"{folder}/in")
        # Verification is stricter with a NaN in a model that looks for one, which would fail the others.
        if (looking := _looking_for_nan(source, calls)) and len(looking) < len(calls):
            for names in (looking, calls.keys() - looking):
                yield from failures({name: calls[name] for name in sorted(names)}, formats)
            return
        for format in formats:
            runtime, suffix = FORMATS[format]
            if found := lacking_ops(source, calls, runtime):
                lacking[format] = found
                continue
            try:
                rnnrewrite.convert(source, f"{folder}/out{suffix}", verify="require")
            except rnnrewrite.RnnRewriteError as error:
                errors[format] = error
    retries = defaultdict(list)
    for format, found in lacking.items():
        yield from ((name, format, reason) for name, reason in found.items())
        retries[tuple(name for name in calls if name not in found)].append(format)
    for format, error in errors.items():
        print(format, len(calls), error, flush=True)
        if len(calls) == 1:
            is_mismatch = isinstance(error, rnnrewrite.MismatchError)
            yield *calls, format, "fails verification" if is_mismatch else "refused by `convert`"
            continue
        # An error mostly names its culprit, which saves the halving.
        named = sorted((str(error).index(tag(name)), name) for name in calls if tag(name) in str(error))
        apart = [name for _, name in named[:1]] or list(calls)[: len(calls) // 2]
        retries[tuple(apart)].append(format)
        retries[tuple(name for name in calls if name not in apart)].append(format)
    for names, wanted in retries.items():
        yield from failures({name: calls[name] for name in names}, wanted) if names else ()


def survey(calls):
    """Returns why a subject does not verify, by its name and the format."""
    names = list(calls)
    groups = (names[start : start + SUBJECTS_PER_MODEL] for start in range(0, len(names), SUBJECTS_PER_MODEL))
    return {
        (name, format): reason
        for group in groups
        for name, format, reason in failures({name: calls[name] for name in group}, list(FORMATS))
    }


def page(names, reasons):
    def tally(prefix):
        own = [name for name in names if name.startswith(prefix)]
        passed = [sum((name, format) not in reasons for name in own) for format in FORMATS]
        both = sum(all((name, format) not in reasons for format in FORMATS) for name in own)
        return [len(own), *passed, f"{both} ({both / len(own):.1%})"]

    def table(head, rows):
        return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [head, ["---"] * len(head), *rows])

    totals = [*([f"`{prefix}`", *tally(prefix)] for prefix in MODULES), ["All", *tally("")]]
    failed = sorted({name for name, _ in reasons})
    rows = [[f"`{name}`", *(reasons.get((name, each), "verifies") for each in FORMATS)] for name in failed]
    left_out = ", ".join(f"`{name}`" for names in NOT_FOR_INFERENCE.values() for name in names.split())
    return f"""<!-- Generated by `python -m tests.backends.survey`. Edit the code, not this page. -->

# Layers and functions that convert

Each layer and function of these modules was called once, behind an LSTM with an open batch size, and
converted with verification. This ran on Keras {keras.__version__} and TensorFlow {tf.__version__}.
Other arguments or types may take other ops. Most layers that augment images do nothing in inference.

{table(["Module", "Tried", *FORMATS, "Both"], totals)}

Aliases count once. These were not tried, since they are no step of inference, or cannot run in a
TensorFlow graph on a CPU: {left_out}.

## What does not convert

Cut these off with `--inputs` or `--outputs`, or write a SavedModel. `--tokenizer` takes a text front end out.

{table(["Layer or function", *FORMATS], rows)}
"""


if __name__ == "__main__":
    chosen = {name: call for name, call in subjects().items() if re.search("|".join(sys.argv[1:]), name)}
    found = survey(chosen)
    print(*found.items(), sep="\n") if sys.argv[1:] else PAGE.write_text(page(list(chosen), found))
