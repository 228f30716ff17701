"""The fixtures' expected outputs come from TensorFlow 1.15's cuDNN-compatible cells."""

import logging
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from google.protobuf import text_format
from tensorflow.python.platform import tf_logging

import rnnrewrite
from fixtures.make import randomised
from rnnrewrite.verification.reference.cudnn import Cudnn
from tests.support import FIXTURES, assert_outputs, load, normal, ops_of, sample
from tests.support.cudnn import UNITS, BareOp

v1 = tf.compat.v1


def run_frozen(path, fetch, **feed):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(v1.GraphDef.FromString(path.read_bytes()), name="")
        return session.run(fetch, {f"{name}:0": value for name, value in feed.items()})


def answer(path, **feed):
    return run_frozen(path, "y:0", **feed) if path.suffix == ".pb" else load(path)(**feed)["y"]


@pytest.mark.parametrize("output", ["out", "out.onnx", "out.pb"])
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("bilstm", {}),
        ("gru.ckpt", {"outputs": ["y:0"]}),
        ("gru.ckpt.meta", {"inputs": "frames,lengths:0", "outputs": "y"}),
    ],
)
def test_contrib_models_convert_from_canonical_weights(source, options, output, tmp_path):
    inputs, expected = sample("tf1/" + source.split(".")[0])
    result = rnnrewrite.convert(FIXTURES / "tf1" / source, tmp_path / output, verify="require", **options)
    np.testing.assert_allclose(answer(tmp_path / output, **inputs), expected["y"], atol=1e-5)
    assert any("dropout was switched off" in warning for warning in result.warnings) == ("gru" in source)


def test_a_saved_model_keeps_its_tensor_names_its_initialiser_and_its_saver(tmp_path):
    inputs, expected = sample("tf1/bilstm")
    rnnrewrite.convert(FIXTURES / "tf1/bilstm", tmp_path / "out", verify="off")
    assert not [op for op in ops_of(tmp_path / "out") if op.startswith("Cudnn")]
    feed = {f"{name}:0": value for name, value in inputs.items()}
    with tf.Graph().as_default(), v1.Session() as session:
        saver = v1.saved_model.load(session, ["serve"], str(tmp_path / "out")).saver_def
        path = {saver.filename_tensor_name: str(tmp_path / "again")}
        session.run(saver.save_tensor_name, path)
        session.run(v1.global_variables_initializer())
        assert np.abs(session.run("encoder/CudnnRNNV3:0", feed) - expected["y"]).max() > 0.01
        session.run(saver.restore_op_name, path)
        np.testing.assert_allclose(session.run("encoder/CudnnRNNV3:0", feed), expected["y"], atol=1e-5)
    original, again = (
        tf.train.load_checkpoint(str(p))
        for p in (FIXTURES / "tf1/bilstm/variables/variables", tmp_path / "again")
    )
    for name in original.get_variable_to_shape_map():
        np.testing.assert_allclose(again.get_tensor(name), original.get_tensor(name), atol=1e-6)


@pytest.mark.parametrize("canonical_too", [False, True])
def test_opaque_weights_are_read_unless_canonical_ones_are_there(canonical_too, tmp_path):
    inputs, expected = sample("tf1/gru")
    saved = tf.train.load_checkpoint(str(FIXTURES / "tf1/gru.ckpt"))
    tensors = {name: saved.get_tensor(name) for name in saved.get_variable_to_shape_map() if canonical_too}
    tensors["encoder/opaque_kernel"] = params = normal(330, scale=0.4)
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "m"),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(tensors.values()),
    )
    shutil.copy(FIXTURES / "tf1/gru.ckpt.meta", tmp_path / "m.meta")

    rnnrewrite.convert(tmp_path / "m", tmp_path / "out", outputs=["y"], verify="require")

    zeros = np.zeros((2, 3, 5))
    opaque, *_ = Cudnn("gru").run(
        inputs["frames"], zeros, zeros, params, np.arange(6) < inputs["lengths"][:, None]
    )
    np.testing.assert_allclose(
        answer(tmp_path / "out", **inputs), expected["y"] if canonical_too else opaque, atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"pass --outputs. Candidates: y$"),
        ({"outputs": ["z"]}, r"--outputs names 'z'.*Candidates: .*\by\b"),
        ({"outputs": ["y"], "inputs": ["frames"]}, "also need lengths"),
        ({"outputs": ["y"], "inputs": ["x"]}, "Candidates: frames, lengths, labels"),
    ],
)
def test_unclear_endpoints_list_the_candidates(options, message, tmp_path):
    with pytest.raises(rnnrewrite.InputError, match=message):
        rnnrewrite.convert(FIXTURES / "tf1/gru.ckpt", tmp_path / "out", **options)


def test_check_needs_no_endpoints():
    findings = rnnrewrite.check(FIXTURES / "tf1/gru.ckpt.meta").findings
    assert [(finding.code, finding.fixable) for finding in findings] == [
        ("RR101", True),
        ("RR103", True),
        ("RR106", True),
    ]


def frozen(path, bare, build=None, text=False):
    with tf.Graph().as_default() as graph:
        bare.variable = tf.constant(bare.params)
        inputs = [v1.placeholder(spec.dtype, spec.shape, name) for name, spec in bare.specs.items()]
        tf.identity(build(*inputs) if build else bare(*inputs)[0], "y")
    graph_def = graph.as_graph_def()
    path.write_bytes(text_format.MessageToBytes(graph_def) if text else graph_def.SerializeToString())
    return path


@pytest.mark.parametrize(("text", "output"), [(False, "out.pb"), (True, "out"), (False, "out.onnx")])
def test_a_frozen_graphs_endpoints_are_inferred(text, output, tmp_path):
    bare = BareOp(Cudnn(direction="bidirectional"), "CudnnRNN", layers=2)
    rnnrewrite.convert(
        frozen(tmp_path / "graph.bin", bare, text=text),
        tmp_path / output,
        verify="require",
        gate_order="cudnn",
    )
    np.testing.assert_allclose(answer(tmp_path / output, **bare.feed), bare.expected()[0], atol=1e-5)


@pytest.mark.parametrize("output", ["out.pb", "out.onnx"])
def test_a_frozen_graph_can_be_cut_at_any_tensor(output, tmp_path):
    bare = BareOp(op="CudnnRNN")
    source = frozen(tmp_path / "in.pb", bare, lambda x, h, c: bare(tf.sin(x, "sine"), h, c)[0])
    rnnrewrite.convert(
        source,
        tmp_path / output,
        inputs="sine,h,c",
        outputs="y,CudnnRNN:1",
        verify="require",
        gate_order="cudnn",
    )
    feed = {"sine": bare.feed["x"], "h": bare.feed["h"], "c": bare.feed["c"]}
    got = (
        run_frozen(tmp_path / output, "CudnnRNN:1", **feed)
        if output == "out.pb"
        else load(tmp_path / output)(**feed)["CudnnRNN:1"]
    )
    np.testing.assert_allclose(got, bare.expected()[1], atol=1e-5)


def test_a_cudnn_op_inside_a_dataflow_loop_is_replaced(tmp_path):
    bare = BareOp(op="CudnnRNN", features=UNITS)

    def twice(x, h, c):
        return tf.while_loop(
            lambda index, _: index < 2, lambda index, y: (index + 1, bare(y, h, c)[0]), (0, x)
        )[1]

    v1.disable_control_flow_v2()
    try:
        source = frozen(tmp_path / "in.pb", bare, twice)
    finally:
        v1.enable_control_flow_v2()
    rnnrewrite.convert(source, tmp_path / "out.pb", outputs="y", verify="require", gate_order="cudnn")
    x, h, c = bare.feed.values()
    for _ in range(2):
        x = bare.cudnn.run(x, h, c, bare.params)[0]
    np.testing.assert_allclose(answer(tmp_path / "out.pb", **bare.feed), x, atol=1e-5)


def test_the_v2_params_ops_carry_a_projection(tmp_path):
    bare = BareOp(Cudnn(num_proj=3), layers=2)
    sizes = {"num_layers": 2, "num_units": UNITS, "input_size": 2, "num_proj": 3}
    original = bare.variable

    def round_trip(*inputs):
        weights, biases = tf.raw_ops.CudnnRNNParamsToCanonicalV2(
            **sizes, params=original, num_params_weights=18, num_params_biases=16
        )
        bare.variable = tf.raw_ops.CudnnRNNCanonicalToParamsV2(**sizes, weights=weights, biases=biases)
        output, bare.variable = bare(*inputs)[0], original
        return output, weights[8], tf.raw_ops.CudnnRNNParamsSize(**sizes, T=tf.float32, S=tf.int64)

    rnnrewrite.convert(bare.save(tmp_path / "in", round_trip), tmp_path / "out", verify="require")
    projection = bare.params[4 * UNITS * (2 + 3) :][: 3 * UNITS].reshape(3, UNITS)
    assert_outputs(
        load(tmp_path / "out")(**bare.feed), [bare.expected()[0], projection, np.array([bare.params.size])]
    )


def test_reference_variables_draw_no_advice_from_tensorflows_loader(tmp_path, caplog, monkeypatch):
    # It gives the advice only a few times in a process.
    monkeypatch.setattr(tf_logging, "_log_counter_per_token", {})
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 2], "x")
        y = x * v1.Variable([2.0, 3.0], use_resource=False)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "in"), {"x": x}, {"y": y})
    caplog.clear()
    assert rnnrewrite.convert(tmp_path / "in", tmp_path / "out").verification.status == "verified"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_updates_of_a_stateful_layer_survive_pruning(tmp_path):
    bare = BareOp(Cudnn("gru"), "CudnnRNN")
    with tf.Graph().as_default(), v1.Session() as session:
        bare.variable = v1.Variable(bare.params, name="gru/params", use_resource=False)
        state = v1.Variable(np.zeros((1, 3, UNITS), "float32"), name="gru/state", use_resource=False)
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver()
        saver.save(session, str(tmp_path / "model"))
        y, h = bare(v1.placeholder(tf.float32, [None, 3, 2], "x"), state, 0.0)
        tf.identity(y, "y"), v1.assign(state, h)
        saver.export_meta_graph(str(tmp_path / "model.meta"))

    result = rnnrewrite.convert(
        tmp_path / "model", tmp_path / "out.onnx", outputs="y", verify="require", gate_order="cudnn"
    )

    assert [(each.input, each.layer) for each in result.states] == [("state_in_0", "gru")]
    got = load(tmp_path / "out.onnx")(x=bare.feed["x"], state_in_0=bare.feed["h"])
    np.testing.assert_allclose(got["state_out_0"], bare.expected()[1], atol=1e-5)


@pytest.mark.parametrize("fed", [False, True])
def test_todays_dropout_is_switched_off_and_a_training_batch_norm_is_named(fed, tmp_path):
    bare = BareOp(op="CudnnRNN")

    def build(*inputs):
        y = v1.nn.dropout(
            bare(*inputs)[0], keep_prob=v1.placeholder(tf.float32, name="keep") if fed else 0.5, seed=1
        )
        tf.identity(
            v1.nn.fused_batch_norm(y[None], np.ones(UNITS, "f"), np.ones(UNITS, "f"))[0], "normalised"
        )
        return y

    source = frozen(tmp_path / "in.pb", bare, build)
    result = rnnrewrite.convert(
        source, tmp_path / "out.pb", outputs="y,normalised", verify="require", gate_order="cudnn"
    )
    np.testing.assert_allclose(answer(tmp_path / "out.pb", **bare.feed), bare.expected()[0], atol=1e-5)
    assert "switched off in dropout" in result.warnings[0]
    assert "each batch's own statistics" in result.warnings[1]


@pytest.mark.parametrize("lowered", [False, True])
def test_a_frozen_keras_loop_goes_to_onnx(lowered, tmp_path):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    layer, x = tf_keras.layers.SimpleRNN(3), normal(2, 5, 4)
    traced = tf.function(lambda x: tf.identity(layer(x), "y")).get_concrete_function(
        tf.TensorSpec([None, None, 4])
    )
    randomised(layer)
    graph_def = convert_variables_to_constants_v2(traced, lowered).graph.as_graph_def()
    (tmp_path / "in.pb").write_bytes(graph_def.SerializeToString())
    result = rnnrewrite.convert(tmp_path / "in.pb", tmp_path / "out.onnx", outputs="y", verify="require")
    assert [finding.remedy for finding in result.findings] == ["becomes ONNX's RNN op"]
    np.testing.assert_allclose(answer(tmp_path / "out.onnx", x=x), layer(x), atol=1e-5)


def test_an_old_placeholder_of_shape_nothing_has_the_rank_that_its_readers_need(tmp_path):
    table, ids = normal(7, 2), np.array([[1, 6, 0], [3, 3, 5]], np.int32)
    with tf.Graph().as_default() as graph:
        words, gain = v1.placeholder(tf.int32, None, "words"), v1.placeholder(tf.float32, [], "gain")
        tf.multiply(tf.transpose(tf.gather(table, words), [1, 0, 2]), gain, "y")
    graph_def = graph.as_graph_def()
    graph_def.versions.producer = 21
    graph_def.node[0].attr["shape"].shape.unknown_rank = False
    (tmp_path / "in.pb").write_bytes(graph_def.SerializeToString())
    rnnrewrite.convert(tmp_path / "in.pb", tmp_path / "out.onnx", verify="off")
    got = answer(tmp_path / "out.onnx", words=ids, gain=np.array(2, "float32"))
    np.testing.assert_allclose(got, 2 * table[ids.T])
