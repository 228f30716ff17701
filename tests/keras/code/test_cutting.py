"""--inputs and --outputs. Keras's own cut of the live model gives the answers."""

import keras
import pytest
import tensorflow as tf
import tf_keras

import rnnrewrite
from rnnrewrite.keras.code.needs import missing_code
from rnnrewrite.keras.read.opening import read
from rnnrewrite.options import ReadOptions
from tests.keras.code.support import as_onnx
from tests.keras.models import FRAMES, SUFFIX, answers, assert_same, randomised, saved, stock

K = tf_keras.backend


def ctc_model(k):
    """Has a front end and a head whose code cannot be read."""
    layers = k.layers
    audio = k.Input((5, 3), name="audio")
    labels, frames, letters = (
        k.Input((size,), name=name) for name, size in [("labels", None), ("frames", 1), ("letters", 1)]
    )
    features = layers.Lambda(lambda x: tf.random.shuffle(x), name="features")(audio)
    steps = layers.SimpleRNN(4, return_sequences=True, name="rnn")(layers.Dropout(0.1)(features))
    softmax = layers.Dense(3, activation="softmax", name="softmax")(steps)
    halved = layers.Lambda(lambda n: n / 2, name="halved")(frames)
    loss = layers.Lambda(lambda a: K.ctc_batch_cost(*a), output_shape=(1,), name="ctc")
    model = randomised(k.Model([audio, labels, frames, letters], loss([labels, softmax, halved, letters])))
    return model, k.Model(features, softmax)


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
def test_the_flags_of_a_refusal_give_the_prediction_model(k, tmp_path):
    whole, middle = ctc_model(k)
    source, expected = saved(whole, tmp_path), answers(middle, FRAMES)
    assert {need.layer for need in missing_code(read(source))} == {"features", "ctc"}
    with pytest.raises(rnnrewrite.RefusedError, match="cut it off with --inputs features --outputs softmax,"):
        rnnrewrite.convert(source, tmp_path / "out.onnx")
    ends = {"inputs": ["features"], "outputs": ["softmax"]}
    assert_same(as_onnx(source, tmp_path, FRAMES, **ends)[1], expected)
    other = tmp_path / f"out{SUFFIX[keras if k is tf_keras else tf_keras]}"
    result = stock(rnnrewrite.convert(source, other, verify="off", **ends).output)
    assert_same(answers(result, FRAMES), expected)
    assert (result.layers[0].name, result.output_names) == ("features", ["softmax"])


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    layers = tf_keras.layers
    tokens, spare = tf_keras.Input((5,), name="tokens"), tf_keras.Input((2,), name="spare")
    inner = tf_keras.Sequential([layers.Embedding(9, 3, mask_zero=True, name="embed"), layers.Dense(3)])
    _, _, cell = layers.LSTM(2, return_state=True, name="lstm")(inner(tokens))
    twice = layers.Dense(2, name="twice")
    model = randomised(tf_keras.Model([tokens, spare], twice(twice(cell))))
    return model, saved(model, tmp_path_factory.mktemp("nested"))


def test_a_cut_reaches_into_a_nested_model_and_to_a_later_output(nested, tmp_path):
    model, source = nested
    result = rnnrewrite.convert(
        source, tmp_path / "out.h5", inputs=["embed"], outputs=["lstm:2"], verify="off"
    )
    expected = model.get_layer("lstm")(model.layers[1].layers[1](FRAMES))[2]
    assert_same(answers(loaded := stock(result.output), FRAMES), [expected])
    assert loaded.input_shape == (None, 5, 3)
    assert any("a mask travelled with the output of 'embed'" in warning for warning in result.warnings)


def test_an_input_that_no_output_depends_on_is_reported(nested):
    assert read(nested[1]).notes == ["no output depends on the input 'spare'"]


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ({"outputs": ("lstn",)}, "no layer 'lstn' to cut at. It has 'lstm'"),
        ({"outputs": ("lstm:3",)}, "has no output 3"),
        ({"outputs": ("tokens",)}, "leaves no layer"),
        ({"inputs": ("twice",)}, "called 2 times"),
        ({"inputs": ("spare",)}, "no output depends on 'spare'"),
    ],
)
def test_a_cut_that_makes_no_sense_is_named(nested, ends, message):
    with pytest.raises(rnnrewrite.InputError, match=message):
        read(nested[1], ReadOptions(**ends))
