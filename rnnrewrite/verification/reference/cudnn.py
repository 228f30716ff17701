"""cuDNN's recurrent ops in NumPy, written straight from their equations, in float64."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_GATES = {
    "cudnn": {"lstm": "ifgo", "gru": "rzn", "rnn_tanh": "h", "rnn_relu": "h"},
    "miopen": {"lstm": "ifog", "gru": "zrn", "rnn_tanh": "h", "rnn_relu": "h"},
}


@dataclass(frozen=True)
class Cudnn:
    """An op's attributes, and the library that packed its parameters."""

    rnn_mode: str = "lstm"
    input_mode: str = "linear_input"
    direction: str = "unidirectional"
    time_major: bool = True
    num_proj: int = 0
    library: str = "cudnn"

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def stored(
        self, layers: int, units: int, features: int
    ) -> Iterator[tuple[tuple[int, int, str], tuple[int, ...]]]:
        """Each tensor of the buffer in turn: (layer, direction, name) and its shape."""
        gates, sides = _GATES[self.library][self.rnn_mode], range(self.directions)
        projects = self.num_proj not in (0, units)
        width = self.num_proj if projects else units
        skips = self.input_mode == "skip_input" or (self.input_mode == "auto_select" and features == units)
        for biases in (False, True):
            for layer in range(layers):
                fan_in = width * self.directions if layer else features
                shapes = (
                    {"bW": (units,), "bR": (units,)}
                    if biases
                    else {"W": (units, fan_in), "R": (units, width)}
                )
                pairs = [(side, name) for side in sides for name in shapes]
                if self.library == "miopen":
                    pairs = [(side, name) for name in shapes for side in sides]
                for side, name in pairs:
                    if not (name == "W" and skips and layer == 0):
                        yield from (((layer, side, name + gate), shapes[name]) for gate in gates)
                    if name == "R" and projects:
                        yield (layer, side, "P"), (width, units)

    def unpack(
        self, params: Array, layers: int, units: int, features: int
    ) -> dict[tuple[int, int, str], Array]:
        tensors, offset = {}, 0
        for key, shape in self.stored(layers, units, features):
            count = int(np.prod(shape))
            tensors[key], offset = params[offset : offset + count].reshape(shape), offset + count
        return tensors

    def run(self, x: Array, h0: Array, c0: Array, params: Array, valid: Array | None = None) -> list[Array]:
        """Output, final h and final c. `valid` is [batch, steps]; other steps only emit zeros."""
        x = np.asarray(x if self.time_major else x.swapaxes(0, 1), np.float64)
        steps, batch, features = x.shape
        c0 = c0 if self.rnn_mode == "lstm" else h0
        valid = np.ones((batch, steps), bool) if valid is None else valid
        if (
            h0.shape[int(self.time_major)] != batch
            or valid.shape != (batch, steps)
            or c0.shape[:2] != h0.shape[:2]
        ):
            raise ValueError("the states or the lengths do not fit the batch")
        # The states' memory is read as [layers * directions, batch, width] even when batch-major.
        h, c = (np.array(state, np.float64).reshape(-1, batch, state.shape[2]) for state in (h0, c0))
        layers = len(h) // self.directions
        tensors = self.unpack(np.asarray(params, np.float64), layers, c.shape[2], features)
        for layer in range(layers):
            y = np.zeros((steps, batch, self.directions, h.shape[2]))
            for side in range(self.directions):
                row = layer * self.directions + side
                own = {key[2]: tensor for key, tensor in tensors.items() if key[:2] == (layer, side)}
                for t in range(steps)[:: -1 if side else 1]:
                    live = valid[:, t]
                    h[row, live], c[row, live] = self._step(own, x[t, live], h[row, live], c[row, live])
                    y[t, live, side] = h[row, live]
            x = y.reshape(steps, batch, -1)
        return [x if self.time_major else x.swapaxes(0, 1), h.reshape(h0.shape), c.reshape(c0.shape)]

    def _step(self, own: dict[str, Array], x: Array, h: Array, c: Array) -> tuple[Array, Array]:
        def a(gate: str) -> Array:
            return (x @ own["W" + gate].T if "W" + gate in own else x) + own["bW" + gate]

        def q(gate: str) -> Array:
            return h @ own["R" + gate].T + own["bR" + gate]

        def logistic(gate: str) -> Array:
            return 0.5 + 0.5 * np.tanh(0.5 * (a(gate) + q(gate)))

        if self.rnn_mode == "lstm":
            c = logistic("f") * c + logistic("i") * np.tanh(a("g") + q("g"))
            output = logistic("o") * np.tanh(c)
            return (output @ own["P"].T if "P" in own else output), c
        if self.rnn_mode == "gru":
            return (1 - logistic("z")) * np.tanh(a("n") + logistic("r") * q("n")) + logistic("z") * h, c
        total = a("h") + q("h")
        return (np.tanh(total) if self.rnn_mode == "rnn_tanh" else np.maximum(total, 0)), c


def fitted(mask: Array, steps: int, axis: int) -> Array:
    """The mask with `steps` entries along an axis: cut, or extended with False."""
    mask = np.moveaxis(mask.astype(bool), axis, 0)
    whole = np.zeros((steps, *mask.shape[1:]), bool)
    whole[: len(mask)] = mask[:steps]
    return np.moveaxis(whole, 0, axis)


def reverse_valid_steps(x: Array, valid: Array, time_axis: int) -> Array:
    """What ReverseSequence does to right-padded rows, for any mask. `valid` is [batch, steps]."""
    rows = np.array(np.moveaxis(x, time_axis, 1))
    for row, live in zip(rows, valid, strict=True):
        row[live] = row[live][::-1]
    return np.moveaxis(rows, 1, time_axis)
