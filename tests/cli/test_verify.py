"""`verify` and `record`."""

import keras
import numpy as np
import pytest

import rnnrewrite
from tests.support import FIXTURES, load, save_function
from tests.support.cli import error_of, names_in, run

STACK = FIXTURES / "keras/stack-3.7.0.keras"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model that runs on this host."""
    return rnnrewrite.convert(
        FIXTURES / "rocm_gru", tmp_path_factory.mktemp("plain") / "out", verify="off"
    ).output


def shifted(folder, by):
    import tensorflow as tf

    return save_function(folder, lambda x: tf.tanh(x) + by, x=[None, 3])


def test_any_two_formats_can_be_compared(plain, tmp_path):
    onnx, frozen = (
        rnnrewrite.convert(plain, tmp_path / name, verify="off").output for name in ("a.onnx", "a.pb")
    )
    traced = rnnrewrite.convert(STACK, tmp_path / "stack", verify="off").output
    for pair in [(FIXTURES / "rocm_gru", onnx), (onnx, plain), (frozen, onnx), (STACK, traced)]:
        result = run("verify", *pair)
        assert (result.exit_code, result.stdout.splitlines()[-1][:12]) == (0, "Verified on "), result.output


def test_tflite_can_be_compared(plain, tmp_path):
    assert run("convert", plain, "-o", tmp_path / "modèle 1.tflite", "--verify", "off").exit_code == 0
    assert run("verify", FIXTURES / "rocm_gru", tmp_path / "modèle 1.tflite").exit_code == 0


def test_a_mismatch_exits_1_unless_the_tolerances_allow_it(tmp_path):
    pair = shifted(tmp_path / "a", 10.0), shifted(tmp_path / "b", 10.25)
    assert "off by 0.25" in error_of(run("verify", *pair), 1)
    assert (
        run("verify", *pair, "--atol", "0.2").exit_code
        == run("verify", *pair, "--rtol", "0.01").exit_code
        == 1
    )
    assert run("verify", *pair, "--atol", "0.3").stdout.endswith("largest error 2.5e-01.\n")
    assert run("verify", *pair, "--rtol", "0.03").exit_code == 0


def test_a_pair_that_cannot_be_compared_does_not_pass(tmp_path):
    model = shifted(tmp_path / "nan", float("nan"))
    assert "could not be verified" in error_of(run("verify", model, model), 1)


def test_a_missing_side_exits_2(plain):
    assert "missing.onnx: no such file" in error_of(run("verify", plain, "missing.onnx"))


def test_a_recording_holds_the_models_real_answers(plain, tmp_path):
    result = run("record", plain, "-o", tmp_path / "samples.npz")
    assert result.exit_code == 0 and "this host's CPU" in result.stdout and "no GPU ran" in result.stdout
    arrays = np.load(tmp_path / "samples.npz")
    np.testing.assert_allclose(load(plain)(frames=arrays["1/in/frames"])["y0"], arrays["1/out/y0"], atol=1e-6)
    assert run("verify", FIXTURES / "rocm_gru", plain, "--samples", tmp_path / "samples.npz").exit_code == 0
    assert "already exists" in error_of(run("record", plain, "-o", tmp_path / "samples.npz"))


@pytest.mark.parametrize(("device", "noise", "status"), [("GPU", 1e-3, 0), ("GPU", 0.1, 1), ("CPU", 1e-3, 1)])
def test_only_a_gpus_recording_is_allowed_the_error_of_tf32(device, noise, status, tmp_path):
    model, file = shifted(tmp_path / "model", 0.0), tmp_path / "samples.npz"
    run("record", model, "-o", file)
    arrays = {key: value + noise if "/out/" in key else value for key, value in np.load(file).items()}
    np.savez(file, **arrays | {"rnnrewrite/device": np.array(device)})
    result = run("convert", model, "-o", tmp_path / "out", "--samples", file)
    assert (result.exit_code, "as recorded" in result.stderr) == (status, bool(status))


def test_a_keras_file_is_recorded_on_the_users_inputs(tmp_path):
    written, given, recorded = (
        np.load(STACK.with_suffix(".npz")),
        tmp_path / "given.npz",
        tmp_path / "got.npz",
    )
    (name,) = (each.name for each in keras.models.load_model(STACK, compile=False).inputs)
    np.savez(given, **{name: written["in0"]})
    assert run("record", STACK, "-o", recorded, "--samples", given).stderr == ""
    (got,) = (value for key, value in np.load(recorded).items() if "/out/" in key)
    np.testing.assert_allclose(got, written["out0"], atol=1e-5)


def test_a_model_that_does_not_run_here_is_not_recorded(tmp_path):
    assert "does not run on this host" in error_of(
        run("record", FIXTURES / "rocm_gru", "-o", tmp_path / "s.npz"), 1
    )
    assert names_in(tmp_path) == []
