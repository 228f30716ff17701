"""`convert` and `check` on model objects, which must come out of it as they went in."""

import keras
import numpy as np
import pytest
import tf_keras

from rnnrewrite import InputError, MismatchError, check, convert
from tests.keras.models import FRAMES, TOKENS, answers, assert_same, randomised, stock, unportable_ops
from tests.keras.test_training import both_generations, subclassed
from tests.support import load


@both_generations
def test_a_subclassed_model(k, tmp_path):
    model = subclassed(k)
    done = convert(model, tmp_path / "out.onnx", verify="require")
    longer = np.tile(TOKENS[:3], 2)
    assert_same(load(done.output)(input=longer).values(), answers(model, longer))
    assert "CudnnRNNV3" in unportable_ops(model, TOKENS)
    assert {finding.code for finding in check(model, target="litert").findings} == {"RR301"}


class Scaling(keras.layers.Layer):
    def call(self, x):
        return 3 * x


def test_a_stateful_model_with_code_keeps_its_state(tmp_path):
    offset = np.float32([1, 2])
    body = [
        keras.Input((5, 3), 4, name="x"),
        Scaling(),
        keras.layers.GRU(2, stateful=True),
        keras.layers.Lambda(lambda y: y + offset),
    ]
    model = randomised(keras.Sequential(body))
    model(FRAMES)
    state = body[2].states[0].numpy()
    done = convert(model, tmp_path / "out.tflite", verify="require")
    np.testing.assert_array_equal(body[2].states[0].numpy(), state)
    assert_same(
        [load(done.output)(x=FRAMES, state_in_0=state)[done.signatures[0].outputs[0].name]],
        answers(model, FRAMES),
    )


@pytest.mark.parametrize(
    ("k", "output"), [(keras, "out.keras"), (tf_keras, "out.h5")], ids=["keras3", "keras2"]
)
def test_to_a_keras_file(k, output, tmp_path):
    model = randomised(k.Sequential([k.Input((None, 3)), k.layers.LSTM(2, name="lstm")]))
    assert [(each.code, each.layer) for each in check(model).findings] == [("RR105", "lstm")]
    done = convert(model, tmp_path / output, verify="require")
    assert_same(answers(stock(done.output), FRAMES), answers(model, FRAMES))


def test_the_object_itself_is_the_reference(tmp_path):
    import tensorflow as tf

    body = [
        keras.Input((None, 3)),
        keras.layers.GRU(2),
        keras.layers.Lambda(lambda y: y + float(tf.executing_eagerly())),
    ]
    with pytest.raises(MismatchError, match="as recorded"):
        convert(keras.Sequential(body), tmp_path / "out")


@pytest.mark.parametrize(("model", "message"), [(keras.Sequential(), "has not been built"), (42, "not int")])
def test_what_is_no_model(model, message, tmp_path):
    with pytest.raises(InputError, match=message):
        convert(model, tmp_path / "out")
