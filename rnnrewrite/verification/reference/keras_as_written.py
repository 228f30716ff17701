"""Makes the installed Keras compute what another release, or a GPU, did.

Conversion restates a model until any Keras agrees with its writer. This leaves the model alone and bends
Keras instead, so the two share no code and a mistake in either shows as a mismatch.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import reduce, wraps
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from rnnrewrite.keras.model import Release
from rnnrewrite.patching import patched, pinned
from rnnrewrite.training import cudnn_classes

Array = NDArray[Any]


def cudnn_recurrence(x: Array, kernel: Array, recurrent: Array, bias: Array, *states: Array) -> list[Array]:
    """cuDNN's LSTM (two states) or GRU (one) on weights as a CuDNN layer stores them.

    Returns the outputs at every step, then the final states.
    """
    h, c = states[0].astype(np.float64), states[-1].astype(np.float64)
    units = h.shape[1]
    gates = kernel.shape[1] // units

    def per_gate(matrix: Array) -> Array:
        """cuDNN gets each gate's columns as flat memory, which it reads as [units, inputs]."""
        return matrix.reshape(-1, gates, units).swapaxes(0, 1).reshape(gates, units, -1).swapaxes(1, 2)

    def sigmoid(value: Array) -> Array:
        return (1 + np.tanh(value / 2)) / 2

    w, r = per_gate(kernel).astype(np.float64), per_gate(recurrent).astype(np.float64)
    input_bias, state_bias = bias.reshape(2, gates, 1, units)
    outputs = np.empty((*x.shape[:2], units), x.dtype)
    for step in range(x.shape[1]):
        a, q = x[:, step] @ w + input_bias, h @ r + state_bias
        if gates == 4:
            c = sigmoid(a[1] + q[1]) * c + sigmoid(a[0] + q[0]) * np.tanh(a[2] + q[2])
            h = sigmoid(a[3] + q[3]) * np.tanh(c)
        else:
            keep = sigmoid(a[0] + q[0])
            h = keep * h + (1 - keep) * np.tanh(a[2] + sigmoid(a[1] + q[1]) * q[2])
        outputs[:, step] = h
    return [outputs, *(state.astype(x.dtype) for state in (h, c)[: len(states)])]


def _cudnn_batch(self: Any, inputs: Any, initial_state: list[Any]) -> tuple[Any, list[Any]]:
    x = tf.transpose(inputs, [1, 0, 2]) if self.time_major else inputs
    given = [x, self.kernel, self.recurrent_kernel, self.bias, *initial_state]
    outputs, *states = tf.numpy_function(cudnn_recurrence, given, [x.dtype] * (1 + len(initial_state)))
    outputs.set_shape([*x.shape[:2], self.units])
    for state in states:
        state.set_shape([x.shape[0], self.units])
    if not self.return_sequences:
        return outputs[:, -1], states
    return tf.transpose(outputs, [1, 0, 2]) if self.time_major else outputs, states


def adjustments(keras: Any, writer: Release) -> Iterator[AbstractContextManager[None]]:
    """To be in force while the model is loaded and traced."""
    return _keras_3(keras, writer) if writer.generation == 3 else _keras_2(keras, writer)


def _keras_2(keras: Any, writer: Release) -> Iterator[AbstractContextManager[None]]:
    for layer in cudnn_classes(keras):
        yield patched(layer, "_process_batch", _cudnn_batch)
    if writer.number < (2, 10):
        yield patched(keras.layers.MultiHeadAttention, "supports_masking", pinned("supports_masking", False))
        yield patched(keras.layers.MultiHeadAttention, "_compute_attention_mask", _only_the_given_mask)

    backend = sys.modules[keras.layers.RNN.__module__].backend
    stock = backend.rnn
    predates_zeroing = writer.number < ((2, 2) if writer.in_tensorflow else (2, 4))

    def rnn(step: Any, inputs: Any, initial_states: Any, mask: Any = None, **settings: Any) -> Any:
        if (
            mask is not None
            and mask.shape.rank == 2
            and tf.is_tensor(inputs)
            and not settings.get("time_major")
        ):
            # cuDNN only counts a mask's steps, so on a GPU the missing end of a short mask is masked.
            mask = tf.pad(mask, [[0, 0], [0, tf.maximum(tf.shape(inputs)[1] - tf.shape(mask)[1], 0)]])
            mask.set_shape(inputs.shape[:2])
        if predates_zeroing:
            settings["zero_output_for_mask"] = False
        if mask is None or not predates_zeroing or writer.number > (2, 2, 4) or mask.shape.rank != 2:
            return stock(step, inputs, initial_states, mask=mask, **settings)

        def emit_state_if_masked(given: tuple[Any, Any], states: Any) -> Any:
            output, following = step(given[0], states)
            valid = tf.reshape(given[1], [-1] + [1] * (output.shape.rank - 1))
            kept = [tf.where(valid, new, old) for new, old in zip(following, states)]
            return tf.where(valid, output, states[0]), kept

        return stock(
            emit_state_if_masked, (inputs, tf.cast(mask, tf.bool)[..., None]), initial_states, **settings
        )

    yield patched(backend, "rnn", rnn)


def _only_the_given_mask(self: Any, *args: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
    return attention_mask


def _keras_3(keras: Any, writer: Release) -> Iterator[AbstractContextManager[None]]:
    layers = keras.layers
    installed = Release.parse(keras.__version__).number

    def differ_about(change: tuple[int, int]) -> bool:
        return (writer.number < change) != (installed < change)

    for layer in (layers.RNN, layers.Bidirectional, layers.TimeDistributed):
        if differ_about((3, 16)):
            yield patched(layer, "supports_masking", pinned("supports_masking", writer.number < (3, 16)))
        if writer.number < (3, 11) <= installed:
            yield patched(layer, "_set_mask_metadata", _pass_on_only_unnamed_masks)
    yield patched(layers.TimeDistributed, "call", _counting_its_steps(layers.TimeDistributed.call))
    if writer.number < (3, 8) <= installed:
        yield patched(layers.MultiHeadAttention, "call", _sparing_its_inputs(layers.MultiHeadAttention.call))
    if writer.number < (3, 4) <= installed:
        for layer in (layers.Add.__base__, layers.Attention):
            yield patched(layer, "supports_masking", pinned("supports_masking", False))
        for layer, merge in (
            (layers.Multiply, tf.multiply),
            (layers.Minimum, tf.minimum),
            (layers.Maximum, tf.maximum),
        ):
            yield patched(layer, "_merge_function", lambda _, inputs, merge=merge: reduce(merge, inputs))


def _counting_its_steps(call: Any) -> Any:
    """Traced for any length, TimeDistributed must do what it does eagerly. That of Keras 3.16 does not."""

    @wraps(call)
    def stepwise(self: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if inputs.shape[1] is not None:
            return call(self, inputs, training, mask)

        def one_step(at: Any) -> Any:
            step, step_mask = (None if x is None else x[:, at][:, None] for x in (inputs, mask))
            return call(self, step, training, step_mask)[:, 0]

        steps = tf.map_fn(one_step, tf.range(tf.shape(inputs)[1]), fn_output_signature=self.compute_dtype)
        return tf.experimental.numpy.swapaxes(steps, 0, 1)

    return stepwise


def _sparing_its_inputs(call: Any) -> Any:
    @wraps(call)
    def sparing(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = tf.nest.flatten([args, kwargs])
        masks = [getattr(tensor, "_keras_mask", None) for tensor in given]
        outputs = call(self, *args, **kwargs)
        for tensor, mask in zip(given, masks):
            if mask is not None:
                tensor._keras_mask = mask
        return outputs

    return sparing


def _pass_on_only_unnamed_masks(self: Any, inputs: Any, outputs: Any, named: Any) -> None:
    from keras import Layer

    Layer._set_mask_metadata(self, inputs, outputs, getattr(inputs, "_keras_mask", None))


def run_channels_first_under_xla(built: Any) -> None:
    """XLA is the one CPU backend that computes channels-first ops as they stand."""
    for layer in built._flatten_layers():
        if getattr(layer, "data_format", None) == "channels_first" and any(
            word in type(layer).__name__ for word in ("Conv", "Pooling")
        ):
            vars(layer)["call"] = tf.function(layer.call, jit_compile=True, autograph=False)
