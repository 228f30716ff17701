"""What the two CRF layers share. Sequences here are time-major."""

from typing import Any

import tensorflow as tf

_TIE = 1e-5


def shifted(sequence: Any, *, later: bool) -> Any:
    """Moved by one step, with zeros in the gap."""
    gap = tf.zeros_like(sequence[:1])
    return tf.concat([gap, sequence[:-1]] if later else [sequence[1:], gap], 0)


def backwards(sequence: Any) -> Any:
    return tf.reverse(sequence, [0])


def best_of(paths: Any) -> tuple[Any, Any]:
    """For each tag, the best score of a path into it, and the tag that this comes from.

    Steps with equal inputs make paths tie, and rounding must not choose among them: the first wins.
    Only differences between scores count, so they are kept small, and keep their precision.
    """
    best = tf.reduce_max(paths, 1)
    origins = tf.argmax(tf.cast(paths >= best[:, None] - _TIE, paths.dtype), 1, tf.int32)
    return best - tf.reduce_max(best, 1, keepdims=True), origins


def followed_back(pointers: Any, start: Any) -> Any:
    """The tag at each step is what its pointers hold for the tag of the next. `start` follows the last."""

    def step(following: Any, row: Any) -> Any:
        chosen = tf.equal(tf.range(row.shape[-1]), following[:, None])
        return tf.reduce_sum(row * tf.cast(chosen, tf.int32), 1)

    return backwards(tf.scan(step, backwards(pointers), start))
