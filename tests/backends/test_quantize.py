"""Quantized results, run on their runtimes and held against Keras."""

import json

import keras
import numpy as np
import pytest

from fixtures.make import export
from rnnrewrite import InputError, MismatchError, convert
from tests.support import FIXTURES, load, normal, ops_of
from tests.support.cli import run
from tests.support.tflite import parsed

layers = keras.layers
LIMITS = {"int8": (0.35, 0.03), "float16": (0.6, 0.003)}


def built(folder, shape, *body):
    keras.utils.set_random_seed(0)
    x = keras.Input(shape, name="x")
    model = keras.Model(x, keras.Sequential(body)(x))
    for weight in model.weights:
        if weight.name == "bias":
            weight.assign(normal(*weight.shape, scale=0.1))
    return model, export(model, folder / "in", "cpu")


@pytest.mark.parametrize(
    ("cell", "precision", "output"),
    [
        ("LSTM", "int8", "out.onnx"),
        ("GRU", "int8", "out.onnx"),
        ("LSTM", "float16", "out.onnx"),
        ("LSTM", "int8", "out.tflite"),
        ("GRU", "float16", "out.tflite"),
    ],
)
def test_a_layer_of_512_units(cell, precision, output, tmp_path):
    model, source = built(
        tmp_path, [None, 64], layers.Masking(), getattr(layers, cell)(512, return_sequences=True)
    )
    done = convert(source, tmp_path / output, quantize=precision, verify="off")
    x, (share, error) = normal(2, 20, 64) * (np.arange(20) % 7 > 0)[:, None], LIMITS[precision]
    assert done.output.stat().st_size == done.quantization.size < share * 4 * model.count_params()
    assert 1e-5 < np.abs(load(done.output)(x=x)["y0"] - model(x)).max() < error
    if output == "out.onnx":
        has_kernel = (cell, precision) == ("LSTM", "int8")
        assert ("DynamicQuantizeLSTM" in ops_of(done.output)) == has_kernel
        assert any("size only" in note for note in done.notes) != has_kernel


def spotter(folder):
    body = layers.Conv1D(32, 3, padding="causal"), layers.GRU(64), layers.Dense(12, "softmax")
    np.savez(folder / "samples.npz", **{f"{at}/in/x": normal(1, 13, 20, seed=at) for at in range(12)})
    return built(folder, [13, 20], *body)


def test_the_report_gives_the_cost_and_never_a_bare_verified(tmp_path):
    model, source = spotter(tmp_path)
    flags = [
        "--quantize",
        "int8",
        "--samples",
        tmp_path / "samples.npz",
        "--report",
        tmp_path / "report.json",
    ]
    printed = run("convert", source, "-o", tmp_path / "out.onnx", *flags).stdout
    assert "Verified" not in printed and "on 12 inputs. The top label agrees on" in printed
    cost = json.loads((tmp_path / "report.json").read_text())["models"][0]["conversion"]["quantization"]
    x = np.concatenate([normal(1, 13, 20, seed=at) for at in range(12)])
    got, expected = load(tmp_path / "out.onnx")(x=x)["y0"], np.asarray(model(x))
    assert cost["max_error"] == pytest.approx(np.abs(got - expected).max(), rel=0.01)
    assert cost["top_label_agreement"] == np.mean(got.argmax(1) == expected.argmax(1))
    assert cost["size"] < 0.35 * cost["float_size"]
    with pytest.raises(MismatchError, match="quantized to int8"):
        convert(source, tmp_path / "strict.onnx", quantize="int8", atol=cost["max_error"] / 10)
    assert not (tmp_path / "strict.onnx").exists()


@pytest.mark.parametrize(("steps", "streams"), [(1, True), (13, False)], ids=["one step", "whole"])
def test_a_microcontroller_gets_integer_activations(steps, streams, tmp_path):
    _, source = spotter(tmp_path)
    options = {"target": "litert-micro", "input_shapes": {"x": (1, steps, 20)}, "expose_state": streams}
    done = convert(
        source,
        tmp_path / "out.tflite",
        quantize="int8",
        samples=tmp_path / "samples.npz",
        verify="require",
        **options,
    )
    assert 0 < done.quantization.max_error < 0.03
    (graph,) = parsed(done.output).subgraphs
    floats = [index for index, tensor in enumerate(graph.tensors) if tensor.type == 0]
    assert sorted(floats) == sorted([*graph.inputs, *graph.outputs])


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("out", {"quantize": "int8"}, "does not apply"),
        ("out.tflite", {"quantize": "int8", "target": "litert-micro"}, "needs --samples"),
        ("out.tflite", {"quantize": "float16", "target": "litert-micro"}, "no float16"),
    ],
)
def test_what_cannot_be_quantized(output, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        convert(FIXTURES / "rocm_gru", tmp_path / output, **options)
