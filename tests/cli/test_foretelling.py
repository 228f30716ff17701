"""`check` finds nothing blocking exactly when `convert` succeeds, and says what `convert` will say.

A run takes every thirteenth pair of a fixture and a target. RNNREWRITE_FORETELL_EVERY=1 takes them all.
"""

import itertools
import os
import shlex

import keras
import pytest
import tensorflow as tf
import tf_keras

import rnnrewrite
from fixtures.make import export
from rnnrewrite.options import Format
from rnnrewrite.targets import TARGETS, target_named
from tests.keras.models import saved
from tests.support import FIXTURES, save_function
from tests.support.cli import run

EVERY = int(os.environ.get("RNNREWRITE_FORETELL_EVERY", "13"))
MODELS = ["cuda_bilstm", "rocm_gru", "keras2_twins", "tf1/bilstm"]
MODELS += [
    f"keras/{path.name}" for path in sorted(FIXTURES.glob("keras/*")) if path.suffix in (".h5", ".keras")
]
# Whether a model fits a microcontroller depends on sizes that `check` is not given.
SIZELESS = [target.name for target in TARGETS if target.name != "litert-micro"]


def foretold(model, target, folder):
    """Returns the codes that block."""
    blocking = [each.code for each in rnnrewrite.check(model, target=target).findings if each.blocking]
    formats = target_named(target).backend.formats
    format = Format.KERAS if model.is_file() and Format.KERAS in formats else formats[0]
    try:
        rnnrewrite.convert(model, folder / f"out{format.suffix}", target=target, verify="off")
    except rnnrewrite.RefusedError:
        assert blocking
    else:
        assert not blocking
    return blocking


@pytest.mark.parametrize(("name", "target"), list(itertools.product(MODELS, SIZELESS))[::EVERY])
def test_fixtures(name, target, tmp_path):
    foretold(FIXTURES / name, target, tmp_path)


class Doubling(keras.layers.Layer):
    def call(self, x):
        return 2 * x


def text(folder):
    words = keras.layers.TextVectorization(vocabulary=["a"])
    return saved(
        keras.Sequential([keras.Input([], dtype="string"), words, keras.layers.Embedding(3, 2)]), folder
    )


def in_float64():
    return keras.Sequential(
        [keras.Input([None, 2], dtype="float64", name="x"), keras.layers.GRU(2, dtype="float64")]
    )


def fixed_word(folder):
    return save_function(folder / "in", lambda word: word == "stop", word=tf.TensorSpec([None], tf.string))


def sums_by_id(folder):
    return save_function(folder / "in", lambda x: tf.math.unsorted_segment_sum(x, [1, 0, 1], 2), x=[3, 2])


def beam_search(folder):
    def decode(x):
        return tf.nn.ctc_beam_search_decoder(x, tf.fill(tf.shape(x)[1:2], tf.shape(x)[0]))[1]

    return save_function(folder / "in", decode, x=[None, None, 3])


def until_small(folder):
    def halve(at, x, seen):
        return at + 1, x / 2, seen.write(at, x)

    def halvings(x):
        seen = tf.TensorArray(tf.float32, 0, dynamic_size=True)
        return tf.while_loop(lambda _, x, __: x[0] > 1, halve, (0, x, seen), maximum_iterations=9)[2].stack()

    return save_function(folder / "in", halvings, x=[2])


def squeezed(folder):
    return save_function(folder / "in", tf.squeeze, x=[None, 3])


@pytest.mark.parametrize(
    ("make", "target", "code"),
    [
        (text, "onnxruntime", "RR501"),
        (beam_search, "litert", "RR501"),
        (fixed_word, "openvino", "RR501"),
        (sums_by_id, "tensorrt", "RR501"),
        (until_small, "tensorrt", "RR501"),
        (squeezed, "openvino", "RR501"),
        (lambda folder: saved(in_float64(), folder), "litert", "RR501"),
        (lambda folder: export(in_float64(), folder / "in"), "litert", "RR501"),
        (lambda folder: saved(keras.Sequential([keras.Input([2]), Doubling()]), folder), "tensorrt", "RR502"),
    ],
    ids="text, beams, strings, segments, a list, a rank, float64 file, float64 graph, a class".split(", "),
)
def test_what_a_backend_cannot_take(make, target, code, tmp_path):
    assert set(foretold(make(tmp_path), target, tmp_path)) == {code}


@pytest.mark.parametrize(
    ("head", "target", "codes"),
    [
        (keras.layers.Lambda(lambda x: tf.linalg.qr(x)[1], (2, 2)), "onnxruntime", {"RR501"}),
        (keras.layers.Lambda(lambda x: keras.ops.median(x, axis=1), (2,)), "litert", {"RR501"}),
        (lambda x: keras.ops.median(x, axis=1), "onnxruntime", set()),
        (lambda x: keras.ops.view(x, "int32"), "onnxruntime", {"RR501"}),
        (lambda x: keras.ops.top_k(x, 1)[0], "openvino", {"RR501"}),
        (lambda x: keras.ops.argmax(x, -1), "openvino", set()),
    ],
    ids=["qr in a Lambda", "median in a Lambda", "median where the format has it", "view", "top_k", "argmax"],
)
def test_an_op_is_foretold_for_the_format_that_lacks_it(head, target, codes, tmp_path):
    x = keras.Input([5, 3], name="x")
    model = keras.Model(x, head(keras.layers.LSTM(2, return_sequences=True)(x)))
    assert set(foretold(saved(model, tmp_path), target, tmp_path)) == codes


def test_a_rank_that_fixed_sizes_settle_is_no_fault(tmp_path):
    done = rnnrewrite.convert(
        squeezed(tmp_path), tmp_path / "o.onnx", target="openvino", input_shapes={"x": (1, 3)}
    )
    assert done.signatures[0].outputs[0].shape == (3,)


@pytest.mark.parametrize(
    ("function", "codes"),
    [
        (tf.math.atan, ["RR501"]),
        (tf.reduce_prod, ["RR501"]),
        (lambda x: x**1.5, ["RR501"]),
        (tf.linalg.diag, ["RR501"]),
        (lambda x: tf.tensor_scatter_nd_add(x, [[0]], x), ["RR501"]),
        (lambda x: tf.argmax(x, 1), ["RR501"]),
        (lambda x: tf.size(tf.where(x > 0)), ["RR501"]),
        (lambda x: tf.cast(tf.argmax(x, 1), tf.int32), []),
        (lambda x: x * tf.cast(tf.shape(x * x, tf.int64)[1], tf.float32), []),
    ],
    ids=[
        *("atan", "product", "power", "diagonal", "scatter"),
        *("int64", "a size from values", "int64 in passing", "a size in int64"),
    ],
)
def test_what_a_microcontroller_lacks_at_any_size_is_foretold(function, codes, tmp_path):
    assert foretold(save_function(tmp_path / "in", function, x=[1, 3]), "litert-micro", tmp_path) == codes


@pytest.mark.parametrize("keys", [["a", "b"], [7, 9]], ids=["words", "integers"])
def test_a_tokenizer_is_advised_only_for_a_table_of_words(keys, tmp_path):
    is_text = isinstance(keys[0], str)
    lookup = (tf_keras.layers.StringLookup if is_text else tf_keras.layers.IntegerLookup)(vocabulary=keys)
    x = tf_keras.Input([2], dtype="string" if is_text else "int64", name="x")
    tf_keras.Model(x, tf_keras.layers.Embedding(3, 2)(lookup(x))).save(tmp_path / "in")
    findings = rnnrewrite.check(tmp_path / "in", target="litert-micro").findings
    (finding,) = (each for each in findings if "LookupTableFindV2" in each.problem)
    assert ("--tokenizer" in finding.remedy) == is_text


def test_a_microcontroller_has_no_list_that_grows(tmp_path):
    assert foretold(until_small(tmp_path), "litert-micro", tmp_path) == ["RR501"]


def test_a_list_that_may_grow_but_is_long_enough_suits_tensorrt(tmp_path):
    def cosines(x):
        def step(at, rows):
            return at + 1, rows.write(at, tf.cos(x[at]))

        steps = tf.shape(x)[0]
        rows = tf.TensorArray(tf.float32, steps, dynamic_size=True)
        return tf.while_loop(lambda at, _: at < steps, step, (0, rows))[1].stack()

    assert not foretold(save_function(tmp_path / "in", cosines, x=[None, 2]), "tensorrt", tmp_path)


def with_a_head_of_svd():
    x = keras.Input([5, 3], name="x")
    return keras.Model(x, keras.ops.svd(keras.layers.LSTM(2, return_sequences=True)(x), compute_uv=False))


def with_hashing_in_front():
    ids = keras.Input([5], dtype="int64", name="x")
    return keras.Model(ids, keras.layers.GRU(2)(keras.layers.Embedding(4, 3)(keras.layers.Hashing(4)(ids))))


def exported(model, folder):
    return export(model, folder / "in")


@pytest.mark.parametrize(
    ("make", "save", "op"),
    [
        (with_a_head_of_svd, saved, "Svd"),
        pytest.param(with_a_head_of_svd, exported, "Svd", marks=pytest.mark.thorough),
        pytest.param(with_hashing_in_front, saved, "String", marks=pytest.mark.thorough),
        (with_hashing_in_front, exported, "String"),
    ],
    ids=["a head in a file", "a head in a graph", "a front end in a file", "a front end in a graph"],
)
def test_an_uncommon_op_is_foretold_and_the_advised_cut_converts(make, save, op, tmp_path):
    source = save(make(), tmp_path)
    assert set(foretold(source, "onnxruntime", tmp_path)) == {"RR501"}
    refusal = run("convert", source, "-o", tmp_path / "out.onnx").stderr
    problem, _, flags = " ".join(refusal.split()).partition("without that part, pass ")
    assert op in problem
    converted = run("convert", source, "-o", tmp_path / "out.onnx", *shlex.split(flags))
    assert converted.exit_code == 0, converted.stderr


def test_the_error_of_a_missing_kernel_names_its_op(tmp_path):
    (finding,) = rnnrewrite.check(beam_search(tmp_path), target="litert").findings
    assert finding.error.startswith("'tf.CTCBeamSearchDecoder' op")


def test_an_error_is_the_targets_own_or_a_plain_sentence():
    printed = run("check", FIXTURES / "keras/cudnn-2.2.4.h5", "--target", "onnxruntime").stdout
    assert (
        "Tensorflow op [CudnnRNNV2] is not supported" in printed
        and "on onnxruntime, the Loop runs" in printed
    )
    assert "OpKernel" not in printed and "none" not in printed
