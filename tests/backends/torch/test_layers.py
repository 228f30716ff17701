"""Each layer and operation of the tables gives Keras's answers."""

import numpy as np
import pytest
import tensorflow as tf
import torch

import rnnrewrite
from tests.backends.torch.support import (
    VALID,
    assert_same_answers,
    frames,
    library,
    loaded,
    ported,
    randomised,
    saved,
)
from tests.support import FIXTURES, normal

BOTH = pytest.mark.parametrize("generation", [pytest.param(2, marks=pytest.mark.thorough), 3])


@BOTH
def test_recurrent_layers_give_the_answers_of_keras_under_every_mask(generation, tmp_path):
    keras = library(generation)
    L, steps = keras.layers, {"return_sequences": True}
    given, h, c = keras.Input((5, 3)), keras.Input((4,)), keras.Input((4,))
    x, mask = L.Masking()(given), keras.Input((5,), dtype="bool")
    outputs = [
        L.LSTM(2)(x),
        L.GRU(2, go_backwards=True, use_bias=False, **steps)(x),
        L.SimpleRNN(2, activation="relu", zero_output_for_mask=True)(x),
        L.LSTM(4, return_state=True, **steps)(given, initial_state=[h, c], mask=mask),
        L.GRU(4, return_state=True)(given, initial_state=h, mask=mask),
        L.GRU(4, reset_after=False, recurrent_activation="hard_sigmoid", **steps)(
            given, initial_state=h, mask=mask
        ),
        L.GRU(2, recurrent_dropout=0.3, dropout=0.2)(x),
        L.Bidirectional(L.LSTM(2, activation="softsign", return_state=True, **steps), merge_mode="ave")(x),
        L.Bidirectional(L.SimpleRNN(2, unroll=True, **steps), merge_mode=None)(x),
        L.Bidirectional(L.GRU(2))(given),
        L.RNN([L.LSTMCell(3), L.SimpleRNNCell(2, activation="elu")], return_state=True)(x),
    ]
    model = randomised(keras.Model([given, h, c, mask], tf.nest.flatten(outputs)))
    inputs = frames(3), normal(len(VALID), 4), normal(len(VALID), 4, seed=1), VALID
    assert_same_answers(ported(model, tmp_path), model, *inputs)


@BOTH
def test_convolutions_poolings_and_normalisations_give_the_answers_of_keras(generation, tmp_path):
    keras = library(generation)
    L, x, image = keras.layers, keras.Input((7, 4)), keras.Input((5, 6, 2))
    of_steps = [
        L.Conv1D(3, 4, padding="same", strides=2, activation="softmax"),
        L.Conv1D(4, 2, padding="causal", dilation_rate=2, activation=L.LeakyReLU(0.1)),
        L.SeparableConv1D(3, 3, padding="same", depth_multiplier=2),
        L.Conv1DTranspose(2, 2, strides=3, padding="same"),
        L.AveragePooling1D(3, 2, padding="same"),
        L.MaxPooling1D(2, padding="same"),
        L.MaxPooling1D(2, data_format="channels_first"),
        L.GlobalAveragePooling1D(keepdims=True),
        L.BatchNormalization(scale=False),
        L.LayerNormalization(axis=1),
        L.GroupNormalization(2),
        L.Normalization(mean=[1.0, 2.0, 3.0, 4.0], variance=[4.0, 3.0, 2.0, 1.0]),
        L.PReLU(),
        L.ReLU(max_value=1.0, negative_slope=0.1, threshold=0.2),
        L.Cropping1D((1, 2)),
    ]
    of_images = [
        L.Conv2D(3, (2, 3), strides=(2, 1), padding="same"),
        L.DepthwiseConv2D((3, 2), depth_multiplier=2),
        L.Conv2DTranspose(3, (5, 2), strides=2, padding="same"),
        L.ZeroPadding2D(((1, 0), (2, 3))),
        L.UpSampling2D((2, 3), interpolation="bilinear"),
        L.ConvLSTM1D(3, 2, padding="same", return_state=True),
        L.Bidirectional(L.ConvLSTM1D(2, 3, strides=2, return_sequences=True)),
        L.TimeDistributed(keras.Sequential([keras.Input((6, 2)), L.Conv1D(2, 3), L.GlobalMaxPooling1D()])),
    ]
    outputs = [[layer(x) for layer in of_steps], [layer(image) for layer in of_images]]
    model = randomised(keras.Model([x, image], tf.nest.flatten(outputs)))
    assert_same_answers(ported(model, tmp_path), model, normal(3, 7, 4), normal(3, 5, 6, 2))


@BOTH
def test_attention_and_merges_give_the_answers_of_keras_under_every_mask(generation, tmp_path):
    keras = library(generation)
    L, first, second = keras.layers, keras.Input((5, 3)), keras.Input((5, 3))

    def masked():
        return [L.Masking()(first), L.Masking()(second)]

    outputs = [
        L.Attention(use_scale=True, score_mode="concat")(masked(), return_attention_scores=True),
        L.AdditiveAttention()(masked(), use_causal_mask=True),
        L.MultiHeadAttention(2, 4, value_dim=3)(*masked()),
        L.MultiHeadAttention(2, 2, use_bias=False)(
            *masked(), use_causal_mask=True, return_attention_scores=True
        ),
        *(merge()(masked()) for merge in (L.Multiply, L.Maximum, L.Average, L.Subtract)),
        L.Dot((2, 1), normalize=True)([first, L.Permute((2, 1))(second)]),
        L.GlobalAveragePooling1D()(masked()[0]),
    ]
    model = randomised(keras.Model([first, second], tf.nest.flatten(outputs)))
    assert_same_answers(ported(model, tmp_path), model, frames(3), frames(3)[::-1].copy())


def test_operations_of_keras_3_give_its_answers(tmp_path):
    keras = library(3)
    ops, x = keras.ops, keras.Input((5, 4))
    ids = ops.argmax(x, axis=-1)
    outputs = [
        x[:, ::-2, 1:],
        x[:, 3:0:-1],
        x[..., None, -1],
        2.0 / (1 - ops.sigmoid(x)) ** 2,
        ops.where(x > 0, x, 0.5) * np.arange(4, dtype="float32"),
        ops.std(x, axis=(1, 2), keepdims=True) + ops.prod(x, axis=1, keepdims=True),
        ops.one_hot(ids - 1, 3),
        ops.take(x, np.array([[0, -1], [2, 1]]), axis=2),
        ops.einsum("bti,bsi->bts", x, ops.gelu(x)),
        ops.split(x, [1], axis=2),
        ops.pad(ops.tile(x, (1, 2, 1)), [[0, 0], [1, 2], [0, 3]]),
        ops.stack([ops.maximum(0.1, x), ops.cumsum(x, axis=1)], axis=1),
        ops.reshape(ops.transpose(x, (0, 2, 1)), (-1, 2, 10)),
    ]
    model = keras.Model(x, tf.nest.flatten(outputs))
    assert_same_answers(ported(model, tmp_path), model, normal(3, 5, 4))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "mask_of",
    [
        tf.sequence_mask,
        lambda lengths: tf.sequence_mask(lengths, tf.reduce_max(lengths)),
        lambda lengths: library(2).layers.Lambda(lambda n: tf.sequence_mask(n))(lengths),
    ],
    ids=["no length", "the longest", "in a Lambda"],
)
def test_a_mask_from_lengths_may_end_before_the_sequence(mask_of, tmp_path):
    keras = library(2)
    x, lengths = keras.Input((None, 3)), keras.Input((), dtype="int32")
    layer = keras.layers.Bidirectional(keras.layers.GRU(2))
    model = randomised(keras.Model([x, lengths], layer(x, mask=mask_of(lengths))))
    given, counts = normal(2, 6, 3), np.array([4, 2], "int32")
    got = ported(model, tmp_path, verify="require")(torch.from_numpy(given), torch.from_numpy(counts))
    np.testing.assert_allclose(got.detach(), model([given[:, :4], counts]), atol=1e-5)


@pytest.mark.thorough
def test_a_saved_model_that_fails_on_a_short_mask_is_compared_as_if_it_were_extended(tmp_path):
    keras = library(2)
    x, lengths = keras.Input((None, 3)), keras.Input((), dtype="int32")
    mask = tf.sequence_mask(lengths, tf.reduce_max(lengths))
    randomised(keras.Model([x, lengths], keras.layers.SimpleRNN(2)(x, mask=mask))).save(tmp_path / "in")
    for output in ("model.py", "model.h5"):
        done = rnnrewrite.convert(tmp_path / "in", tmp_path / output).verification
        assert done.status == "verified" and not any("short mask" in each for each in done.left_out)


@BOTH
@pytest.mark.thorough
def test_the_weights_of_a_custom_layer_become_parameters(generation, tmp_path):
    keras = library(generation)

    class Pooling(keras.layers.Layer):
        supports_masking = True

        def build(self, shape):
            self.context = self.add_weight(name="context", shape=(shape[-1], 1))
            self.norm, self.project = keras.layers.LayerNormalization(), keras.layers.Dense(shape[-1])
            self.norm.build(shape)
            self.project.build(shape)

        def call(self, x, mask=None):
            scores = tf.tensordot(self.project(self.norm(x)), self.context, 1)
            scores /= tf.sqrt(tf.cast(tf.shape(x)[1], x.dtype))
            weights = tf.exp(scores) * tf.cast(mask, x.dtype)[..., None]
            return tf.reduce_sum(x * weights, 1) / (tf.reduce_sum(weights, 1) + 1e-7)

        def compute_mask(self, inputs, mask=None):
            return None

    x = keras.Input((None, 3))
    model = randomised(keras.Model(x, Pooling(name="pool")(keras.layers.Masking()(x))))
    module = ported(model, tmp_path, custom_objects={"Pooling": Pooling}, verify="require")
    assert_same_answers(module, model, frames(3))
    assert sum(each.numel() for each in module.parameters()) == model.count_params()
    assert module.pool_context.requires_grad


@pytest.mark.parametrize(
    "name",
    [
        "cudnn-2.2.4",
        "hard_sigmoid-2.2.4",
        "padded-2.2.4",
        "nested-2.2.4",
        "fused-2.2.4-tf",
        "merged_masks-3.3.3",
    ],
)
def test_a_file_of_an_old_release_gives_the_answers_that_it_recorded(name, tmp_path):
    source = next(path for path in (FIXTURES / "keras").glob(f"{name}.*") if path.suffix != ".npz")
    rnnrewrite.convert(source, tmp_path / "model.py", verify="off")
    arrays = np.load(source.with_suffix(".npz"))
    inputs, expected = ([arrays[key] for key in arrays if side in key] for side in ("in", "out"))
    got = loaded(tmp_path / "model.py")(*map(torch.from_numpy, inputs))
    for mine, theirs in zip([got] if torch.is_tensor(got) else got, expected, strict=True):
        np.testing.assert_allclose(mine.detach(), theirs, atol=2e-5)


@pytest.mark.thorough
@BOTH
def test_dropout_that_is_always_on_is_verified_and_stays_random(generation, tmp_path):
    keras = library(generation)
    L, x = keras.layers, keras.Input((6, 3))
    y = L.SpatialDropout1D(0.2)(L.Conv1D(8, 2)(x), training=True)
    model = randomised(keras.Model(x, L.Dropout(0.4)(L.GRU(16)(y), training=True)))
    assert rnnrewrite.convert(saved(model, tmp_path), tmp_path / "m.py").verification.status == "verified"
    module, given = loaded(tmp_path / "m.py"), torch.from_numpy(normal(4, 6, 3))
    assert not torch.equal(module(given), module(given))


@pytest.mark.thorough
def test_keras_2_layers_may_lack_a_name_and_operations_may_take_sizes(tmp_path):
    keras = library(2)

    class Scale(keras.layers.Layer):
        def build(self, shape):
            self.factor = self.add_weight(name="factor", shape=shape[-1:])

        def call(self, x):
            return x * self.factor + 1

        def get_config(self):
            return {}

    x = keras.Input((None, 4))
    model = randomised(keras.Model(x, tf.reshape(Scale()(Scale()(x)), [tf.shape(x)[0], -1, 2])))
    assert_same_answers(ported(model, tmp_path, custom_objects={"Scale": Scale}), model, normal(3, 5, 4))
