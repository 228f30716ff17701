"""The forms among which the `cpu` target picks by size."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import rnnrewrite
from fixtures.make import export, randomised
from tests.support import assert_outputs, normal, ops_of


def differentiated(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = function(x)
    return outputs, tape.gradient(outputs, x)


@pytest.mark.parametrize(
    ("cell", "units", "features", "kernels", "loops"),
    [
        ("LSTM", 150, 2, 2, 1),
        ("LSTM", 150, 120, 1, 2),
        ("LSTM", 300, 2, 1, 1),
        ("LSTM", 150, 200, 1, 1),
        ("GRU", 150, 120, 0, 3),
        ("GRU", 300, 2, 0, 2),
        ("GRU", 150, 200, 0, 1),
    ],
)
def test_each_form_takes_any_batch_and_trains(cell, units, features, kernels, loops, tmp_path):
    frames = keras.Input([None, features], name="frames")
    layer = getattr(keras.layers, cell)(units, return_sequences=True, return_state=True, go_backwards=True)
    mask = frames[:, :, 0] > -0.5
    model = randomised(keras.Model(frames, layer(frames, mask=mask)), scale=0.05)
    rnnrewrite.convert(export(model, tmp_path / "in", "cpu"), tmp_path / "out", target="cpu", verify="off")
    copies, ops = sum(op.endswith("While") for op in ops_of(tmp_path / "in")), ops_of(tmp_path / "out")
    assert (ops.count("BlockLSTM"), ops.count("StatelessWhile")) == (kernels * copies, loops * copies)
    assert not rnnrewrite.convert(tmp_path / "out", tmp_path / "twice", target="cpu", verify="off").findings

    loaded = tf.saved_model.load(str(tmp_path / "out"))
    for batch in (6, 7, 29):
        x = tf.constant(normal(batch, 4, features))
        (got, gradient), (expected, expected_gradient) = (differentiated(f, x) for f in (loaded.serve, model))
        assert_outputs({name: value.numpy() for name, value in got.items()}, expected)
        np.testing.assert_allclose(gradient, expected_gradient, atol=1e-4)
