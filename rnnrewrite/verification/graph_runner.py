"""Runs the signatures of a SavedModel, a frozen graph or a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from rnnrewrite.errors import RnnRewriteError, brief
from rnnrewrite.formats.checkpoint import require_restorable
from rnnrewrite.formats.detect import Container
from rnnrewrite.formats.graph_model import GraphModel
from rnnrewrite.formats.session import open_session, outside_effect, variable_values
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.prune import serving
from rnnrewrite.graph.values import FLOAT_TYPES, attribute
from rnnrewrite.graph.variables import VARIABLES
from rnnrewrite.options import ReadOptions
from rnnrewrite.verification.inputs.of_graphs import input_specs, precision
from rnnrewrite.verification.reference.stand_ins import Reference
from rnnrewrite.verification.runner import Arrays, CannotLoad, CannotRun, Runner


def open_reference(
    model: GraphModel, module: Module, keys: list[str], options: ReadOptions
) -> dict[str, Runner]:
    """On the CPU, with NumPy standing in for the ops that it lacks."""
    module = _trusted(serving(module, keys), options)
    specs, coarsest = {key: input_specs(model, module, key) for key in keys}, precision(module)
    with _loading():
        reference = Reference(module, options.gate_order)
        session = open_session(model, module)
        _require_finite_weights(module, session)
    # Each runner holds on to the reference, whose functions the session calls.
    return {
        key: Runner(specs[key], partial(_fetch, session, module, key), coarsest, reference.wants_longer)
        for key in keys
    }


def open_as_saved(
    model: GraphModel, module: Module, keys: list[str], options: ReadOptions, *, any_device: bool = False
) -> dict[str, Runner]:
    """With TensorFlow's own loader and kernels."""
    import tensorflow as tf

    _trusted(module, options)
    specs, coarsest = {key: input_specs(model, module, key) for key in keys}, precision(module)
    with _loading():
        if model.source.container is not Container.SAVED_MODEL or (
            any_device and not module.has_object_graph
        ):
            session = open_session(model, module, any_device=any_device)
            return {key: Runner(specs[key], partial(_fetch, session, module, key), coarsest) for key in keys}
        require_restorable(model.checkpoint)
        device = None if any_device else "CPU"
        with tf.device(device):
            loaded = tf.saved_model.load(str(model.source.path), list(module.meta_graph.meta_info_def.tags))
    return {key: Runner(specs[key], partial(_call, loaded, key, device), coarsest) for key in keys}


def needs_reference(module: Module, keys: list[str]) -> bool:
    """Whether the signatures hold ops that a CPU may lack. Some targets keep them."""
    outputs = [tensor.node for key in keys for tensor in module.signatures[key].outputs.values()]
    return any(
        node.op.startswith("Cudnn") or attribute(node, "data_format", "").startswith("NC")
        for _, node in module.nodes_behind([*outputs, *module.setup_nodes])
    )


def _trusted(module: Module, options: ReadOptions) -> Module:
    if not options.trust and (effect := outside_effect(module)):
        raise CannotRun(f"{effect}; pass --trust to run it")
    return module


@contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except (RnnRewriteError, CannotRun):
        raise
    except Exception as error:
        # A custom op is missing from this host, not from the model.
        kind = CannotRun if "Op type not registered" in str(error) else CannotLoad
        raise kind(f"TensorFlow cannot load it: {brief(error)}") from error


def _fetch(session: Any, module: Module, key: str, feed: Arrays) -> Arrays:
    signature = module.signatures[key]
    feeds = {f"{tensor.node}:{tensor.slot}": feed[name] for name, tensor in signature.inputs.items()}
    fetches = {name: f"{tensor.node}:{tensor.slot}" for name, tensor in signature.outputs.items()}
    outputs, _ = session.run([fetches, module.state_updates], feeds)
    return {name: np.array(value) for name, value in outputs.items()}


def _call(loaded: Any, key: str, device: str | None, feed: Arrays) -> Arrays:
    import tensorflow as tf

    with tf.device(device):
        outputs = loaded.signatures[key](**{name: tf.constant(value) for name, value in feed.items()})
    return {name: np.asarray(outputs[name].numpy()) for name in sorted(outputs)}


def _require_finite_weights(module: Module, session: Any) -> None:
    top = module.top
    read = top.ancestors(tensor.node for tensor in module.exposed_tensors)
    weights = [node for node in read if attribute(node, "dtype") in FLOAT_TYPES]
    values = variable_values(session, [node for node in weights if node.op in VARIABLES])
    for node in weights:
        if node.name in values and not np.isfinite(values[node.name]).all():
            raise CannotRun(f"variable {attribute(node, 'shared_name') or node.name!r} has non-finite values")
        # A constant infinity is a common way to write a mask, and a lone NaN to mark a missing value.
        constant = top.constant(top.output(node)) if node.op == "Const" else None
        if constant is not None and constant.ndim and np.isnan(constant).any():
            raise CannotRun(f"constant {node.name!r} has non-finite values")
