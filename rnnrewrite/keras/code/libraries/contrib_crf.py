"""keras-contrib's `CRF`, for inference. It minimises energies, and departs from the textbook as noted."""

from typing import Any

import tensorflow as tf

from rnnrewrite.keras.code.libraries.chains import backwards, best_of, followed_back, scan, shifted


def define(keras: Any) -> type:
    class CRF(keras.layers.Layer):  # type: ignore[misc]
        def __init__(self, name: str, trainable: bool = True, **settings: Any) -> None:
            super().__init__(name=name, trainable=trainable)
            self.supports_masking = True
            self.activation = keras.activations.get(settings.get("activation"))
            self.units, self.decodes = settings["units"], settings["test_mode"] == "viterbi"
            self.has_bias, self.has_boundaries = settings["use_bias"], settings["use_boundary"]

        def build(self, shape: Any) -> None:
            self.kernel = self.add_weight("kernel", (shape[-1], self.units))
            self.chain = self.add_weight("chain_kernel", (self.units, self.units))
            self.bias = self.add_weight("bias", (self.units,)) if self.has_bias else 0.0
            self.left = self.add_weight("left_boundary", (self.units,)) if self.has_boundaries else 0.0
            self.right = self.add_weight("right_boundary", (self.units,)) if self.has_boundaries else 0.0

        def call(self, x: Any, mask: Any = None) -> Any:
            energies = tf.transpose(self.activation(tf.matmul(x, self.kernel) + self.bias), [1, 0, 2])
            if mask is None:
                valid = tf.ones_like(energies[:, :, :1])
                last = 1 - shifted(valid, later=False)
            else:  # With a mask, the right boundary falls on the masked step before a valid one.
                valid = tf.cast(tf.transpose(mask), x.dtype)[:, :, None]
                last = shifted(valid, later=False) * (1 - valid)
            first = valid * (1 - shifted(valid, later=True))
            energies = (energies + first * self.left + last * self.right) * valid
            answer = _decoded if self.decodes else _marginals
            return tf.transpose(answer(energies, valid, self.chain, mask is not None), [1, 0, 2])

    return CRF


def _links(valid: Any, masked: bool) -> Any:
    """Whether the chain's energy counts after each step. Without a mask it does after the last, too."""
    return valid * shifted(valid, later=False) if masked else valid


def _decoded(energies: Any, valid: Any, chain: Any, masked: bool) -> Any:
    def step(carried: Any, energy: Any, link: Any) -> Any:
        return best_of((carried - energy)[:, :, None] - chain * link[:, :, None])

    start = tf.zeros_like(energies[0])
    pointers = scan(step, [energies, _links(valid, masked)], start, tf.cast(start, tf.int32))
    # The search starts from the last step's pointer for tag 0, and not from the best tag.
    tags = followed_back(pointers, pointers[-1, :, 0])
    return tf.one_hot(tags, chain.shape[0], dtype=energies.dtype)


def _marginals(energies: Any, valid: Any, chain: Any, masked: bool) -> Any:
    def step(carried: Any, energy: Any, link: Any) -> Any:
        paths = (carried - energy)[:, :, None] - chain * link[:, :, None]
        peak = tf.reduce_max(paths, 1)
        total = peak + tf.math.log(tf.reduce_sum(tf.exp(paths - peak[:, None]), 1))
        total -= tf.reduce_max(total, 1, keepdims=True)
        return total, total

    def sums(energies: Any, valid: Any) -> Any:
        start = tf.zeros_like(energies[0])
        return scan(step, [energies, _links(valid, masked)], start, start)

    # The backward sums use the chain as it is, not transposed, and both sums enter with a minus sign.
    before, after = sums(energies, valid), backwards(sums(backwards(energies), backwards(valid)))
    return tf.nn.softmax(-(shifted(before, later=True) + energies + shifted(after, later=False)))
