"""Makes the installed Keras take the code of a file as the file's writer did, for the length of a block."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any

import tensorflow as tf

from rnnrewrite.keras import writers
from rnnrewrite.keras.code.lambda_layers import reading_lambdas
from rnnrewrite.keras.model import Release
from rnnrewrite.patching import patched


@contextmanager
def writers_api(keras: Any, writer: Release) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(reading_lambdas(keras, writer))
        for patch in _keras_2(keras, writer) if writer.generation == 2 else ():
            stack.enter_context(patch)
        yield


def _keras_2(keras: Any, writer: Release) -> Iterator[AbstractContextManager[None]]:
    from tf_keras.src.layers.core.tf_op_layer import TFOpLambda

    yield patched(TFOpLambda, "_call_wrapper", _finding_windows(TFOpLambda._call_wrapper))
    if writers.is_standalone(writer):
        layer = keras.layers.Layer
        yield patched(layer, "add_weight", _shape_first_too(layer.add_weight))
        for name in ("trainable_weights", "non_trainable_weights"):
            yield patched(layer, name, _assignable(name, getattr(layer, name)))
    if writer in writers.BATCH_DOT_IS_MATMUL:
        yield patched(keras.backend, "batch_dot", _as_matmul(keras.backend.batch_dot))


def _finding_windows(call: Callable[..., Any]) -> Callable[..., Any]:
    """Keras saves a function that is an argument by its bare name, and never looks it up again."""

    def finding(self: Any, *args: Any, **kwargs: Any) -> Any:
        name = kwargs.get("window_fn")
        if isinstance(name, str) and name.endswith("_window") and hasattr(tf.signal, name):
            kwargs["window_fn"] = getattr(tf.signal, name)
        return call(self, *args, **kwargs)

    return finding


def _shape_first_too(add_weight: Callable[..., Any]) -> Callable[..., Any]:
    """Keras 1 took the shape first, and Keras 2 went on accepting that."""

    @wraps(add_weight)
    def adding(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], tuple | list):
            return add_weight(self, **dict(zip(("shape", "initializer"), args, strict=False)), **kwargs)
        return add_weight(self, *args, **kwargs)

    return adding


def _assignable(name: str, stock: property) -> property:
    """A layer listed its own weights, and a file has them in the order of that list."""

    def assign(self: Any, weights: list[Any]) -> None:
        vars(self)[f"_{name}"] = list(weights)

    return stock.setter(assign)


def _as_matmul(batch_dot: Callable[..., Any]) -> Callable[..., Any]:
    def multiplying(x: Any, y: Any, axes: Any = None) -> Any:
        rank = x.shape.rank
        if rank < 3 or y.shape.rank != rank:
            return batch_dot(x, y, axes)
        left, right = (axes, axes) if isinstance(axes, int) else axes or (rank - 1, rank - 2)
        return tf.matmul(x, y, transpose_a=left != rank - 1, transpose_b=right == rank - 1)

    return multiplying
