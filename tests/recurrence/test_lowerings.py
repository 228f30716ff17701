"""Every lowering that TensorFlow can run, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnrewrite.backends.tensorflow.block_lstm import lower_to_block_lstm
from rnnrewrite.backends.tensorflow.blocks import BLOCK, lower_to_blocks
from rnnrewrite.backends.tensorflow.cpu import lower_for_cpu
from rnnrewrite.graph.emit import replace
from rnnrewrite.graph.expr import Leaf
from rnnrewrite.graph.graph import Tensor
from rnnrewrite.graph.values import FLOAT
from rnnrewrite.recurrence import Cell, Kind, Recurrence, tensor_fields
from rnnrewrite.recurrence.activations import Activation
from rnnrewrite.recurrence.lower.adapters import without_projection
from rnnrewrite.recurrence.lower.plain import lower_to_loop
from tests.graph.support import module_of, run
from tests.recurrence import reference
from tests.support import MASKS, normal

UNITS = 4
STEPS = [5, BLOCK, 2 * BLOCK + 5]
LOWERINGS = {
    "loop": lower_to_loop,
    "loop without projection": without_projection(lower_to_loop),
    "blocks": lower_to_blocks,
    "cpu": lower_for_cpu,
    "block": lower_to_block_lstm,
}


@st.composite
def cells(draw):
    kind, curve = draw(st.sampled_from(Kind)), Activation(draw(st.sampled_from(["tanh", "softsign"])))
    options = {
        Kind.LSTM: {
            "squash": curve,
            "projected_units": draw(st.sampled_from([None, 3])),
            "peepholes": draw(st.booleans()),
        },
        Kind.GRU: {"reset_after": draw(st.booleans())},
    }
    return Cell(kind, UNITS, candidate=curve, **options.get(kind, {}))


def operands_of(cell, steps=5):
    widths = cell.state_widths
    shapes = {"inputs": (steps, 3, 2), "kernel": (2, cell.width), "recurrent_kernel": (widths[0], cell.width)}
    shapes |= {"bias": (cell.width,)} | {name: (3, width) for name, width in zip("hc", widths)}
    if cell.reset_after:
        shapes["recurrent_bias"] = (UNITS,)
    if cell.peepholes:
        shapes["peepholes"] = (3 * UNITS,)
    if cell.projected_units:
        shapes["projection"] = (UNITS, cell.projected_units)
    return {name: normal(*shape, seed=at, scale=0.6) for at, (name, shape) in enumerate(shapes.items())}


@pytest.mark.parametrize("name", LOWERINGS)
@settings(max_examples=20)
@given(cells(), st.sampled_from(STEPS), st.sampled_from([None, *MASKS]), st.booleans(), st.booleans())
def test_a_lowering_equals_the_numpy_step(name, cell, steps, masking, backward, emits_state):
    cell = Cell(Kind.LSTM, UNITS) if name == "block" else cell
    feed = operands_of(cell, steps)
    if masking:
        feed["mask"] = np.array(MASKS[masking], bool).T[np.arange(steps) * 5 // steps]
    states = [feed[state] for state in "hc" if state in feed]
    expected = reference.layer(
        cell.kind, cell.candidate.name, feed, feed["inputs"], states, feed.get("mask"), backward, emits_state
    )

    module = module_of(lambda **_: tf.identity_n([tf.zeros(y.shape) for y in expected], "layer"), feed)
    tensors = tensor_fields({operand: Leaf(Tensor(operand)) for operand in feed})
    recurrence = Recurrence("layer", cell, dtype=FLOAT, backward=backward, emits_state=emits_state, **tensors)
    replace(module.top, module.top.nodes["layer"], dict(enumerate(LOWERINGS[name](recurrence).tensors)))

    for got, wanted in zip(run(module, feed), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
