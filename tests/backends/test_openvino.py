"""The target `openvino` is verified on OpenVINO, which is imported so that it sends nothing."""

import os
import subprocess
import sys

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf

import rnnrewrite
from fixtures.make import export, randomised
from tests.backends.op_cases import CASES
from tests.backends.op_trials import convert_together, faults, runner_of
from tests.support import FIXTURES, MASKS, assert_outputs, normal, ops_of, save_function


def test_openvino_is_imported_without_its_telemetry(tmp_path):
    # The mock takes the place of the real package, so nothing is sent even if this test fails.
    (tmp_path / "openvino_telemetry.py").write_text("import os\nos._exit(3)\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    ours = "from rnnrewrite.backends.onnx.openvino import import_openvino; import_openvino().Core()"
    codes = [
        subprocess.run([sys.executable, "-c", program], env=environment).returncode
        for program in (ours, "import openvino")
    ]
    assert codes == [0, 3]


def test_a_result_for_openvino_is_verified_there(tmp_path):
    done = rnnrewrite.convert(FIXTURES / "cuda_bilstm", tmp_path / "out.onnx", target="openvino")
    assert done.verification.status == "verified"
    assert ops_of(done.output).count("LSTM") == 2


@pytest.mark.thorough
def test_without_openvino_its_target_is_not_verified_on_another_runtime(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(rnnrewrite.UnverifiedError, match="openvino extra"):
        rnnrewrite.convert(FIXTURES / "rocm_gru", tmp_path / "out.onnx", target="openvino")
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.thorough
def test_activations_that_openvino_lacks_stay_loops(tmp_path):
    frames, mask = keras.Input([None, 2], name="frames"), keras.Input([None], dtype="bool", name="mask")
    layers = [
        keras.layers.LSTM(3, recurrent_activation="hard_sigmoid", return_sequences=True),
        keras.layers.GRU(4, activation="softsign", go_backwards=True),
        keras.layers.SimpleRNN(2, activation=None),
    ]
    model = randomised(keras.Model([frames, mask], [layer(frames, mask=mask) for layer in layers]), scale=0.3)
    done = rnnrewrite.convert(export(model, tmp_path / "in", "cpu"), tmp_path / "out.onnx", target="openvino")
    assert ops_of(done.output).count("Loop") == 3
    x, valid = normal(3, 5, 2), np.array(MASKS["empty row"], bool)
    assert_outputs(runner_of(done.output, "openvino")({"frames": x, "mask": valid}), model([x, valid]))


def test_a_learned_initial_state_in_a_fixed_batch_is_right_on_openvino(tmp_path):
    layer, x, start = keras.layers.LSTM(4, return_sequences=True), normal(2, 6, 3), tf.Variable(normal(1, 4))
    randomised(keras.Sequential([keras.Input([6, 3]), layer]))

    def from_the_start(frames):
        state = tf.broadcast_to(tf.tanh(start), [2, 4])
        return layer(frames, initial_state=[state, state])

    tracked = [start, *(weight.value for weight in layer.weights)]
    source = save_function(tmp_path / "in", from_the_start, tracked, frames=[2, 6, 3])
    rnnrewrite.convert(source, tmp_path / "out.onnx", verify="off")
    assert_outputs(runner_of(tmp_path / "out.onnx", "openvino")({"frames": x}), [from_the_start(x)])
    graph = onnx.load(tmp_path / "out.onnx").graph
    sums = {node.output[0] for node in graph.node if node.op_type == "ReduceSum"}
    vectors = {tensor.name for tensor in graph.initializer if np.prod(tensor.dims) > 1}
    # What OpenVINO reads in place of such a vector differs from run to run, and is often harmless.
    assert not [node for node in graph.node if sums & set(node.input) and vectors & set(node.input)]


def test_a_failed_check_raises_on_openvino_even_if_all_outputs_are_integers(tmp_path):
    def doubled(ids):
        tf.debugging.assert_non_negative(ids)
        return ids * 2

    source = save_function(tmp_path / "in", doubled, ids=tf.TensorSpec([None], tf.int32))
    run = runner_of(rnnrewrite.convert(source, tmp_path / "out.onnx", target="openvino").output, "openvino")
    with pytest.raises(RuntimeError, match="non-existing"):
        run({"ids": np.int32([3, -1])})
    assert run({"ids": np.int32([3, 1])})["y0"].tolist() == [6, 2]


@pytest.mark.thorough
def test_the_ops_that_openvino_gets_wrong_at_their_edges_are_mended(tmp_path):
    names = "ClipByValue Exp Fill GatherV2 Greater GreaterEqual LogSoftmax Maximum Minimum Relu Relu6 Softmax"
    phrases = [
        "ArgMax along 0",
        "Cast to flags",
        "dense with relu",
        "Div of integers",
        "FloorMod of integers",
    ]
    cases = {name: CASES[name] for name in (*names.split(), *phrases)}
    run = convert_together(cases, "openvino", tmp_path)
    assert [fault for name, case in cases.items() for fault in faults(name, case, run, "openvino")] == []


@pytest.mark.parametrize(
    "function",
    [
        lambda seconds: seconds // 60 % 60,
        pytest.param(tf.reduce_sum, marks=pytest.mark.thorough),
        pytest.param(lambda seconds: tf.cast(seconds / 7, tf.int32), marks=pytest.mark.thorough),
    ],
    ids=["division", "sum", "by way of float64"],
)
def test_integers_that_openvino_would_round_make_the_call_fail(function, tmp_path):
    source = save_function(tmp_path / "in", function, seconds=tf.TensorSpec([None], tf.int32))
    rnnrewrite.convert(source, tmp_path / "out.onnx", target="openvino", verify="off")
    run, small = runner_of(tmp_path / "out.onnx", "openvino"), np.int32([86_399, 7_260])
    assert run({"seconds": small})["y0"].tolist() == function(tf.constant(small)).numpy().tolist()
    with pytest.raises(RuntimeError, match="non-existing"):
        run({"seconds": np.int32([1_798_761_599, 1])})


def test_check_foretells_that_an_op_which_is_inexact_on_openvino_is_refused(tmp_path):
    source = save_function(tmp_path / "in", lambda x: tf.math.top_k(x, 2).indices, x=[None, 4])
    assert [finding.code for finding in rnnrewrite.check(source, target="openvino").findings] == ["RR501"]
    with pytest.raises(rnnrewrite.RefusedError, match="TopKV2"):
        rnnrewrite.convert(source, tmp_path / "out.onnx", target="openvino", verify="off")


def test_slices_of_two_open_axes_compile(tmp_path):
    def differences(x):
        return (x[1:, :, None] - x[:-1, :, None]) * tf.range(7.0)

    source, path, x = (
        save_function(tmp_path / "in", differences, x=[None, None]),
        tmp_path / "out.onnx",
        normal(4, 3),
    )
    rnnrewrite.convert(source, path, target="openvino", verify="off")
    np.testing.assert_allclose(runner_of(path, "openvino")({"x": x})["y0"], differences(x), atol=1e-6)


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_a_backward_slice_that_stops_beyond_the_end_is_empty(target, tmp_path):
    source = save_function(tmp_path / "in", lambda x: x[1:, : 2 * 10**9 : -1], x=[None, None])
    rnnrewrite.convert(source, path := tmp_path / "out.onnx", target=target, verify="off")
    x = normal(4, 3)
    assert runner_of(path, target)({"x": x})["y0"].shape == x[1:, : 2 * 10**9 : -1].shape
