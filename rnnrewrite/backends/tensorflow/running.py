"""Runs the signatures of a SavedModel, a frozen graph or a checkpoint."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from rnnrewrite.errors import RnnRewriteError, brief
from rnnrewrite.graph.emit import dtype_of
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.values import numpy_type
from rnnrewrite.options import ReadOptions
from rnnrewrite.runner import Arrays, CannotLoad, CannotRun, InputSpec, Runner
from rnnrewrite.sources.confinement import outside_effect
from rnnrewrite.sources.detect import Container
from rnnrewrite.sources.graph_model import GraphModel
from rnnrewrite.sources.session import literal_path, open_session


def signatures_of(model: GraphModel, only: str | None = None) -> list[tuple[str, Module, list[str]]]:
    """Lists each meta graph with its signatures, after the tags that tell it from others."""
    if only is not None:
        module, key = model.pick_signature(only)
        return [("", module, [key])]
    if not any(module.signatures for module in model.modules):
        raise CannotRun("it has no signature")
    several = len(model.modules) > 1
    return [
        (
            ",".join(module.meta_graph.meta_info_def.tags) + "/" if several else "",
            module,
            [*module.signatures],
        )
        for module in model.modules
    ]


def declared_inputs(module: Module, key: str) -> dict[str, InputSpec]:
    signature, specs = module.signatures[key], {}
    if not signature.dense:
        raise CannotRun(f"signature {key!r} has sparse or ragged tensors")
    for name, tensor in signature.inputs.items():
        if (dtype := numpy_type(dtype_of(module.top, tensor))) is None:
            raise CannotRun(f"input {name!r} has a type that cannot be generated")
        specs[name] = InputSpec(dtype, module.top.shape(tensor))
    return specs


def open_saved(
    model: GraphModel, module: Module, keys: list[str], options: ReadOptions, *, any_device: bool = False
) -> dict[str, Runner]:
    """Opens signatures with TensorFlow's own loader and kernels."""
    import tensorflow as tf

    trusted(module, options)
    specs = {key: declared_inputs(module, key) for key in keys}
    with loading():
        if model.location.container is not Container.SAVED_MODEL or (
            any_device and not module.has_object_graph
        ):
            session = open_session(model, module, any_device=any_device)
            return {key: Runner(specs[key], partial(fetch, session, module, key)) for key in keys}
        device = None if any_device else "CPU"
        with tf.device(device), literal_path(model.location.path) as path, _without_advice():
            loaded = tf.saved_model.load(str(path), list(module.meta_graph.meta_info_def.tags))
    return {key: Runner(specs[key], partial(_call, loaded, key, device)) for key in keys}


@contextmanager
def _without_advice() -> Iterator[None]:
    """Drops the loader's warning that TensorFlow 1's variables cannot be trained."""

    def is_shown(record: logging.LogRecord) -> bool:
        return "because it is a reference variable" not in record.getMessage()

    logger = logging.getLogger("tensorflow")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def trusted(module: Module, options: ReadOptions) -> Module:
    if not options.trust and (effect := outside_effect(module)):
        raise CannotRun(f"{effect}; pass --trust to run it")
    return module


@contextmanager
def loading() -> Iterator[None]:
    try:
        yield
    except (RnnRewriteError, CannotRun):
        raise
    except Exception as error:
        # A custom op is missing from this host, not from the model.
        kind = CannotRun if "Op type not registered" in str(error) else CannotLoad
        raise kind(f"TensorFlow cannot load it: {brief(error)}") from error


def fetch(session: Any, module: Module, key: str, feed: Arrays) -> Arrays:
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
