"""Makes the installed Keras compute what another release, or a GPU, did.

Conversion restates a model until any Keras agrees with its writer. This leaves the model alone and bends
Keras instead, so the two share no code and a mistake in either shows as a mismatch. For the same reason it
states the releases itself, and does not ask `writers.py`. Every patch of the reference's own is here.
"""

import sys
from collections.abc import Iterator
from functools import reduce, wraps
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from rnnrewrite.keras.model import Release
from rnnrewrite.support.keras_internals import all_layers, attached_mask, cudnn_classes
from rnnrewrite.support.patching import Patch, added, patched, pinned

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
    def quietly(*arrays: Array) -> list[Array]:
        with np.errstate(all="ignore"):  # Verification feeds NaN and infinity on purpose.
            return cudnn_recurrence(*arrays)

    x = tf.transpose(inputs, [1, 0, 2]) if self.time_major else inputs
    given = [x, self.kernel, self.recurrent_kernel, self.bias, *initial_state]
    outputs, *states = tf.numpy_function(quietly, given, [x.dtype] * (1 + len(initial_state)))
    outputs.set_shape([*x.shape[:2], self.units])
    for state in states:
        state.set_shape([x.shape[0], self.units])
    if not self.return_sequences:
        return outputs[:, -1], states
    return tf.transpose(outputs, [1, 0, 2]) if self.time_major else outputs, states


def adjustments(keras: Any, writer: Release) -> Iterator[Patch]:
    """Returns the patches that must be in force while the model is loaded and traced."""
    return _keras_3(keras, writer) if writer.generation == 3 else _keras_2(keras, writer)


def _keras_2(keras: Any, writer: Release) -> Iterator[Patch]:
    for layer in cudnn_classes(keras):  # They have no kernel for a CPU.
        yield patched(layer, "_process_batch", _cudnn_batch)
    layers, number = keras.layers, writer.number
    standalone = number < (2, 4) and not writer.in_tensorflow
    predates_zeroing = standalone or number < (2, 2)
    if number < (2, 14):  # GroupNormalization counted masked values too.
        yield patched(layers.GroupNormalization, "call", _without_mask(layers.GroupNormalization.call))
    if number < (2, 10):  # Attention heeded only the mask that was passed by name.
        yield patched(layers.MultiHeadAttention, "supports_masking", pinned("supports_masking", False))
        yield patched(layers.MultiHeadAttention, "_compute_attention_mask", _only_the_given_mask)
    if number < (2, 5):  # Softmax ignored the mask that came with its input.
        yield patched(
            layers.Softmax, "call", _without_mask(layers.Softmax.call, unless_it_fits=not standalone)
        )
    if number < (2, 5) and not standalone:  # ReLU passed no mask on.
        yield patched(layers.ReLU, "supports_masking", pinned("supports_masking", False))
    if number < (2, 3) or standalone or writer.tensorflow == (2, 1):
        yield from _old_time_distributed(layers.TimeDistributed, number, standalone)
    if writer.tensorflow in ((2, 0), (2, 1)):
        yield from _fused_layers_that_ignore_zeroing(layers)
    if predates_zeroing or writer.tensorflow in ((1, 13), (1, 14)):  # Resizing had no half-pixel centres.
        yield patched(layers.UpSampling2D, "call", _without_half_pixels(layers.UpSampling2D.call))
    if standalone:
        yield from _flat_stacks(layers.StackedRNNCells, last_cell_first=number < (2, 2, 3))
    yield from _loop_as_written(layers, writer, predates_zeroing)


def _loop_as_written(layers: Any, writer: Release, predates_zeroing: bool) -> Iterator[Patch]:
    """Has the loop of every recurrent layer accept a short mask, and emit at masked steps what it did."""
    backend = sys.modules[layers.RNN.__module__].backend
    stock = backend.rnn

    def rnn(step: Any, inputs: Any, initial_states: Any, mask: Any = None, **settings: Any) -> Any:
        if (
            mask is not None
            and mask.shape.rank == 2
            and tf.is_tensor(inputs)
            and not settings.get("time_major")
        ):
            # cuDNN only counts a mask's steps, so on a GPU the missing end of a short mask is masked.
            known = inputs.shape[1], mask.shape[1]
            steps = known[0] if None in known else max(known)
            mask = tf.pad(mask, [[0, 0], [0, tf.maximum(tf.shape(inputs)[1] - tf.shape(mask)[1], 0)]])
            mask.set_shape([inputs.shape[0], steps])
        if predates_zeroing:
            settings["zero_output_for_mask"] = False
        loops_in_tensorflow = not settings.get("unroll") and not writer.on_theano
        emits_state = predates_zeroing and writer.number <= (2, 2, 4) and loops_in_tensorflow
        if mask is None or not emits_state or mask.shape.rank != 2:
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


def _without_mask(call: Any, unless_it_fits: bool = False) -> Any:
    @wraps(call)
    def unmasked(self: Any, inputs: Any, mask: Any = None) -> Any:
        kept = unless_it_fits and mask is not None and mask.shape.rank == inputs.shape.rank
        return call(self, inputs, mask if kept else None)

    return unmasked


def _old_time_distributed(wrapper: Any, number: tuple[int, ...], standalone: bool) -> Iterator[Patch]:
    """TimeDistributed ignored masks before Keras 2.2, and for a while longer in a batch of fixed size."""
    call, compute_mask = wrapper.call, wrapper.compute_mask

    def knows_no_masks(self: Any, inputs: Any) -> bool:
        built_for_batch = vars(self).setdefault("_built_for_batch", inputs.shape[0])
        return bool(built_for_batch) or (standalone and number < (2, 2))

    def old_call(self: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return call(self, inputs, training, None if knows_no_masks(self, inputs) and standalone else mask)

    def old_compute_mask(self: Any, inputs: Any, mask: Any = None) -> Any:
        return mask if knows_no_masks(self, inputs) else compute_mask(self, inputs, mask)

    yield patched(wrapper, "call", old_call)
    yield patched(wrapper, "compute_mask", old_compute_mask)


def _fused_layers_that_ignore_zeroing(layers: Any) -> Iterator[Patch]:
    """In TensorFlow 2.0 and 2.1, a layer that could use cuDNN ignored `zero_output_for_mask`."""

    def zeroes(self: Any) -> bool:
        gates = self.activation.__name__, self.recurrent_activation.__name__
        fused = gates == ("tanh", "sigmoid") and self.use_bias and getattr(self, "reset_after", True)
        ignored = fused and not (self.unroll or self.recurrent_dropout)
        return bool(vars(self).get("zero_output_for_mask")) and not ignored

    for layer in (layers.LSTM, layers.GRU):
        yield added(layer, "zero_output_for_mask", pinned("zero_output_for_mask", None).getter(zeroes))


def _without_half_pixels(call: Any) -> Any:
    def upsample(self: Any, inputs: Any) -> Any:
        if self.interpolation != "bilinear":
            return call(self, inputs)
        first = self.data_format == "channels_first"
        image = tf.transpose(inputs, [0, 2, 3, 1]) if first else inputs
        image = tf.compat.v1.image.resize_bilinear(image, tf.shape(image)[1:3] * self.size)
        outputs = tf.transpose(image, [0, 3, 1, 2]) if first else image
        return tf.ensure_shape(outputs, self.compute_output_shape(inputs.shape))

    return upsample


def _flat_stacks(stack: Any, last_cell_first: bool) -> Iterator[Patch]:
    """Keeps the states of stacked cells as one flat list, in the writer's order."""

    def listed(per_cell: list[Any]) -> list[Any]:
        return tf.nest.flatten(per_cell[::-1] if last_cell_first else per_cell)

    def call(self: Any, inputs: Any, states: Any, training: Any = None) -> Any:
        owners = listed([[at] * len(tf.nest.flatten(cell.state_size)) for at, cell in enumerate(self.cells)])
        following = []
        for at, cell in enumerate(self.cells):
            inputs, own = cell(inputs, [state for owner, state in zip(owners, states) if owner == at])
            following.append(own)
        return inputs, listed(following)

    def get_initial_state(self: Any, inputs: Any = None, batch_size: Any = None, dtype: Any = None) -> Any:
        return [tf.zeros([batch_size, size], dtype) for size in self.state_size]

    yield patched(
        stack, "state_size", property(lambda self: listed([cell.state_size for cell in self.cells]))
    )
    yield patched(stack, "get_initial_state", get_initial_state)
    yield patched(stack, "call", call)


def _only_the_given_mask(self: Any, *args: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
    return attention_mask


def _keras_3(keras: Any, writer: Release) -> Iterator[Patch]:
    layers = keras.layers
    installed = Release.parse(keras.__version__).number

    def differ_about(change: tuple[int, int]) -> bool:
        return (writer.number < change) != (installed < change)

    for layer in (layers.RNN, layers.Bidirectional, layers.TimeDistributed):
        if differ_about((3, 16)):  # Wrappers stopped passing masks on.
            yield patched(layer, "supports_masking", pinned("supports_masking", writer.number < (3, 16)))
        if writer.number < (3, 11) <= installed:  # A mask that was passed by name did not travel on.
            yield patched(layer, "_set_mask_metadata", _pass_on_only_unnamed_masks)
    yield patched(
        layers.TimeDistributed,
        "compute_output_shape",
        _of_one_output(layers.TimeDistributed.compute_output_shape),
    )
    yield patched(layers.TimeDistributed, "call", _counting_its_steps(layers.TimeDistributed.call))
    if writer.number < (3, 16) <= installed:
        yield patched(keras.Layer, "__call__", _never_training(keras.Layer.__call__))
        # Attention gave the mean of the values, and not zeros, where all of them were masked.
        yield patched(layers.Attention, "_apply_scores", _averaging_scores)
    if writer.number < (3, 10) <= installed:  # A softmax over nothing was even, and not zero.
        yield patched(layers.Softmax, "call", _averaging_softmax(layers.Softmax.call))
    if writer.number < (3, 8) <= installed:  # MultiHeadAttention left its inputs their masks.
        yield patched(layers.MultiHeadAttention, "call", _sparing_its_inputs(layers.MultiHeadAttention.call))
    if writer.number < (3, 4) <= installed:  # Merges and Attention passed no mask on, and merges heeded none.
        for layer in (layers.Add.__base__, layers.Attention):
            yield patched(layer, "supports_masking", pinned("supports_masking", False))
        for layer, merge in (
            (layers.Multiply, tf.multiply),
            (layers.Minimum, tf.minimum),
            (layers.Maximum, tf.maximum),
        ):
            yield patched(layer, "_merge_function", lambda _, inputs, merge=merge: reduce(merge, inputs))


def _never_training(call: Any) -> Any:
    """Makes the model's `training=False` outrank what its file records for a call, as it once did."""

    @wraps(call)
    def inferring(self: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self, *args, **kwargs | ({"training": False} if kwargs.get("training") else {}))

    return inferring


def _of_one_output(compute_output_shape: Any) -> Any:
    """Older files list the one output of a wrapped model, and Keras 3.16 takes that list for a shape."""

    def shape(self: Any, input_shape: Any) -> Any:
        inner = self.layer.compute_output_shape((input_shape[0], *input_shape[2:]))
        if len(inner) == 1 and isinstance(inner[0], list | tuple):
            return (*input_shape[:2], *inner[0][1:])
        return compute_output_shape(self, input_shape)

    return shape


def _lowered(scores: Any, mask: Any) -> Any:
    """Makes masked scores very negative. Where all are masked they come out equal, and not as nothing."""
    lowest = -3e4 if scores.dtype == tf.float16 else -1e9
    return scores if mask is None else tf.where(tf.cast(mask, tf.bool), scores, tf.cast(lowest, scores.dtype))


def _averaging_softmax(call: Any) -> Any:
    @wraps(call)
    def softmax(self: Any, inputs: Any, mask: Any = None) -> Any:
        return call(self, _lowered(inputs, mask))

    return softmax


def _averaging_scores(
    self: Any, scores: Any, value: Any, scores_mask: Any = None, training: Any = None
) -> Any:
    if scores_mask is not None and scores_mask.shape.rank == 2:
        scores_mask = scores_mask[:, None]
    weights = tf.nn.softmax(_lowered(scores, scores_mask))
    return weights @ value, weights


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
        masks = [attached_mask(tensor) for tensor in given]
        outputs = call(self, *args, **kwargs)
        for tensor, mask in zip(given, masks):
            if mask is not None:
                tensor._keras_mask = mask
        return outputs

    return sparing


def _pass_on_only_unnamed_masks(self: Any, inputs: Any, outputs: Any, named: Any) -> None:
    from keras import Layer

    Layer._set_mask_metadata(self, inputs, outputs, attached_mask(inputs))


def run_channels_first_under_xla(built: Any) -> None:
    """XLA is the one CPU backend that computes channels-first ops as they stand."""
    for layer in all_layers(built):
        if getattr(layer, "data_format", None) == "channels_first" and any(
            word in type(layer).__name__ for word in ("Conv", "Pooling")
        ):
            vars(layer)["call"] = tf.function(layer.call, jit_compile=True, autograph=False)
