"""A pass that goes wrong must stop the run."""

import pytest

import rnnrewrite
from rnnrewrite.graph.module import Module
from rnnrewrite.rules.rule import Fault, Rule
from tests.support import FIXTURES


def raises(module):
    raise KeyError("lost")


def leaves_a_dangling_input(module):
    graph, node = next(module.find("CudnnRNNV3"))
    graph.set_inputs(node, ["nowhere:output:0", *node.input[1:]])


def makes_a_cycle(module):
    graph, node = next(module.find("CudnnRNNV3"))
    graph.set_inputs(node, [graph.output(node), *node.input[1:]])


@pytest.mark.parametrize(
    ("fix", "message"),
    [
        (raises, "RR999 broken: internal error .KeyError"),
        (
            leaves_a_dangling_input,
            "RR999 broken: internal error .*reads 'nowhere:output:0', which is missing",
        ),
        (makes_a_cycle, "RR999 broken: internal error .*depends on a cycle"),
        (lambda module: None, "did not settle"),
    ],
)
def test_a_broken_pass_is_named_and_nothing_is_written(fix, message, tmp_path, monkeypatch):
    class Broken(Rule):
        code, name, subject, error = "RR999", "broken", Module, "none"

        def find(self, module, settings):
            yield Fault("layer", "problem", "remedy", lambda: fix(module))

    monkeypatch.setattr("rnnrewrite.rules.driver.RULES", [Broken()])
    with pytest.raises(rnnrewrite.InternalError, match=message):
        rnnrewrite.convert(FIXTURES / "rocm_gru", tmp_path / "out", verify="off")
    assert not list(tmp_path.iterdir())
