"""Results for microcontrollers, run on TFLite Micro itself and held against Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tflite_micro.python.tflite_micro.runtime import Interpreter

from fixtures.make import export, randomised
from rnnrewrite import InputError, RefusedError, convert
from tests.backends.op_trials import runner_of
from tests.support import FIXTURES, MASKS, normal, save_function
from tests.support.tflite import builtins, varying_tensors

layers = keras.layers
BODIES = {
    "stacked": lambda: [layers.LSTM(4, return_sequences=True), layers.LSTM(2, return_sequences=True)],
    "fused, then a loop": lambda: [layers.LSTM(4, return_sequences=True), layers.GRU(2)],
    "masked": lambda: [layers.Masking(), layers.Bidirectional(layers.GRU(4, return_sequences=True))],
    "last step": lambda: [layers.Masking(), layers.LSTM(4), layers.Dense(2, "softmax")],
}


@pytest.mark.parametrize("body", BODIES)
def test_it_runs_in_the_arena_and_with_the_ops_that_the_report_gives(body, tmp_path):
    frames = keras.Input([None, 3], name="frames")
    model = randomised(keras.Model(frames, keras.Sequential(BODIES[body]())(frames)))
    source, path = export(model, tmp_path / "in", "cpu"), tmp_path / "out.tflite"
    done = convert(source, path, target="litert-micro", input_shapes={"frames": (3, 5, 3)}, verify="require")
    *_, ops, arena = done.notes
    registered = {method.removeprefix("Add").upper() for method in ops.partition(": ")[2].split(", ")}
    assert registered == {name.replace("_", "") for name in builtins(path)} and not varying_tensors(path)

    size = int(arena.split()[3].replace(",", ""))
    interpreter = Interpreter.from_file(str(path), arena_size=size + 16384)
    x = normal(3, 5, 3) * np.float32(MASKS["holes"])[..., None]
    interpreter.set_input(x, 0)
    interpreter.invoke()
    np.testing.assert_allclose(interpreter.get_output(0), model(x), atol=1e-5)


def test_an_embedding_of_keras_3_runs_and_counts_a_negative_id_from_the_end(tmp_path):
    tokens, ids = keras.Input([4], dtype="int32", name="tokens"), np.int32([[3, -1, 0, 6]])
    model = randomised(keras.Model(tokens, layers.GRU(2)(layers.Embedding(7, 3, mask_zero=True)(tokens))))
    source, path = export(model, tmp_path / "in", "cpu"), tmp_path / "out.tflite"
    convert(source, path, target="litert-micro", input_shapes={"tokens": (1, 4)})
    (scores,) = runner_of(path, "litert-micro")({"tokens": ids}).values()
    np.testing.assert_allclose(scores, model(ids), atol=1e-5)


def test_counts_of_a_tile_may_be_computed_from_sizes(tmp_path):
    frames, x = keras.Input([None, 3], name="frames"), normal(2, 4, 3)
    code = layers.GRU(2)(layers.UpSampling1D(2)(frames))
    model, path = randomised(keras.Model(frames, layers.RepeatVector(3)(code))), tmp_path / "out.tflite"
    source = export(model, tmp_path / "in", "cpu")
    convert(source, path, target="litert-micro", input_shapes={"frames": x.shape}, verify="off")
    np.testing.assert_allclose(runner_of(path, "litert-micro")({"frames": x})["y0"], model(x), atol=1e-5)


def test_a_recurrent_layer_may_be_distributed_over_steps(tmp_path):
    frames, x = keras.Input([None, 3, 1], name="frames"), normal(2, 4, 3, 1)
    model = randomised(keras.Model(frames, layers.TimeDistributed(layers.GRU(2))(frames)))
    source, path = export(model, tmp_path / "in", "cpu"), tmp_path / "out.tflite"
    convert(source, path, target="litert-micro", input_shapes={"frames": x.shape}, verify="off")
    np.testing.assert_allclose(runner_of(path, "litert-micro")({"frames": x})["y0"], model(x), atol=1e-5)


def test_a_convolution_turns_no_infinity_into_a_number(tmp_path):
    frames, x = keras.Input([4, 3], name="frames"), normal(1, 4, 3)
    model = randomised(keras.Model(frames, layers.Conv1D(5, 2)(frames)))
    path = tmp_path / "out.tflite"
    convert(
        export(model, tmp_path / "in", "cpu"), path, target="litert-micro", input_shapes={"frames": x.shape}
    )
    x[0, 0, 0] = np.inf
    (scores,) = runner_of(path, "litert-micro")({"frames": x}).values()
    assert (np.isfinite(scores) == np.isfinite(model(x))).all()


def on_micro(function, folder, fixed, **specs):
    """Converts a function of open sizes at the `fixed` ones. Returns what runs the result."""
    path = folder / "out.tflite"
    source = save_function(folder / "in", function, **specs)
    convert(source, path, target="litert-micro", input_shapes=fixed, verify="off")
    run = runner_of(path, "litert-micro")
    return lambda **feed: [value for _, value in sorted(run(feed).items())]


def test_fixed_sizes_reach_into_a_loop_that_stays_one_and_out_of_it(tmp_path):
    weights = normal(3, 3)

    def twice_scanned(x):
        first = tf.scan(lambda state, row: tf.abs(state @ weights) - row, x, tf.ones_like(x[0]))
        return tf.scan(lambda state, row: tf.cos(state) * row, tf.tile(first, [1, 2, 1])[::-1])

    run, x = on_micro(twice_scanned, tmp_path, {"x": (5, 2, 3)}, x=[None, None, 3]), normal(5, 2, 3)
    np.testing.assert_allclose(run(x=x)[0], twice_scanned(x), atol=1e-5)


@pytest.mark.parametrize("steps", [2, 6])
def test_sizes_need_not_fit_a_branch_that_they_rule_out(steps, tmp_path):
    def four_steps(x):
        def padded():
            return tf.concat([x, tf.zeros([4 - tf.shape(x)[0], 3])], 0)

        return tf.cond(tf.shape(x)[0] < 4, padded, lambda: tf.scan(tf.add, x[:4]) + x[4])

    run, x = on_micro(four_steps, tmp_path, {"x": (steps, 3)}, x=[None, 3]), normal(steps, 3)
    np.testing.assert_allclose(run(x=x)[0], four_steps(tf.constant(x)), atol=1e-6)


def test_sizes_at_which_every_call_would_fail_are_refused(tmp_path):
    def with_positions(x):
        return x + tf.gather(normal(3, 2), tf.range(tf.shape(x)[0]))

    with pytest.raises(RefusedError, match="fails on any values at these sizes"):
        on_micro(with_positions, tmp_path, {"x": (5, 2)}, x=[None, 2])


def test_a_variable_that_changes_its_size_in_a_loop_is_not_taken_to_keep_it(tmp_path):
    def doubled(x, times):
        def step(at, rows):
            return at + 1, tf.concat([rows, rows], 0)

        shapes = tf.TensorShape([]), tf.TensorShape([None])
        return tf.shape(tf.while_loop(lambda at, _: at < times[0], step, (0, x), shapes)[1])

    with pytest.raises(RefusedError, match="needs fixed sizes"):
        on_micro(doubled, tmp_path, {"x": (2,)}, x=[None], times=np.int32([3]))


def either_length(x):
    return tf.cond(x[0] > 0, lambda: x[:2], lambda: x)


def swapped(x):
    shapes = tf.TensorShape([]), tf.TensorShape([None]), tf.TensorShape([None])
    return tf.while_loop(lambda at, *_: at < 3, lambda at, a, b: (at + 1, b, a), (0, x, x[:2]), shapes)[1]


@pytest.mark.parametrize("function", [either_length, swapped])
def test_any_result_of_a_branch_or_a_loop_must_have_one_size(function, tmp_path):
    with pytest.raises(RefusedError, match="needs fixed sizes"):
        on_micro(lambda x: tf.reduce_sum(function(x), 0), tmp_path, {"x": (5,)}, x=[None])


def test_integers_are_exact_or_the_call_fails(tmp_path):
    def on_integers(x):
        ranks = tf.one_hot(tf.cast(x[:, 0], tf.int64), 8)
        best = tf.cast(tf.argmax(x, 1), tf.int32)
        return [tf.transpose(x), tf.reduce_sum(x, 1), tf.reduce_max(x, 0), -x // 4, abs(x) % 5, ranks, best]

    x = np.int32([[7, -3, 2**23], [1, 9, -70_001]])
    run = on_micro(on_integers, tmp_path, None, x=x)
    for found, wanted in zip(run(x=x), on_integers(x), strict=True):
        np.testing.assert_array_equal(found, wanted)
    for rounded in ([1, 2**24 + 1, 0], [2**23 + 1, 2**23 + 2, 0]):
        with pytest.raises(RuntimeError):
            run(x=np.int32([rounded, [0, 0, 0]]))


def test_a_constant_that_a_float_would_round_is_refused(tmp_path):
    with pytest.raises(RefusedError, match=r"op GatherV2 .* a constant of 2\^24"):
        on_micro(lambda x: tf.gather([5, 2**30 + 1], x), tmp_path, None, x=np.int32([0, 1]))


def test_a_computed_index_picks_a_step_or_the_call_fails(tmp_path):
    x = normal(2, 5, 3)
    run = on_micro(lambda x, at: x[:, at[0]], tmp_path, None, x=x, at=np.int32([0]))
    for at in (3, -2):
        np.testing.assert_array_equal(run(x=x, at=np.int32([at]))[0], x[:, at])
    for at in (5, -6):
        with pytest.raises(RuntimeError):
            run(x=x, at=np.int32([at]))


def test_int64_is_refused_without_verification_too(tmp_path):
    with pytest.raises(RefusedError, match=r"op ADD .* on int64"):
        on_micro(lambda x: x + 1, tmp_path, None, x=np.int64([1, 2]))


def test_a_spectrum_of_an_infinite_sample_is_no_number(tmp_path):
    run, x = on_micro(lambda x: tf.abs(tf.signal.rfft(x)), tmp_path, None, x=[1, 6]), normal(1, 6)
    np.testing.assert_allclose(run(x=x)[0], np.abs(np.fft.rfft(x)), atol=1e-5)
    x[0, 1] = np.inf
    assert not np.isfinite(run(x=x)[0]).any()


@pytest.mark.parametrize("limit", [tf.reduce_max, tf.reduce_min], ids=["the longest row", "the shortest"])
def test_a_mask_whose_length_is_computed_gets_the_steps_of_its_layer(limit, tmp_path):
    layer, x = tf_keras.layers.RNN(tf_keras.layers.GRUCell(4, bias_initializer="uniform")), normal(2, 5, 3)
    layer.build(x.shape)
    source, path = tmp_path / "in", tmp_path / "out.tflite"

    def masked(x, lengths):
        return layer(x, mask=tf.sequence_mask(lengths, limit(lengths)))

    save_function(source, masked, layer.weights, x=[None, None, 3], lengths=tf.TensorSpec([None], tf.int32))
    convert(source, path, target="litert-micro", input_shapes={"x": x.shape, "lengths": (2,)}, verify="off")
    run, lengths = runner_of(path, "litert-micro"), np.int32([4, 2])
    wanted = layer(x, mask=tf.sequence_mask(np.minimum(lengths, limit(lengths)), 5))
    np.testing.assert_allclose(run({"x": x, "lengths": lengths})["y0"], wanted, atol=1e-5)
    with pytest.raises(RuntimeError):
        run({"x": x, "lengths": -lengths})


def test_the_sizes_of_a_tensorflow_1_graph_without_recorded_shapes_can_be_fixed(tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, None, 3], "x")
        tf.identity(tf.nn.bias_add(x, [1.0, 2, 3]), "y")
    (source := tmp_path / "in.pb").write_bytes(graph.as_graph_def().SerializeToString())
    convert(source, path := tmp_path / "out.tflite", target="litert-micro", input_shapes={"x": (1, 2, 3)})
    x = normal(1, 2, 3)
    np.testing.assert_allclose(runner_of(path, "litert-micro")({"x": x})["y"], x + np.float32([1, 2, 3]))


def test_sizes_must_be_fixed(tmp_path):
    with pytest.raises(InputError, match="--input-shape frames=SIZE,SIZE,3"):
        convert(FIXTURES / "rocm_gru", tmp_path / "out.tflite", target="litert-micro")


def test_an_op_that_only_litert_has_is_refused(tmp_path):
    source = save_function(tmp_path / "in", lambda x: tf.reverse_sequence(x, [3], 1), x=[1, 5])
    with pytest.raises(RefusedError, match="no kernel for op REVERSE_SEQUENCE"):
        convert(source, tmp_path / "out.tflite", target="litert-micro")


def test_signs_and_whole_powers_need_no_kernel_of_their_own(tmp_path):
    def function(x):
        return [tf.sign(x), x**3, x**-2, tf.pow(x[:1], [4.0, 4.0]), tf.sign(tf.cast(x[:3], tf.int32)) ** 2]

    x = np.float32([-2.5, 0.5, 3, np.nan])
    source = save_function(tmp_path / "in", function, x=[4])
    done = convert(source, tmp_path / "out.tflite", target="litert-micro", verify="off")
    got = runner_of(done.output, "litert-micro")({"x": x})
    for at, expected in enumerate([np.sign(x), x**3, x**-2, np.full(2, 2.5**4), [1, 0, 1]]):
        np.testing.assert_allclose(got[f"y{at}"], expected, rtol=1e-6)


def test_an_exponent_may_be_a_weight(tmp_path):
    exponent, x = tf.Variable(2.0), normal(2, 4)
    source = save_function(tmp_path / "in", lambda x: x**exponent, [exponent], x=[2, 4])
    done = convert(source, tmp_path / "out.tflite", target="litert-micro", verify="off")
    np.testing.assert_allclose(runner_of(done.output, "litert-micro")({"x": x})["y0"], x * x, rtol=1e-6)
