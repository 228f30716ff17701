import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import rnnrewrite
from fixtures.make import randomised
from tests.support import (
    FIXTURES,
    MASKS,
    assert_outputs,
    load,
    normal,
    ops_of,
    sample,
    save_function,
    saved_model_proto,
)


def functions(folder):
    return {
        each.signature.name: each
        for each in saved_model_proto(folder).meta_graphs[0].graph_def.library.function
    }


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """A Keras 2 SavedModel with all its traces, and its conversion."""
    layers = tf_keras.layers
    model = randomised(
        tf_keras.Sequential([layers.Masking(input_shape=[None, 2]), layers.GRU(3, name="reader")])
    )
    folder = tmp_path_factory.mktemp("twins")
    model.save(str(folder / "in"))
    return model, folder, rnnrewrite.convert(folder / "in", folder / "out", verify="require")


def test_the_twin_goes_with_its_forward_backward_and_branch_functions(masked):
    _, folder, _ = masked
    before, after = functions(folder / "in"), functions(folder / "out")
    assert {"CudnnRNNV3", "CudnnRNNBackpropV3"} <= set(ops_of(folder / "in"))
    assert not [op for op in ops_of(folder / "out") if op.startswith("Cudnn")]
    assert not [
        name for name, function in after.items() if "api_implements" in function.attr or "cond_true" in name
    ]
    assert all(list(function.node_def) == list(before[name].node_def) for name, function in after.items())


def test_one_layer_is_one_finding(masked):
    assert [finding.layer for finding in masked[2].findings if finding.code == "RR102"] == ["reader"]


def test_keras_2_still_opens_the_result(masked):
    model, folder, _ = masked
    x = normal(3, 5, 2) * np.float32(MASKS["holes"])[..., None]
    np.testing.assert_allclose(tf_keras.models.load_model(str(folder / "out"))(x), model(x), atol=1e-6)


def test_a_direct_call_of_the_twin_goes_to_the_loop(tmp_path):
    saved = saved_model_proto(FIXTURES / "keras2_twins")
    library = saved.meta_graphs[0].graph_def.library.function
    twins = {
        each.attr["api_implements"].s: each.signature.name
        for each in library
        if each.signature.name.startswith("__inference_gpu")
    }
    loops = {
        each.signature.name: each.attr["api_implements"].s
        for each in library
        if "standard" in each.signature.name
    }
    for call in (node for each in library for node in each.node_def if "f" in node.attr):
        if call.attr["f"].func.name in loops:
            call.op, call.attr["f"].func.name = (
                "StatefulPartitionedCall",
                twins[loops[call.attr["f"].func.name]],
            )
    shutil.copytree(FIXTURES / "keras2_twins", tmp_path / "in")
    (tmp_path / "in" / "saved_model.pb").write_bytes(saved.SerializeToString())

    result = rnnrewrite.convert(tmp_path / "in", tmp_path / "out", verify="require")

    assert [finding.code for finding in result.findings] == ["RR102"]
    inputs, expected = sample("keras2_twins")
    assert_outputs(load(tmp_path / "out")(**inputs), expected["y0"])


def test_other_alternative_implementations_are_left_alone(tmp_path):
    def implementation(device):
        attributes = {"api_implements": "double", "api_preferred_device": device}
        return tf.function(lambda x: x + x, experimental_attributes=attributes)

    def function(x):
        implementation("GPU").get_concrete_function(x).add_to_graph()
        return implementation("CPU")(x)

    source = save_function(tmp_path / "in", function, x=[None])
    assert any("api_implements" in each.attr for each in functions(source).values())
    assert rnnrewrite.check(source).findings == ()
