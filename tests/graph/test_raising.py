"""A raised graph against what TensorFlow computes for the dataflow graph itself."""

import numpy as np
import pytest
import tensorflow as tf

from rnnrewrite.graph.lint import lint_module
from rnnrewrite.graph.raising import obstacle, raise_dataflow
from tests.graph.support import module_of, ops_in, run, v1
from tests.support import normal

FEED = {"x": normal(4, 3), "n": np.array(3, np.int32)}
DATAFLOW = {"Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch"}


def repeat(count, step, start):
    return tf.while_loop(lambda at, _: at < count, lambda at, y: (at + 1, step(at, y)), (0, start))[1]


def nested_loops(x, n):
    return repeat(n, lambda outer, y: repeat(outer + 1, lambda _, z: tf.sin(z) + x, y), x)


def branch_in_loop(x, n):
    return repeat(n, lambda at, y: tf.cond(tf.equal(at % 2, 0), lambda: y * x, lambda: tf.ones([4, 3])), x)


def loop_in_branch(x, n):
    def looping():
        y = repeat(n, lambda _, y: y * x, x)
        return y, y + 1

    return tf.cond(n > 2, looping, lambda: (x, -x))


def one_condition_twice(x, n):
    flag = n > 2
    y = tf.cond(flag, lambda: tf.cond(flag, lambda: x + 1, lambda: x + 2), lambda: x + 3)
    return tf.cond(flag, lambda: y * y, lambda: -y)


def known_condition(x, n):
    return repeat(n, lambda _, y: tf.cond(v1.convert_to_tensor(False), lambda: y * 9, lambda: y + x), x)


def growing_state(x, n):
    shapes = (tf.TensorShape([]), tf.TensorShape([None, 3]))
    grown = tf.while_loop(lambda at, _: at < n, lambda at, y: (at + 1, tf.concat([y, x], 0)), (0, x), shapes)[
        1
    ]
    return grown, tf.shape(grown)


def growing_array(x, n):
    array = repeat(
        n, lambda at, items: items.write(at, x[at]), tf.TensorArray(tf.float32, 1, dynamic_size=True)
    )
    return array.stack(), array.size()


def longer_array(x, n):
    array = tf.TensorArray(tf.float32, 6, clear_after_read=False).unstack(x).write(5, x[n])
    return array.stack(), array.gather([5, 0]), array.read(n)


def scan_in_map(x, n):
    return tf.map_fn(lambda row: tf.scan(lambda total, item: total * 2 + item, row, reverse=True), x[:n])


def block_cells(x, n):
    peepholes = dict(zip(("wci", "wcf", "wco"), normal(3, 3)))

    def step(_, h):
        lstm = tf.raw_ops.LSTMBlockCell(
            x=x, cs_prev=h * 3, h_prev=h, w=normal(6, 12), b=normal(12), **peepholes,
            forget_bias=0.5, cell_clip=0.7, use_peephole=True,
        )  # fmt: skip
        weights = {"w_ru": normal(6, 6), "w_c": normal(6, 3), "b_ru": normal(6), "b_c": normal(3)}
        outputs = [*lstm, *tf.raw_ops.GRUBlockCell(x=x, h_prev=h, **weights)]
        return tf.add_n([output * (at + 1) / 20 for at, output in enumerate(outputs)])

    return repeat(n, step, x)


@pytest.mark.parametrize(
    ("build", "loops", "branches"),
    [
        (nested_loops, 2, 0),
        (branch_in_loop, 1, 1),
        (loop_in_branch, 1, 1),
        (one_condition_twice, 0, 3),
        (known_condition, 1, 0),
        (growing_state, 1, 0),
        (growing_array, 1, 0),
        (longer_array, 0, 0),
        (scan_in_map, 2, 0),
        (block_cells, 1, 0),
    ],
)
def test_a_raised_graph_computes_what_it_did(build, loops, branches):
    source = module_of(build, FEED, dataflow=True, shapes=False)
    raised, looked_at = source.copy(), source.copy()
    raise_dataflow(raised, must_run=True)
    raise_dataflow(looked_at, must_run=False)
    for module in (raised, looked_at):
        lint_module(module)
        ops = ops_in(module)
        assert (ops.count("While"), ops.count("If")) == (loops, branches)
        assert not [name for name in ops if name in DATAFLOW or "TensorArray" in name or "Block" in name]
    for feed in (FEED, FEED | {"n": 1}):
        for got, wanted in zip(run(raised, feed), run(source, feed), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)


def concatenated(x, n):
    return repeat(n, lambda at, items: items.write(at, x), tf.TensorArray(tf.float32, n)).concat()


def bare_switch(x, n):
    return tf.raw_ops.Switch(data=x, pred=n > 2)[1]


@pytest.mark.parametrize(
    ("build", "reason"), [(concatenated, "TensorArrayConcatV3"), (bare_switch, "read from outside")]
)
def test_what_has_no_functional_form_is_left_whole_with_the_reason(build, reason):
    module = module_of(build, FEED, dataflow=True)
    before = run(module, FEED)
    raise_dataflow(module, must_run=True)
    assert reason in obstacle(module)
    np.testing.assert_array_equal(run(module, FEED), before)
