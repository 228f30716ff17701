"""Runs docs/recipes.md as it is written, and holds each `answer` against Keras."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from fixtures.make import randomised
from tests.support import ROOT
from tests.support.cli import run

layers = keras.layers
INTRODUCTION, *_SECTIONS = (ROOT / "docs/recipes.md").read_text("utf-8").split("\n## ")
RECIPES = dict(section.split("\n", 1) for section in _SECTIONS)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def block(text, language):
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def follow(text, model, language="python"):
    """Returns the variables of the snippet, or what the commands printed."""
    model.save("model.keras")
    commands = [shlex.split(line) for line in block(text, "sh").splitlines()]
    results = [run(*words[1:]) for words in commands if words[0] == "rnnrewrite"]
    assert all(each.exit_code == 0 and "could not be verified" not in each.stdout for each in results), (
        results[-1].output
    )
    if language != "python":
        return [each.stdout for each in results]
    exec(block(text, "python"), variables := {})
    return variables


def spotter():
    frames = keras.Input([None, 40], name="frames")
    return randomised(
        keras.Model(frames, layers.Dense(3, "softmax", name="scores")(layers.GRU(16)(frames))), scale=0.1
    )


def test_looking_and_choosing():
    described, raced = follow(INTRODUCTION, spotter(), "sh")
    assert re.search(r"input +frames +float32 +\[\?, \?, 40\]", described)
    rows = {line.split()[0]: line.split() for line in raced.splitlines() if " ms " in line}
    assert list(rows) == ["portable", "cpu", "onnxruntime", "litert"]
    fastest = min(float(row[1]) for row in rows.values())
    words = shlex.split(raced.rpartition("Fastest: ")[2])
    assert float(rows[words[words.index("--target") + 1]][1]) == fastest
    assert run(*words[1:], "--verify", "off").exit_code == 0


@pytest.mark.parametrize(
    ("title", "atol"),
    [("A service", 1e-5), ("A phone", 0.02), ("A microcontroller", 1e-5), ("A streaming loop", 1e-5)],
)
def test_frames_to_scores(title, atol):
    got = follow(RECIPES[title], model := spotter())
    np.testing.assert_allclose(got["answer"], model(got["frames"]), atol=atol)


@pytest.mark.skipif(
    "RNNREWRITE_NODE_MODULES" not in os.environ,
    reason="set RNNREWRITE_NODE_MODULES to a node_modules that has onnxruntime-web",
)
def test_a_browser():
    follow(RECIPES["A browser"], model := spotter(), "js")
    Path("node_modules").symlink_to(os.environ["RNNREWRITE_NODE_MODULES"])
    Path("page.mjs").write_text(block(RECIPES["A browser"], "js"))
    printed = subprocess.check_output(["node", "page.mjs"])
    np.testing.assert_allclose(json.loads(printed), model(np.full((1, 49, 40), 0.5))[0], atol=2e-3)


def test_an_encoder_with_a_step_decoder():
    source, target = (keras.Input([None], dtype="int32", name=name) for name in ("source", "target"))
    _, *states = layers.LSTM(5, return_state=True, name="encoder")(layers.Embedding(9, 3)(source))
    decoder = layers.LSTM(5, return_sequences=True, return_state=True, name="decoder")
    words = layers.Dense(7, "softmax", name="words")(
        decoder(layers.Embedding(7, 4)(target), initial_state=states)[0]
    )
    model = randomised(keras.Model([source, target], words), scale=1)
    got = follow(RECIPES["An encoder with a step decoder"], model)
    taught = model([got["source"], np.int32([got["answer"][:-1]])])
    assert got["answer"][1:] == np.argmax(taught[0], -1).tolist()


class CtcLoss(layers.Layer):
    def call(self, labels, probabilities):
        return keras.losses.ctc(labels, probabilities)


def test_ocr_with_a_ctc_head():
    image, labels = keras.Input([32, 8, 1], name="image"), keras.Input([4], dtype="int32", name="labels")
    columns = layers.Reshape([32, 16])(layers.Conv2D(2, 3, padding="same")(image))
    softmax = layers.Dense(5, "softmax", name="softmax")(
        layers.Bidirectional(layers.LSTM(3, return_sequences=True))(columns)
    )
    model = randomised(keras.Model([image, labels], CtcLoss()(labels, softmax)))
    got = follow(RECIPES["OCR with a CTC head"], model)
    scores = tf.transpose(tf.math.log(keras.Model(image, softmax)(got["image"])), [1, 0, 2])
    assert got["answer"] == tf.nn.ctc_greedy_decoder(scores, [32])[0][0].values.numpy().tolist()


def test_a_text_model():
    text, words = (
        keras.Input([], dtype="string", name="text"),
        layers.TextVectorization(vocabulary=["the", "cat", "a"]),
    )
    body = keras.Sequential([layers.Embedding(5, 3, mask_zero=True), layers.LSTM(4)])
    model = keras.Model(text, body(words(text)))
    randomised(body)
    got = follow(RECIPES["A text model"], model)
    np.testing.assert_allclose(got["answer"], model(tf.constant(got["texts"])), atol=1e-5)
