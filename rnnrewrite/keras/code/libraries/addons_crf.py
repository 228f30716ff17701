"""TensorFlow Addons' `CRF`. It answers with the best tags, potentials, lengths and transitions."""

from typing import Any

import tensorflow as tf

from rnnrewrite.keras.code.libraries.chains import best_of, followed_back, scan, shifted


def define(keras: Any) -> type:
    class CRF(keras.layers.Layer):  # type: ignore[misc]
        def __init__(self, name: str, units: int, trainable: bool = True, **settings: Any) -> None:
            super().__init__(name=name, trainable=trainable)
            self.supports_masking = True
            self.chain = self.add_weight("chain_kernel", (units, units))
            self.left = self.add_weight("left_boundary", (units,)) if settings["use_boundary"] else 0.0
            self.right = self.add_weight("right_boundary", (units,)) if settings["use_boundary"] else 0.0
            # An archive keeps its weights under this name.
            self._dense_layer = keras.layers.Dense(units) if settings["use_kernel"] else tf.identity

        def call(self, x: Any, mask: Any = None) -> Any:
            scores = tf.transpose(self._dense_layer(x), [1, 0, 2])
            ones = tf.ones_like(scores[:, :, :1])
            valid = ones if mask is None else tf.cast(tf.transpose(mask), scores.dtype)[:, :, None]
            first, last = (valid * (1 - shifted(valid, later=later)) for later in (True, False))
            scores = scores + first * self.left + last * self.right
            lengths = tf.reduce_sum(valid, 0)
            # It counts the mask's steps and takes that many from the start, wherever they lie.
            counted = tf.cumsum(ones) <= tf.maximum(lengths, 1)
            tags = _decoded(scores, tf.cast(counted, scores.dtype), self.chain)
            lengths = tf.cast(lengths[:, 0], tf.int64)
            return [tf.transpose(tags), tf.transpose(scores, [1, 0, 2]), lengths, tf.identity(self.chain)]

    return CRF


def _decoded(scores: Any, counted: Any, chain: Any) -> Any:
    def step(carried: Any, score: Any, link: Any) -> Any:
        return best_of((carried + score)[:, :, None] + chain * link[:, :, None])

    # No link follows a row's last step, so every pointer there is the best last tag.
    start = tf.zeros_like(scores[0])
    pointers = scan(step, [scores, shifted(counted, later=False)], start, tf.cast(start, tf.int32))
    return followed_back(pointers, pointers[-1, :, 0]) * tf.cast(counted[:, :, 0], tf.int32)
