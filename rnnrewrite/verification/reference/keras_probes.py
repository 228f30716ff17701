"""Puts a probe around each recurrent layer of a built Keras model."""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import tensorflow as tf

from rnnrewrite.graph import walk
from rnnrewrite.graph.trace import READ_ONLY_SIZES
from rnnrewrite.support.keras_internals import all_layers
from rnnrewrite.verification.reference import Probe


def watch_layers(keras: Any, built: Any, *, fit_masks: bool, exposes_layers: bool) -> list[Probe]:
    """Returns a list that gains a probe for each call of a layer, as the model is traced."""
    probes: list[Probe] = []
    outermost = list(built.layers)
    for pair in (layer for layer in built.layers if isinstance(layer, keras.layers.Bidirectional)):
        outermost += [pair.forward_layer, pair.backward_layer]
    for layer in all_layers(built):
        if isinstance(layer, keras.layers.RNN):
            is_output = exposes_layers and layer in outermost
            vars(layer)["call"] = _watched(layer, layer.call, probes, fit_masks, is_output)
    return probes


def _watched(
    layer: Any, call: Callable[..., Any], probes: list[Probe], fit_masks: bool, is_output: bool
) -> Callable[..., Any]:
    axis = 0 if getattr(layer, "time_major", False) else 1

    @wraps(call)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if not args:  # Keras 3 rebuilds a call with the keywords that it was saved with.
            args = (kwargs.pop("sequences" if "sequences" in kwargs else "inputs"),)
        probes.append(probe := Probe(layer.name, is_output))
        sequence, *others = tf.nest.flatten(args[0])
        if fit_masks and isinstance(sequence, tf.Tensor) and kwargs.get("mask") is not None:
            mask, *of_states = tf.nest.flatten(kwargs["mask"])
            kwargs["mask"] = tf.nest.pack_sequence_as(
                kwargs["mask"], [_fitted(mask, sequence, axis), *of_states]
            )
        inputs = tf.nest.pack_sequence_as(
            args[0], [_through(partial(probe.entering, axis), sequence), *others]
        )
        return tf.nest.map_structure(partial(_through, probe.leaving), call(inputs, *args[1:], **kwargs))

    return tf.autograph.experimental.do_not_convert(watched)


def _through(function: Callable[[Any], Any], tensor: Any) -> Any:
    if not isinstance(tensor, tf.Tensor) or not tensor.dtype.is_floating:
        return tensor
    # Stateless, so that it does not pass for randomness. No constant reaches it, so it is never folded.
    passed = tf.numpy_function(function, [tensor], tensor.dtype, stateful=False)
    passed.set_shape(tensor.shape)
    return passed


def _fitted(mask: Any, sequence: Any, axis: int) -> Any:
    """Extends a mask with masked steps to those of a sequence, and cuts one from an input of its own."""
    if mask is None or not mask.shape.rank or mask.shape.rank < 2:
        return mask
    steps, known = tf.shape(sequence)[axis], sequence.shape[axis]
    # A mask on an earlier layer is no part of the sequence.
    if not set(_inputs_behind(mask)).isdisjoint(_inputs_behind(sequence, tf.bool)):
        steps = tf.maximum(steps, tf.shape(mask)[axis])
        if None not in (known, mask.shape[axis]):
            known = max(known, mask.shape[axis])
    padding = [[0, steps if at == axis else 0] for at in range(mask.shape.rank)]
    fitted = tf.gather(tf.pad(mask, padding), tf.range(steps), axis=axis)
    fitted.set_shape([known if at == axis else size for at, size in enumerate(mask.shape)])
    return fitted


def _inputs_behind(tensor: Any, *skipped_types: Any) -> Iterator[str]:
    def makers(node: Any) -> list[Any]:
        operands = () if node.type in READ_ONLY_SIZES else node.inputs
        return [operand.op for operand in operands if operand.dtype not in (tf.resource, *skipped_types)]

    return (node.name for node in walk.reachable([tensor.op], makers) if node.type == "Placeholder")
