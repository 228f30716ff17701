"""What each reader of ONNX is given. CUDA's and TensorRT's rules are from their source."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf

from fixtures.make import export, randomised
from rnnrewrite import RefusedError, convert
from tests.backends.op_cases import summed_in_a_loop
from tests.support import FIXTURES, assert_outputs, load, normal, ops_of, save_function


def recurrent_attributes(path):
    nodes = [node for node in onnx.load(path).graph.node if node.op_type in ("LSTM", "GRU", "RNN")]
    return {each.name for node in nodes for each in node.attribute}


@pytest.mark.parametrize("target", ["onnxruntime-cuda", "tensorrt"])
def test_nodes_for_a_gpu_have_nothing_that_sends_them_to_the_cpu(target, tmp_path):
    done = convert(FIXTURES / "cuda_bilstm", tmp_path / "out.onnx", target=target, verify="require")
    assert recurrent_attributes(done.output) == {"hidden_size"}
    assert (done.warnings, done.notes) == ((), ())


def test_cuda_warns_of_each_node_that_will_fall_back(tmp_path):
    x, layers = keras.Input([None, 2], name="x"), keras.layers
    body = [
        layers.GRU(2, reset_after=False, name="before"),
        layers.SimpleRNN(2, "relu", name="relu"),
        layers.GRU(3),
    ]
    source = export(keras.Model(x, [layer(x) for layer in body]), tmp_path / "in")
    done = convert(source, tmp_path / "out.onnx", target="onnxruntime-cuda", verify="off")
    assert sorted(warning.partition(":")[0] for warning in done.warnings) == ["before", "relu"]


def test_tensorrt_gets_no_affine_no_integer_sum_and_constant_kernels(tmp_path):
    x, mask = keras.Input([None, 4, 2], name="x"), keras.Input([None], dtype="bool", name="mask")
    frames = keras.layers.Reshape([-1, 8])(
        keras.layers.ConvLSTM1D(2, 3, padding="same", return_sequences=True)(x)
    )
    outputs = [keras.layers.SimpleRNN(3, None)(frames), keras.layers.GRU(2)(frames, mask=mask)]
    source = export(randomised(keras.Model([x, mask], outputs), scale=0.2), tmp_path / "in")
    done = convert(source, tmp_path / "out.onnx", target="tensorrt", verify="require")
    assert "RNN" not in ops_of(done.output)
    graph = onnx.shape_inference.infer_shapes(onnx.load(done.output)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    assert {types[node.output[0]] for node in graph.node if node.op_type == "ReduceSum"} == {
        onnx.TensorProto.FLOAT
    }
    bodies = [each.g for node in graph.node for each in node.attribute if each.g.node]
    constants = {tensor.name for each in (graph, *bodies) for tensor in each.initializer}
    kernels = [node.input[1] for body in bodies for node in body.node if node.op_type == "Conv"]
    assert kernels and constants.issuperset(kernels)


def test_tensorrt_warns_of_what_8_5_lacks(tmp_path):
    def doubled(x):
        return tf.math.is_inf(
            tf.while_loop(lambda y: tf.reduce_max(y) < 9, lambda y: [2 * tf.abs(y) + 1], [x])[0]
        )

    source = save_function(tmp_path / "in", doubled, x=[None])
    warnings = convert(source, tmp_path / "out.onnx", target="tensorrt", verify="off").warnings
    assert warnings == ("TensorRT 8.5 lacks the op IsInf",)


def test_a_loop_that_runs_to_the_length_of_its_list_gets_that_as_its_trip_count(tmp_path):
    source, x = save_function(tmp_path / "in", summed_in_a_loop, x=[None, 4]), normal(5, 4)
    done = convert(source, tmp_path / "out.onnx", target="tensorrt", verify="off")
    assert_outputs(load(done.output)(x=x), [x.cumsum(0)])


def test_tensorrt_refuses_a_loop_that_collects_without_a_trip_count(tmp_path):
    def halvings(x):
        def body(at, y, collected):
            return at + 1, y / 2, collected.write(at, y)

        start = 0, x, tf.TensorArray(tf.float32, 300, element_shape=[4])
        return tf.while_loop(lambda at, y, _: tf.reduce_max(y) > 1, body, start)[2].stack()

    source = save_function(tmp_path / "in", halvings, x=[4])
    with pytest.raises(RefusedError, match="no trip count"):
        convert(source, tmp_path / "out.onnx", target="tensorrt", verify="off")


def test_tensorrt_takes_a_symmetric_padding(tmp_path):
    source = save_function(tmp_path / "in", lambda x: tf.pad(x, [[3, 1], [0, 2]], "SYMMETRIC"), x=[None, 2])
    done, x = convert(source, tmp_path / "out.onnx", target="tensorrt"), normal(3, 2)
    assert_outputs(load(done.output)(x=x), [np.pad(x, [[3, 1], [0, 2]], "symmetric")])
