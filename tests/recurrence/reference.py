"""The equations of each cell in NumPy, as Keras and TensorFlow 1 document them."""

import numpy as np

CURVES = {"tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "softsign": lambda x: x / (1 + abs(x))}
sigmoid = CURVES["sigmoid"]


def step(kind, curve, weights, x, states):
    """`weights` has the names of `Weights`' fields. A GRU resets after its product if it has two biases."""
    a, recurrent, h = x @ weights["kernel"] + weights["bias"], weights["recurrent_kernel"], states[0]
    if kind == "RNN":
        return [curve(a + h @ recurrent)]
    if kind == "LSTM":
        i, f, g, o = np.split(a + h @ recurrent, 4, 1)
        to_i, to_f, to_o = np.split(weights["peepholes"], 3) if "peepholes" in weights else (0, 0, 0)
        c = sigmoid(f + to_f * states[1]) * states[1] + sigmoid(i + to_i * states[1]) * curve(g)
        h = sigmoid(o + to_o * c) * curve(c)
        return [h @ weights["projection"] if "projection" in weights else h, c]
    (a_z, a_r, a_n), (r_z, r_r, r_n) = np.split(a, 3, 1), np.split(recurrent, 3, 1)
    z, r = sigmoid(a_z + h @ r_z), sigmoid(a_r + h @ r_r)
    reset = r * (h @ r_n + weights["recurrent_bias"]) if "recurrent_bias" in weights else (r * h) @ r_n
    return [z * h + (1 - z) * curve(a_n + reset)]


def layer(kind, curve, weights, inputs, states, mask=None, backward=False, emits_state=False):
    """The outputs and the final states, for time-major inputs."""
    outputs = np.zeros((*inputs.shape[:2], states[0].shape[1]))
    for at in range(len(inputs))[:: -1 if backward else 1]:
        valid = True if mask is None else mask[at, :, None]
        updated = step(kind, CURVES[curve], weights, inputs[at], states)
        states = [np.where(valid, new, old) for new, old in zip(updated, states)]
        outputs[at] = states[0] if emits_state else np.where(valid, states[0], 0)
    return [outputs, *states]
