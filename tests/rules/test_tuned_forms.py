"""The forms that are written for speed in TensorFlow: blocks of steps, and the fused kernel of `cpu`."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf

import rnnrewrite
from fixtures.make import export, randomised
from rnnrewrite.backends.tensorflow.blocks import BLOCK
from tests.support import assert_outputs, load, normal, ops_of, save_function


def masked(cell, units, features, steps=None):
    frames = keras.Input([steps, features], name="frames")
    layer = getattr(keras.layers, cell)(units, return_sequences=True, return_state=True, go_backwards=True)
    return randomised(keras.Model(frames, layer(frames, mask=frames[:, :, 0] > -0.5)), scale=0.05)


def differentiated(function, x):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        outputs = function(x)
    return outputs, tape.gradient(outputs, x)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("cell", "units", "features", "kernels", "loops"),
    [("LSTM", 150, 2, 2, 1), ("LSTM", 300, 2, 1, 1), ("GRU", 150, 120, 0, 2)],
    ids=["in slices", "kernel or loop", "blocks"],
)
def test_each_form_for_cpu_takes_any_batch_and_trains(cell, units, features, kernels, loops, tmp_path):
    model = masked(cell, units, features)
    rnnrewrite.convert(export(model, tmp_path / "in", "cpu"), tmp_path / "out", target="cpu", verify="off")
    copies, ops = sum(op.endswith("While") for op in ops_of(tmp_path / "in")), ops_of(tmp_path / "out")
    assert (ops.count("BlockLSTM"), ops.count("StatelessWhile")) == (kernels * copies, loops * copies)
    assert not rnnrewrite.convert(tmp_path / "out", tmp_path / "twice", target="cpu", verify="off").findings

    loaded = tf.saved_model.load(str(tmp_path / "out"))
    served = loaded.signatures["serving_default"]
    for batch, steps in ((6, 4), (7, BLOCK), (29, BLOCK + 3)):
        x = tf.constant(normal(batch, steps, features))
        (got, gradient), (expected, expected_gradient) = (differentiated(f, x) for f in (served, model))
        assert_outputs({name: value.numpy() for name, value in got.items()}, expected)
        np.testing.assert_allclose(gradient, expected_gradient, atol=1e-4)


@pytest.mark.parametrize("units", [5, 300], ids=["in slices", "kernel or loop"])
def test_an_empty_batch_gives_the_weights_a_gradient_of_zero(units, tmp_path):
    source = export(masked("LSTM", units, 3), tmp_path / "in", "cpu")
    rnnrewrite.convert(source, tmp_path / "out", target="cpu", verify="off")
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    served = loaded.signatures["serving_default"]
    # A batch with rows leaves numbers in the memory that the next call gets.
    for batch in (2, 0) * 5:
        with tf.GradientTape() as tape:
            outputs = served(tf.constant(normal(batch, 4, 3)))
        gradients = tape.gradient(outputs, [each for each in served.variables if each.dtype.is_floating])
        assert outputs["y0"].shape == (batch, 4, units)
        assert [np.any(tf.convert_to_tensor(each)) for each in gradients] == [batch > 0] * 3


@pytest.fixture(scope="module")
def in_blocks(tmp_path_factory):
    model, folder = masked("GRU", 5, 3), tmp_path_factory.mktemp("blocks")
    return model, rnnrewrite.convert(export(model, folder / "in", "cpu"), folder / "out", target="cpu").output


@pytest.mark.parametrize("steps", [3, BLOCK, 2 * BLOCK + 5])
def test_loops_over_blocks_of_steps_compile_under_xla(in_blocks, steps):
    model, path = in_blocks
    x, loaded = tf.constant(normal(2, steps, 3)), tf.saved_model.load(str(path))
    got = tf.function(loaded.serve, jit_compile=True)(x)
    assert_outputs({name: value.numpy() for name, value in got.items()}, model(x))


def test_a_model_that_only_xla_may_run_still_runs_when_tuned_for_cpu(tmp_path):
    model, x = masked("LSTM", 5, 3), normal(2, 4, 3)
    variables = [each.value for each in model.variables]
    source = save_function(
        tmp_path / "in", tf.function(model, jit_compile=True), variables, x=[None, None, 3]
    )
    rnnrewrite.convert(source, tmp_path / "out", target="cpu", verify="off")
    assert_outputs(load(tmp_path / "out")(x=x), model(x))


def test_loops_over_blocks_of_steps_are_lifted_again(in_blocks, tmp_path):
    done = rnnrewrite.convert(in_blocks[1], tmp_path / "out.onnx", verify="require")
    ops = [node.op_type for node in onnx.load(done.output).graph.node]
    assert (ops.count("GRU"), ops.count("Loop")) == (1, 0)


def test_a_sequence_too_short_for_a_block_gets_one_loop(tmp_path):
    source = export(masked("GRU", 5, 3, BLOCK - 1), tmp_path / "in", "cpu")
    rnnrewrite.convert(source, tmp_path / "out", target="cpu", verify="off")
    loops = [sum(op.endswith("While") for op in ops_of(tmp_path / name)) for name in ("in", "out")]
    assert loops[0] == loops[1]


def test_one_step_a_call_gets_no_fused_kernel(tmp_path):
    source = export(masked("LSTM", 5, 3, 1), tmp_path / "in")
    done = rnnrewrite.convert(source, tmp_path / "out", target="cpu")
    assert "BlockLSTM" not in ops_of(tmp_path / "out")
    assert any("a loop of plain TensorFlow ops" in each.remedy for each in done.findings)
