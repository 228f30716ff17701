"""Has Keras load a large weight without copies. By itself it holds the weight four times for a moment."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from rnnrewrite.graph.large import is_large
from rnnrewrite.patching import patched

_ALIGNMENT = 64
"""TensorFlow shares the memory of an array that is aligned so."""


@contextmanager
def frugal_assignment(keras: Any) -> Iterator[None]:
    variable = keras.Variable if keras.__name__ == "keras" else ResourceVariable
    assign = variable.assign

    def assign_shared(self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_large(value) and self.dtype == "float32" and tf.executing_eagerly():
            array = _aligned(value.shape)
            # An array takes no memory until it is filled, so this frees that of the old value.
            assign(self, _shared(array))
            array[...] = value
            value = _shared(array)
        return assign(self, value, *args, **kwargs)

    with patched(variable, "assign", assign_shared):
        yield


def _is_large(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_large(value) and value.dtype == np.float32


def _aligned(shape: tuple[int, ...]) -> NDArray[np.float32]:
    size = 4 * math.prod(shape)
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size].view(np.float32).reshape(shape)


def _shared(array: NDArray[np.float32]) -> Any:
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
