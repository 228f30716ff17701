import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from rnnrewrite.graph import ops
from rnnrewrite.graph.cut import pruned
from rnnrewrite.graph.emit import replace
from rnnrewrite.graph.expr import Leaf, branch, expr, loop, op
from rnnrewrite.graph.extents import extent
from rnnrewrite.graph.graph import Tensor
from rnnrewrite.graph.inline import inline_calls
from rnnrewrite.graph.lint import Malformed, lint_module
from rnnrewrite.graph.protos import messages
from rnnrewrite.graph.simplify import simplify
from rnnrewrite.graph.transposes import cancel_transposes
from rnnrewrite.graph.values import read_array
from tests.graph.support import module_of, ops_in, run
from tests.support import normal

FEED = {"x": normal(2, 3, 4)}
X = FEED["x"]


def live_ops(module):
    return ops_in(pruned(module, [tensor.node for tensor in module.exposed_tensors]))


@pytest.mark.parametrize("text", ["a", "a/b:2", "a:output:0", "a:z:1"])
def test_a_tensor_is_written_as_it_was_read(text):
    assert str(Tensor.parse(text)) == text


@settings(max_examples=40)
@given(
    st.sampled_from(["float16", "float32", "float64", "int8", "int32", "int64", "bool"]).flatmap(
        lambda dtype: arrays(dtype, array_shapes(min_dims=0, min_side=0, max_side=3))
    )
)
def test_constants_are_read_as_tensorflow_wrote_them(array):
    proto = messages.AttrValue().tensor
    proto.ParseFromString(tf.make_tensor_proto(array).SerializeToString())
    np.testing.assert_array_equal(read_array(proto), array, strict=True)


def test_a_fraction_is_not_taken_for_a_whole_number():
    graph = module_of(lambda: (tf.constant([1.5]), tf.constant([2.0, -3.0])), {}).top
    assert [graph.integers(Tensor(name)) for name in ("y0", "y1")] == [None, [2, -3]]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_what_is_not_finite_is_no_whole_number_and_raises_no_warning(value):
    assert module_of(lambda: tf.constant([value]), {}).top.integers(Tensor("y0")) is None


def test_a_replaced_node_keeps_its_name_and_its_shape():
    module = module_of(lambda x: tf.sin(x, "wave"), FEED)
    replace(module.top, module.top.nodes["wave"], {0: 2 * Leaf(Tensor("x")) + 1})
    assert module.top.shape(Tensor("wave")) == X.shape
    np.testing.assert_allclose(run(module, FEED)[0], 2 * X + 1)


def test_loops_and_branches_capture_what_they_read_from_outside():
    module, x = module_of(lambda x: tf.sin(x, "wave"), FEED), Leaf(Tensor("x"))

    def step(index, carried):
        is_even = op("Equal", op("FloorMod", index, 2), 0)
        return branch(is_even, [(carried[0], None)], lambda y: [y * x], lambda y: [y + op("Abs", x)])

    replace(module.top, module.top.nodes["wave"], {0: loop(expr(3), [(x, None)], step)[0]})
    lint_module(module)
    np.testing.assert_allclose(run(module, FEED)[0], (X * X + abs(X)) * X, rtol=1e-6)


def test_an_idle_identity_of_a_replaced_output_does_not_dangle():
    @tf.function(autograph=False)
    def first_half(x):
        first, second = tf.split(x, 2, name="halves")
        tf.identity(tf.identity(second))
        return first

    module = module_of(first_half, FEED)
    (function,) = module.functions.values()
    replace(function, function.nodes["halves"], {0: ops.part(Leaf(Tensor("x")), 0, 0, 1, rank=3)})
    module.settle()
    inline_calls(module)
    np.testing.assert_array_equal(run(module, FEED)[0], X[:1])


def test_calls_are_inlined_into_loops_too():
    double = tf.function(lambda x: tf.nn.top_k(x * 2, 4)[0], autograph=False)
    module = module_of(
        lambda x: tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, double(y)), (0, double(x)))[1], FEED
    )
    inline_calls(module)
    assert not [name for name in ops_in(module) if name.endswith("Call")]
    np.testing.assert_array_equal(run(module, FEED)[0], -np.sort(-8 * X))


def test_equal_nodes_are_merged_and_constants_folded():
    module = module_of(lambda x: tf.sin(x) + tf.sin(x) * tf.exp(tf.ones(4)), FEED)
    simplify(module, fold=True)
    assert (live_ops(module).count("Sin"), live_ops(module).count("Exp")) == (1, 0)
    np.testing.assert_allclose(run(module, FEED)[0], np.sin(X) * (1 + np.e), rtol=1e-5)


@settings(max_examples=20)
@given(st.permutations(range(3)), st.permutations(range(3)))
def test_transposes_go_only_if_they_undo_each_other(first, second):
    module = module_of(lambda x: tf.transpose(tf.tanh(tf.transpose(x, first)), second), FEED)
    cancel_transposes(module.top)
    assert ("Transpose" not in live_ops(module)) == (list(np.argsort(first)) == second)
    np.testing.assert_allclose(run(module, FEED)[0], np.tanh(X).transpose(first).transpose(second), atol=1e-6)


def test_an_unknown_size_is_traced_to_its_origin():
    graph = module_of(lambda x: tf.reverse(tf.transpose(x, [2, 0, 1]), [0]), FEED, shapes=False).top
    graph.nodes["x"].attr["shape"].shape.dim[1].size = -1
    assert [extent(graph, Tensor("y0"), axis) for axis in range(3)] == [4, 2, (Tensor("x"), 1)]


@pytest.mark.parametrize(("read", "problem"), [("y0", "depends on a cycle"), ("gone", "which is missing")])
def test_a_broken_graph_is_told_from_a_whole_one(read, problem):
    module = module_of(lambda x: tf.sin(x, "wave"), FEED)
    lint_module(module)
    module.top.nodes["wave"].input[0] = read
    with pytest.raises(Malformed, match=problem):
        lint_module(module)
