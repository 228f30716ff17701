"""Damages the fixtures at random. The only outcomes allowed are a result and an error raised on purpose."""

import os
import random
import re
import shutil
from functools import partial

import pytest

import rnnrewrite
from rnnrewrite.batch.worker import Worker
from tests.support import FIXTURES, contents, saved_model_proto
from tests.support.cli import names_in

ROUNDS = int(os.environ.get("RNNREWRITE_MUTATIONS", "3"))
SAVED_MODELS = ["cuda_bilstm", "keras2_twins", "rocm_gru", "tf1/bilstm"]


def mutate_bytes(files, chance):
    file = chance.choice(sorted(files))
    data = bytearray(file.read_bytes())
    at, length = chance.randrange(len(data)), chance.choice([1, 1, 4, 64])
    data[at : at + length] = chance.choice(
        [chance.randbytes(length), chance.randbytes(length), bytes(length), b""]
    )
    file.write_bytes(data)


def mutate_graph(folder, chance):
    """Random bytes seldom get past the parser, so this edits the cuDNN ops and the nodes that feed them."""
    saved = saved_model_proto(folder)
    graph_def = saved.meta_graphs[0].graph_def
    bodies = [graph_def.node, *(function.node_def for function in graph_def.library.function)]
    nodes = chance.choice([body for body in bodies if any("Cudnn" in node.op for node in body)])
    node = chance.choice([node for node in nodes if "Cudnn" in node.op])
    for _ in range(chance.randrange(4)):
        sources = {name.lstrip("^").split(":")[0] for name in node.input}
        node = chance.choice([other for other in nodes if other.name in sources] or [node])
    other, kind = chance.choice(nodes), chance.randrange(5)
    if kind == 0:
        node.op = other.op
    elif kind == 1 and node.input:
        del node.input[chance.randrange(len(node.input))]
    elif kind == 2 and node.input:
        node.input[:] = chance.sample(list(node.input), len(node.input))
    elif kind == 3 and node.attr:
        del node.attr[chance.choice(sorted(node.attr))]
    elif node.attr and other.attr:
        node.attr[chance.choice(sorted(node.attr))].CopyFrom(other.attr[chance.choice(sorted(other.attr))])
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString(deterministic=True))


@pytest.fixture(scope="module")
def in_worker():
    """As on the command line, since TensorFlow may abort on a damaged graph."""
    workers = [Worker()]

    def call(function, model, output):
        if not workers[-1].reusable:
            workers.append(Worker())
        return workers[-1].call(function, model, output, timeout=120)

    yield call
    for worker in workers:
        worker.close()


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize(
    "name", [*SAVED_MODELS, "tf1/gru.ckpt", "keras/cudnn-2.2.4.h5", "keras/stack-3.7.0.keras"]
)
def test_a_mutant_gives_a_result_or_one_of_our_errors(name, seed, in_worker, tmp_path):
    chance, fixture, model = random.Random(f"{name} {seed}"), FIXTURES / name, tmp_path / "in" / "model"
    if name in SAVED_MODELS:
        shutil.copytree(fixture, model)
    else:
        model.parent.mkdir()
        for file in fixture.parent.glob(f"{fixture.name}*"):
            shutil.copy(file, model.with_name(file.name.replace(fixture.name, "model")))
    if name in SAVED_MODELS and seed % 3:
        mutate_graph(model, chance)
    else:
        mutate_bytes([file for file in model.parent.rglob("*") if file.is_file()], chance)
    before = contents(model.parent)
    output = tmp_path / chance.choice(["out.keras"] if name.startswith("keras/") else ["out", "out.onnx"])
    options = {"outputs": ["y"]} if name.endswith("ckpt") else {}

    try:
        assert rnnrewrite.check(model, target=chance.choice(["portable", "rocm", "litert"])).path == model
    except rnnrewrite.RnnRewriteError as error:
        assert "\n" not in str(error) and not isinstance(error, rnnrewrite.InternalError)
    try:
        in_worker(partial(rnnrewrite.convert, model, output, **options), model, output)
        expected = ["in", output.name]
    except rnnrewrite.RnnRewriteError as error:
        assert not isinstance(error, rnnrewrite.InternalError)
        # A worker reports a hang and its own death as errors of ours too.
        assert not re.search("the timeout|died .(exit status|Killed)", str(error))
        expected = ["in"]
    assert (names_in(tmp_path), contents(model.parent)) == (expected, before)
