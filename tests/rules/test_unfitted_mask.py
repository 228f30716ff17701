import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import rnnrewrite
from fixtures.make import export, randomised
from tests.support import assert_outputs, load, normal, ops_of, save_function

X = normal(3, 5, 2)


def codes(source, target="portable"):
    return [finding.code for finding in rnnrewrite.check(source, target=target).findings]


@pytest.mark.parametrize("output", ["out", "out.onnx"])
@pytest.mark.parametrize(
    ("library", "cell"),
    [pytest.param(tf_keras, "LSTM", marks=pytest.mark.thorough), (tf_keras, "SimpleRNN"), (keras, "GRU")],
)
def test_missing_steps_count_as_masked_and_extra_ones_are_cut(library, cell, output, tmp_path):
    layers = [
        getattr(library.layers, cell)(3, return_sequences=True),
        library.layers.Bidirectional(getattr(library.layers, cell)(4, return_sequences=True)),
    ]
    for layer in layers:
        layer(X)
        randomised(layer)

    def function(x, width):
        return [layer(x, mask=tf.sequence_mask(width, tf.reduce_max(width))) for layer in layers]

    variables = [getattr(each, "_value", each) for layer in layers for each in layer.variables]
    source = save_function(
        tmp_path / "in", function, variables, x=[None, None, 2], width=tf.TensorSpec([None], tf.int32)
    )
    # The loop that fails cancels the others, and either may report first.
    with pytest.raises((tf.errors.InvalidArgumentError, tf.errors.CancelledError)):
        load(source)(x=X, width=np.int32([4, 2, 1]))

    result = rnnrewrite.convert(source, tmp_path / output, verify="require")

    assert [finding.code for finding in result.findings].count("RR302") == 2
    run = load(tmp_path / output)
    for width in np.int32([[5, 2, 1], [4, 2, 1], [0, 0, 0], [8, 0, 3]]):
        assert_outputs(run(x=X, width=width), [layer(X, mask=tf.sequence_mask(width, 5)) for layer in layers])
    if output == "out":
        assert codes(tmp_path / output) == []
    else:
        assert "ScatterND" not in ops_of(tmp_path / output), "right padding needs no packing"


def test_a_sequence_mask_of_one_flag_for_each_step_is_not_taken_for_right_padding(tmp_path):
    layer, counts = (
        tf_keras.layers.SimpleRNN(3),
        np.int32([[0, 1, 0, 2, 1], [1, 0, 0, 0, 1], [0, 0, 1, 1, 0]]),
    )
    layer(X)
    randomised(layer)

    def function(x, counts):
        return layer(x, mask=tf.squeeze(tf.sequence_mask(counts, 1), 2))

    source = save_function(tmp_path / "in", function, layer.variables, x=X, counts=counts)
    rnnrewrite.convert(source, tmp_path / "out.onnx", verify="off")
    assert_outputs(load(tmp_path / "out.onnx")(x=X, counts=counts), [layer(X, mask=counts > 0)])


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_mask_from_the_sequences_own_input_is_no_finding(library, tmp_path):
    tokens = library.Input([None], dtype="int32", name="tokens")
    x = library.layers.SimpleRNN(3, return_sequences=True)(
        library.layers.Embedding(9, 2, mask_zero=True)(tokens)
    )
    model = library.Model(tokens, library.layers.SimpleRNN(2)(library.layers.Dense(4)(x)))
    assert codes(export(model, tmp_path / "in", "cpu")) == []


def test_a_sequence_mask_as_long_as_the_input_is_no_finding(tmp_path):
    layer = tf_keras.layers.SimpleRNN(3)
    layer(X)
    source = save_function(
        tmp_path / "in",
        lambda x, width: layer(x, mask=tf.sequence_mask(width, tf.shape(x)[1])),
        layer.variables,
        x=[None, None, 2],
        width=tf.TensorSpec([None], tf.int32),
    )
    assert codes(source) == []


@pytest.mark.parametrize(("steps", "expected"), [(None, ["RR302"]), (5, [])])
def test_a_mask_that_is_an_input_is_a_finding_on_every_target_unless_sizes_are_fixed(
    steps, expected, tmp_path
):
    frames, mask = keras.Input([steps, 2], name="frames"), keras.Input([steps], dtype="bool", name="mask")
    source = export(
        keras.Model([frames, mask], keras.layers.SimpleRNN(3)(frames, mask=mask)), tmp_path / "in"
    )
    for target in ("portable", "cpu", "rocm", "directml", "onnxruntime", "tensorrt", "litert"):
        assert [code for code in codes(source, target) if code != "RR301"] == expected


@pytest.mark.parametrize("source", ["in.keras", pytest.param("in", marks=pytest.mark.thorough)])
def test_a_long_mask_from_an_input_of_its_own_counts_from_the_first_step(source, tmp_path):
    frames, flags = keras.Input([None, 2], name="frames"), keras.Input([None], dtype="int32", name="flags")
    first = keras.layers.Bidirectional(keras.layers.GRU(3, return_sequences=True))
    second, source = keras.layers.SimpleRNN(4, go_backwards=True), tmp_path / source

    def stack(x, mask):
        return second(first(x, mask=mask), mask=mask)

    model = randomised(keras.Model([frames, flags], stack(frames, keras.ops.not_equal(flags, 0))))
    model.save(source) if source.suffix else export(model, source, "cpu")
    rnnrewrite.convert(source, tmp_path / "out.onnx")
    given = np.int32(np.arange(7) < [[5], [3], [1]])
    (got,) = load(tmp_path / "out.onnx")(frames=X, flags=given).values()
    np.testing.assert_allclose(got, stack(X, given[:, :5] > 0), atol=2e-5)


@pytest.mark.parametrize(
    "mask_of",
    [
        lambda ids: tf.cast(ids, tf.bool),
        lambda ids: tf.sequence_mask(tf.math.count_nonzero(ids, 1), tf.shape(ids)[1]),
    ],
    ids=["a cast", "lengths"],
)
def test_every_function_of_a_saved_model_keeps_its_answers_under_a_long_mask(mask_of, tmp_path):
    ids, layers = tf_keras.Input([None], dtype="int32", name="ids"), tf_keras.layers
    shorter = layers.Conv1D(3, 3)(layers.Embedding(9, 2)(ids))
    model = tf_keras.Model(ids, layers.SimpleRNN(4, go_backwards=True, name="y")(shorter, mask=mask_of(ids)))
    tf.saved_model.save(randomised(model), str(tmp_path / "in"))
    result = rnnrewrite.convert(tmp_path / "in", tmp_path / "out")
    assert "RR302" in [finding.code for finding in result.findings]
    given, loaded = (
        np.int32([[3, 1, 2, 4, 5, 0, 0], [1, 2, 3, 0, 0, 0, 0]]),
        tf.saved_model.load(result.output),
    )
    for got in (loaded(given), load(result.output)(ids=given)["y"]):
        np.testing.assert_allclose(got, model.predict(given, verbose=0), atol=2e-5)


def flags_from_before(library, shorten, steps=None):
    """Builds a model whose mask always has more steps than its sequence."""
    frames, layers = library.Input([steps, 2], name="frames"), library.layers
    mask = (keras.ops if library is keras else tf).greater(frames[:, :, 0], 0.0)
    both_ways = layers.Bidirectional(layers.GRU(3, return_sequences=True))
    return randomised(library.Model(frames, both_ways(shorten(frames), mask=mask)))


@pytest.mark.parametrize(
    ("library", "steps", "source", "output"),
    [
        (keras, None, "in.keras", "out.onnx"),
        (tf_keras, None, "in", "out"),
        pytest.param(keras, None, "in", "out.tflite", marks=pytest.mark.thorough),
        pytest.param(keras, 5, "in.keras", "out", marks=pytest.mark.thorough),
        pytest.param(tf_keras, 5, "in.h5", "out.onnx", marks=pytest.mark.thorough),
    ],
)
def test_flags_from_before_a_shortening_convolution_mean_what_they_do_in_keras(
    library, steps, source, output, tmp_path
):
    model, source = flags_from_before(library, library.layers.Conv1D(3, 3), steps), tmp_path / source
    model.save(source) if source.suffix else export(model, source, "cpu")
    rnnrewrite.convert(source, tmp_path / output)
    (got,) = load(tmp_path / output)(frames=X).values()
    np.testing.assert_allclose(got, model.predict(X, verbose=0), atol=2e-5)


def test_a_backward_layer_under_flags_that_are_too_long_for_an_unseen_reason_is_refused(tmp_path):
    source = export(flags_from_before(keras, keras.layers.Cropping1D([0, 2])), tmp_path / "in", "cpu")
    with pytest.raises(rnnrewrite.MismatchError):
        rnnrewrite.convert(source, tmp_path / "out.onnx")
