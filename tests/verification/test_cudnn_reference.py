"""The reference against figures from real cuDNN, and against Keras for what those figures cannot show."""

import keras
import numpy as np
import pytest

from fixtures.make import randomised
from rnnrewrite.verification.reference.cudnn import Cudnn
from tests.support import MASKS, normal


def sums(cudnn, *, layers, units, features, batch, steps, matrix_entry):
    pieces = [
        np.full(np.prod(shape), matrix_entry if len(shape) == 2 else 1.0)
        for _, shape in cudnn.stored(layers, units, features)
    ]
    state = np.ones((layers, batch, units))
    results = cudnn.run(np.ones((steps, batch, features)), state, state, np.concatenate(pieces))
    return [result.sum() for result in results[: 3 if cudnn.rnn_mode == "lstm" else 2]]


@pytest.mark.parametrize(
    ("mode", "golden"),
    [
        ("rnn_relu", [1.315793e06, 1.315212e05]),
        ("rnn_tanh", [6.319591e05, 6.319605e04]),
        ("lstm", [5.749536e05, 5.774818e04, 4.365091e05]),
        ("gru", [6.358978e05, 6.281680e04]),
    ],
)
def test_gives_the_sums_of_nvidias_rnn_sample(mode, golden):
    # The sample's 64 rows are equal.
    one_row = sums(Cudnn(mode), layers=2, units=512, features=512, batch=1, steps=20, matrix_entry=1 / 512**2)
    assert [64 * total for total in one_row] == pytest.approx(golden, rel=1e-6)


@pytest.mark.parametrize(
    ("mode", "sizes", "published"),
    [
        ("lstm", (4, 200, 200, 20, 10), 231833.22),
        ("gru", (4, 200, 200, 20, 10), 56000),
        ("rnn_tanh", (4, 200, 200, 20, 10), 56000),
        ("rnn_relu", (2, 8, 4, 4, 2), 130688),
    ],
)
def test_gives_the_sums_of_tensorflows_kernel_test(mode, sizes, published):
    named = dict(zip(("layers", "units", "features", "batch", "steps"), sizes))
    assert sum(sums(Cudnn(mode, "auto_select"), **named, matrix_entry=1)) == pytest.approx(
        published, abs=1e-2
    )


def test_skip_input_reaches_every_gate():
    zero = np.zeros((1, 1, 1))
    output, *_ = Cudnn("gru", "skip_input").run(zero + 1, zero, zero, np.zeros(9))
    assert output.item() == pytest.approx(0.20482421, abs=1e-7)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("mode", "order"), [("lstm", (0, 1, 2, 3)), ("gru", (1, 0, 2))])
def test_gate_order_direction_and_padding_agree_with_keras(mode, order, mask):
    x, valid = normal(3, 5, 2), np.array(MASKS[mask], bool)
    layer = keras.layers.Bidirectional(getattr(keras.layers, mode.upper())(4, return_sequences=True))
    layer.build(x.shape)
    matrices, biases = [], []
    for side in (randomised(layer).forward_layer, layer.backward_layer):
        kernel, recurrent, bias = side.get_weights()
        bias = bias if mode == "gru" else np.stack([bias * 0.25, bias * 0.75])
        matrices += [np.split(matrix, len(order), 1)[at].T for matrix in (kernel, recurrent) for at in order]
        biases += [np.split(row, len(order))[at] for row in bias for at in order]
    params = np.concatenate([piece.ravel() for piece in matrices + biases])
    zeros = np.zeros((3, 2, 4))

    got, *_ = Cudnn(mode, direction="bidirectional", time_major=False).run(x, zeros, zeros, params, valid)

    np.testing.assert_allclose(got, layer(x, mask=keras.ops.array(valid)), atol=1e-5)
