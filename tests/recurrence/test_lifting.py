"""However a cell is spelled, it lifts to the same recurrence."""

from functools import reduce

import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnrewrite.graph.emit import replace
from rnnrewrite.graph.module import LOOPS
from rnnrewrite.recurrence import Cell, Kind
from rnnrewrite.recurrence.lift.loop import lift_loop
from rnnrewrite.recurrence.lift.stepping import Stepping
from rnnrewrite.recurrence.lower.plain import lower_to_loop
from tests.graph.support import module_of, run
from tests.recurrence.test_lowerings import UNITS, operands_of

CELLS = [
    Cell(Kind.LSTM, UNITS),
    Cell(Kind.GRU, UNITS),
    Cell(Kind.GRU, UNITS, reset_after=True),
    Cell(Kind.RNN, UNITS),
]


class Speller:
    """Writes one step, and picks anew among equal spellings at every turn."""

    def __init__(self, cell, weights, random):
        self.cell, self.weights, self.random = cell, weights, random
        # The gates lie in any order in the weights that the graph holds.
        self.order = random.sample(range(cell.kind.gates), cell.kind.gates)

    def fold(self, operation, *operands):
        return reduce(operation, self.random.sample(operands, len(operands)))

    def sigmoid(self, x):
        return tf.sigmoid(x) if self.random.random() < 0.7 else 0.5 + tf.tanh(x / 2) * 0.5

    def gate(self, at, name, operand=None):
        """One gate's share of a weight, or of its product with the operand."""
        parts = np.split(self.weights[name], len(self.order), -1)
        stored, place = tf.constant(np.concatenate([parts[k] for k in self.order], -1)), self.order.index(at)
        if operand is not None and self.random.random() < 0.5:
            return tf.split(operand @ stored, len(parts), 1)[place]
        columns = stored[..., place * UNITS : (place + 1) * UNITS]
        return columns if operand is None else operand @ columns

    def affine(self, at, x, h):
        terms = self.gate(at, "kernel", x), self.gate(at, "recurrent_kernel", h), self.gate(at, "bias")
        return self.fold(tf.add, *terms)

    def step(self, x, h, c=None):
        fold, add, times = self.fold, tf.add, tf.multiply
        if self.cell.kind is Kind.RNN:
            return [tf.tanh(self.affine(0, x, h))]
        if self.cell.kind is Kind.LSTM:
            i, f, o = (self.sigmoid(self.affine(at, x, h)) for at in (0, 1, 3))
            c = fold(add, fold(times, f, c), fold(times, i, tf.tanh(self.affine(2, x, h))))
            return [fold(times, o, tf.tanh(c)), c]
        z, r = (self.sigmoid(self.affine(at, x, h)) for at in (0, 1))
        if self.cell.reset_after:
            reset = fold(times, r, self.gate(2, "recurrent_kernel", h) + self.weights["recurrent_bias"])
            n = tf.tanh(fold(add, self.gate(2, "kernel", x), self.gate(2, "bias"), reset))
        else:
            n = tf.tanh(self.affine(2, x, fold(times, r, h)))
        return [self.random.choice([z * h + (1 - z) * n, n + z * (h - n), h + (1 - z) * (n - h)])]


@settings(max_examples=16)
@given(st.sampled_from(CELLS), st.randoms(use_true_random=True))
def test_any_spelling_lifts_to_the_same_recurrence(cell, random):
    operands = operands_of(cell)
    feed = {name: operands[name] for name in ("inputs", "h", "c") if name in operands}
    speller = Speller(cell, operands, random)

    def build(inputs, **initial):
        items = tf.TensorArray(tf.float32, len(feed["inputs"])).unstack(inputs)
        step = lambda at, *states: (at + 1, *speller.step(items.read(at), *states))  # noqa: E731
        final = tf.while_loop(lambda at, *_: at < len(feed["inputs"]), step, (0, *initial.values()))[1:]
        return final, tf.identity_n([tf.zeros(operands[name].shape) for name in names], "weights")

    names = [name for name in operands if name not in feed]
    module = module_of(build, feed)
    before = run(module, feed)[: len(cell.state_widths)]
    graph, recurrences = module.top, []
    (node,) = graph.find(*LOOPS)
    rewiring = lift_loop(Stepping.of(graph, node), "layer").rewire(
        lambda recurrence: recurrences.append(recurrence) or lower_to_loop(recurrence)
    )
    (recurrence,) = recurrences
    for replaced, outputs in [
        (graph.nodes["weights"], dict(enumerate(map(recurrence.operands.get, names)))),
        *rewiring,
    ]:
        replace(graph, replaced, outputs)

    assert recurrence.cell == cell
    for got, wanted in zip(run(module, feed), [*before, *map(operands.get, names)], strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
