import math

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf

import rnnrewrite
from fixtures.make import export, randomised
from rnnrewrite.backends.onnx.dialect import TENSORRT
from rnnrewrite.verification.reference.cudnn import Cudnn
from tests.support import (
    FIXTURES,
    MASKS,
    assert_outputs,
    contents,
    load,
    normal,
    ops_of,
    sample,
    save_function,
)
from tests.support.cudnn import BareOp


def attributes(node):
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


@pytest.mark.parametrize("opset", [None, 13, 18])
def test_a_masked_bidirectional_layer_is_two_nodes_with_constant_weights(opset, tmp_path):
    path = tmp_path / "out.onnx"
    rnnrewrite.convert(FIXTURES / "cuda_bilstm", path, opset=opset, verify="require")
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    nodes = [node for node in model.graph.node if node.op_type in ("LSTM", "Loop", "Scan", "If")]
    assert [node.op_type for node in nodes] == ["LSTM", "LSTM"]
    constants = {tensor.name for tensor in model.graph.initializer}
    assert all(constants.issuperset(node.input[1:4]) for node in nodes)
    assert model.opset_import[0].version == (opset or 15)
    (tokens,) = model.graph.input
    assert [bool(dim.dim_param) for dim in tokens.type.tensor_type.shape.dim] == [True, True]
    inputs, expected = sample("cuda_bilstm")
    assert_outputs(load(path)(**inputs), expected["y0"])


def test_a_bidirectional_layer_without_a_mask_is_one_node(tmp_path):
    frames, x = keras.Input([None, 2], name="frames"), normal(3, 5, 2)
    layer = keras.layers.Bidirectional(keras.layers.GRU(3, return_sequences=True, return_state=True))
    model, path = randomised(keras.Model(frames, layer(frames))), tmp_path / "out.onnx"
    rnnrewrite.convert(export(model, tmp_path / "in"), path, verify="off")
    (node,) = (node for node in onnx.load(path).graph.node if node.op_type == "GRU")
    assert attributes(node)["direction"] == b"bidirectional"
    assert_outputs(load(path)(frames=x), model(x))
    assert_outputs(load(path)(frames=x[:0]), [np.asarray(each)[:0] for each in model(x)])


def test_without_a_mask_there_is_no_mask_handling(tmp_path):
    rnnrewrite.convert(FIXTURES / "rocm_gru", tmp_path / "out.onnx", verify="require")
    ops = ops_of(tmp_path / "out.onnx")
    assert (ops.count("Gather"), ops.count("ScatterND")) == (0, 0)


def test_lengths_need_no_packing(tmp_path):
    rnnrewrite.convert(BareOp().save(tmp_path / "in"), tmp_path / "out.onnx", verify="require")
    assert "ScatterND" not in ops_of(tmp_path / "out.onnx")


def test_opposite_directions_stay_apart_if_one_starts_from_the_other(tmp_path):
    frames, x = keras.Input([None, 2], name="frames"), normal(3, 5, 2)
    model = randomised(
        keras.Model(
            frames,
            keras.layers.GRU(3, go_backwards=True)(frames, initial_state=[keras.layers.GRU(3)(frames)]),
        )
    )
    rnnrewrite.convert(export(model, tmp_path / "in"), tmp_path / "out.onnx", verify="require")
    assert ops_of(tmp_path / "out.onnx").count("GRU") == 2
    assert_outputs(load(tmp_path / "out.onnx")(frames=x), model(x))


@pytest.mark.parametrize("host", ["cuda", "cpu"])
def test_float16(host, tmp_path):
    frames, x = keras.Input([None, 2], name="frames"), normal(3, 5, 2)
    layer = keras.layers.LSTM(4, return_sequences=True, dtype="mixed_float16")
    model = randomised(keras.Model(frames, layer(frames)))
    rnnrewrite.convert(export(model, tmp_path / "in", host), tmp_path / "out.onnx", verify="require")
    got = load(tmp_path / "out.onnx")(frames=x)
    assert (got["y0"].dtype, ops_of(tmp_path / "out.onnx").count("LSTM")) == (np.float16, 1)
    assert_outputs(got, model(x), atol=5e-3)


def test_float64_keeps_its_precision_as_a_loop(tmp_path):
    bare = BareOp(Cudnn("gru"), dtype="float64")
    result = rnnrewrite.convert(bare.save(tmp_path / "in"), tmp_path / "out.onnx", verify="require")
    assert "no float64 kernel" in result.findings[0].remedy
    assert_outputs(load(tmp_path / "out.onnx")(**bare.feed), bare.expected(), atol=1e-9)


def test_strings_are_compared_as_strings(tmp_path):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["7", "b"], np.int64([5, 6])), -1)
    source = save_function(
        tmp_path / "in",
        lambda words: [table.lookup(words), words == "07", words != ""],
        [table],
        words=tf.TensorSpec([None, None], tf.string),
    )
    rnnrewrite.convert(source, tmp_path / "out.onnx", verify="require")
    got = load(tmp_path / "out.onnx")(words=np.array([["7", "07", "b", ""]], object))
    assert_outputs(got, [np.array([row]) for row in ([5, -1, 6, -1], [0, 1, 0, 0], [1, 1, 1, 0])])


@pytest.mark.parametrize("verify", ["auto", "off"])
def test_an_op_that_tf2onnx_lacks_is_refused_by_name(verify, tmp_path):
    source = save_function(tmp_path / "in", lambda x: tf.math.igamma(x, x, name="culprit"), x=[None])
    with pytest.raises(rnnrewrite.RefusedError, match="RR501 culprit uses Igamma"):
        rnnrewrite.convert(source, tmp_path / "out.onnx", verify=verify)
    assert not (tmp_path / "out.onnx").exists()


def test_weights_that_a_protobuf_cannot_hold_go_to_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("rnnrewrite.frozen.signature._PROTOBUF_BUDGET", 0)
    monkeypatch.setattr("rnnrewrite.graph.large._LEAST_BYTES", 100)
    inputs, expected = sample("cuda_bilstm")
    rnnrewrite.convert(FIXTURES / "cuda_bilstm", tmp_path / "out.onnx", verify="require")
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".data", ".onnx"]
    assert_outputs(load(tmp_path / "out.onnx")(**inputs), expected["y0"])
    with pytest.raises(rnnrewrite.RefusedError, match="more than 1 GiB of weights"):
        rnnrewrite.convert(FIXTURES / "cuda_bilstm", tmp_path / "out.pb")

    monkeypatch.undo()
    rnnrewrite.convert(FIXTURES / "cuda_bilstm", tmp_path / "out.onnx", force=True)
    assert list(contents(tmp_path)) == ["out.onnx"]


def test_input_shapes_can_be_fixed(tmp_path):
    inputs, expected = sample("rocm_gru")
    rnnrewrite.convert(
        FIXTURES / "rocm_gru", tmp_path / "out.onnx", input_shapes={"frames": [2, 6, 3]}, verify="require"
    )
    graph = onnx.load(tmp_path / "out.onnx").graph
    shapes = [
        [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in (*graph.input, *graph.output)
    ]
    assert shapes == [[2, 6, 3], [2, 6, 5]]
    assert_outputs(load(tmp_path / "out.onnx")(**inputs), expected["y0"])


@pytest.mark.parametrize(
    ("shapes", "message"), [({"frames": [2, 6, 4]}, "does not fit"), ({"x": [1]}, "inputs are frames")]
)
def test_a_shape_that_does_not_fit_is_an_error(shapes, message, tmp_path):
    with pytest.raises(rnnrewrite.InputError, match=message):
        rnnrewrite.convert(FIXTURES / "rocm_gru", tmp_path / "out.onnx", input_shapes=shapes)


def test_tensorrt_gets_only_what_its_parser_documents(tmp_path):
    frames, mask = keras.Input([None, 2], name="frames"), keras.Input([None], dtype="bool", name="mask")
    layers = [
        keras.layers.Bidirectional(keras.layers.LSTM(3, return_sequences=True)),
        keras.layers.GRU(4, recurrent_activation="hard_sigmoid", go_backwards=True, return_sequences=True),
        keras.layers.SimpleRNN(2),
    ]
    model = randomised(keras.Model([frames, mask], [layer(frames, mask=mask) for layer in layers]))
    rnnrewrite.convert(
        export(model, tmp_path / "in"), tmp_path / "out.onnx", target="tensorrt", verify="require"
    )

    written = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "out.onnx"))
    graph = written.graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    constants = {tensor.name for tensor in graph.initializer}
    assert {node.op_type for node in graph.node} <= TENSORRT.ops - {"Loop", "ReverseSequence"}
    for node in graph.node:
        if node.op_type in ("CumSum", "ConstantOfShape"):
            assert types[node.output[0]] == onnx.TensorProto.FLOAT
        axes_at = {"CumSum": 1, "Squeeze": 1, "Unsqueeze": 1, "Slice": 3}.get(node.op_type, len(node.input))
        assert set(node.input[axes_at : axes_at + 1]) <= constants
    recurrent = [node for node in graph.node if node.op_type in ("LSTM", "GRU", "RNN")]
    assert len(recurrent) == 4
    assert not any("layout" in attributes(node) for node in recurrent)
    # On a length of 0, TensorRT and onnxruntime would differ.
    assert not any(name for node in recurrent for name in node.input[4:5])


def test_tensorrt_is_refused_an_op_that_it_does_not_document(tmp_path):
    source = save_function(tmp_path / "in", lambda x: tf.pad(x, [[1, tf.size(x)]], "SYMMETRIC"), x=[None])
    with pytest.raises(rnnrewrite.RefusedError, match="TensorRT does not document op Compress"):
        rnnrewrite.convert(source, tmp_path / "out.onnx", target="tensorrt")


@pytest.mark.parametrize(("output", "target"), [("out.onnx", None), ("out", "portable"), ("out", "cpu")])
def test_what_lies_under_the_mask_never_reaches_an_output(output, target, tmp_path):
    frames, mask = keras.Input([None, 2], name="frames"), keras.Input([None], dtype="bool", name="mask")
    layer = keras.layers.Bidirectional(keras.layers.LSTM(3, return_sequences=True, return_state=True))
    model = randomised(keras.Model([frames, mask], layer(frames, mask=mask)))
    rnnrewrite.convert(export(model, tmp_path / "in"), tmp_path / output, target=target, verify="off")
    x, valid = normal(3, 5, 2), np.array(MASKS["empty row"], bool)
    poisoned = np.where(valid[..., None], x, np.float32("nan"))
    assert_outputs(load(tmp_path / output)(frames=poisoned, mask=valid), model([x, valid]))


def test_bfloat16_computes_in_float32(tmp_path):
    frames, x = keras.Input([None, 2], name="frames"), normal(3, 5, 2)
    y = keras.layers.Dense(2, dtype="mixed_bfloat16")(keras.layers.GRU(4, dtype="mixed_bfloat16")(frames))
    model = randomised(keras.Model(frames, keras.ops.cast(y, "float32")))
    rnnrewrite.convert(export(model, tmp_path / "in"), tmp_path / "out.onnx", verify="require")
    assert_outputs(load(tmp_path / "out.onnx")(frames=x), model(x), atol=3e-2)


@pytest.mark.parametrize("name", ["erfc", "expm1"])
def test_the_functions_that_gelu_and_celu_are_made_of(name, tmp_path):
    source, x = save_function(tmp_path / "in", getattr(tf.math, name), x=[None]), normal(9, scale=2)
    got = load(rnnrewrite.convert(source, tmp_path / "out.onnx").output)(x=x)
    assert_outputs(got, np.float32([getattr(math, name)(value) for value in x]))


@pytest.mark.parametrize(
    ("reduce", "exact", "beyond"),
    [
        (tf.reduce_sum, np.int32([2**30, -7, 2**29 + 1]), np.int32([2**31 - 1, 5, 0])),
        (tf.reduce_prod, np.int32([30_001, -30_003, 1]), np.int32([70_001, 70_003, 1])),
        (tf.reduce_mean, np.int64([2**50 + 1, 2, 3]), np.int64([2**60 + 1, 2, 3])),
    ],
    ids=["a sum that wraps", "a product that wraps", "a mean that float64 rounds"],
)
def test_a_reduction_of_integers_is_exact_or_the_call_fails(reduce, exact, beyond, tmp_path):
    rnnrewrite.convert(save_function(tmp_path / "in", reduce, x=exact), tmp_path / "out.onnx", verify="off")
    run = load(tmp_path / "out.onnx")
    assert run(x=exact)["y0"] == reduce(exact).numpy()
    with pytest.raises(Exception, match="out of data bounds"):
        run(x=beyond)
