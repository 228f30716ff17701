"""Each gets one message that names the file and the cause, exit 2, and leaves an earlier output alone."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest
from tensorflow.core.framework.graph_pb2 import GraphDef

import rnnrewrite
from tests.support import FIXTURES, contents
from tests.support.cli import copy_of, edited, error_of, names_in, quick_model, run

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
DAMAGE = {
    "empty": (lambda data: b"", "the file is empty"),
    "half": (lambda data: data[: len(data) // 2], "truncated"),
    "all but one byte": (lambda data: data[:-1], "truncated"),
    "pointer": (lambda data: LFS, "Git LFS pointer"),
}
SHARD = "data-00000-of-00001"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(model, *flags, checked=True):
    """The message of `convert`, which is that of `check` too."""
    old = contents(quick_model(Path("results/out")))
    message = error_of(run("convert", model, "-o", "results/out", "--force", *flags))
    assert (contents(Path("results/out")), names_in(Path("results"))) == (old, ["out"])
    if checked:
        assert error_of(run("check", model)) == message
    return message


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    return rnnrewrite.convert(
        FIXTURES / "rocm_gru", tmp_path_factory.mktemp("frozen") / "a.pb", verify="off"
    ).output


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("model", "file"),
    [
        *(("bilstm", f"bilstm/{name}") for name in ("saved_model.pb", "variables/variables.index")),
        ("bilstm", f"bilstm/variables/variables.{SHARD}"),
        *(("gru.ckpt", f"gru.ckpt.{suffix}") for suffix in ("meta", "index", SHARD)),
        ("frozen.pb", "frozen.pb"),
    ],
)
def test_a_damaged_file(model, file, damage, frozen):
    shutil.copy(frozen, copy_of("tf1", Path("in")) / "frozen.pb")
    change, cause = DAMAGE[damage]
    Path("in", file).write_bytes(change(Path("in", file).read_bytes()))
    message = refusal(f"in/{model}")
    assert f"in/{file}: " in message and cause in message


@pytest.mark.parametrize("name", ["cudnn-2.2.4.h5", "stack-3.7.0.keras"])
@pytest.mark.parametrize("damage", ["empty", "half", "pointer"])
def test_a_damaged_keras_file(name, damage):
    change, cause = DAMAGE[damage]
    Path(name).write_bytes(change((FIXTURES / "keras" / name).read_bytes()))
    message = refusal(name)
    assert f"{name}: " in message and cause in message


def test_an_archive_that_points_outside_itself():
    with zipfile.ZipFile(shutil.copy(FIXTURES / "keras/stack-3.7.0.keras", "a.keras"), "a") as archive:
        archive.writestr("../escaped", "text")
    assert "outside" in refusal("a.keras")


@pytest.mark.parametrize(
    ("suffix", "cause"), [(SHARD, "shard of the checkpoint is missing"), ("index", "no such file")]
)
def test_a_missing_part_of_the_variables(suffix, cause):
    (copy_of("rocm_gru", Path("in")) / f"variables/variables.{suffix}").unlink()
    assert f"variables.{suffix}: " in (message := refusal("in")) and cause in message


def test_weights_that_fail_their_checksum():
    shard = copy_of("rocm_gru", Path("in")) / f"variables/variables.{SHARD}"
    shard.write_bytes(bytes(8) + shard.read_bytes()[8:])
    assert "Checksum does not match" in refusal("in", checked=False)


def test_a_missing_path():
    assert refusal("nothing") == "error: nothing: no such file or folder"


def test_a_folder_without_a_model():
    Path("in/sub").mkdir(parents=True)
    Path("in/notes.txt").write_text("hello")
    assert refusal("in") == "error: in: no model in this folder or below it"


def test_a_file_that_is_no_model():
    Path("notes.pb").write_text("hello")
    assert "neither a SavedModel" in refusal("notes.pb")


def test_a_pipe_is_not_waited_for():
    os.mkfifo("pipe.pb")
    assert "not a regular file" in refusal("pipe.pb")


def calling(graph_def, depth, calls=1, last=None):
    """Functions f0 to f(depth-1), each calling the next."""
    for level in range(depth):
        function = graph_def.library.function.add(signature={"name": f"f{level}"})
        callee = f"f{level + 1}" if level + 1 < depth else last
        for call in range(calls if callee else 0):
            node = function.node_def.add(name=f"call{call}", op="StatefulPartitionedCall")
            node.attr["f"].func.name = callee
    graph_def.node.add(name="entry", op="StatefulPartitionedCall").attr["f"].func.name = "f0"


@pytest.mark.parametrize(
    ("depth", "last", "cause"),
    [
        (1, "f0", "is recursive"),
        (3, "f1", "is recursive"),
        (101, None, "limit of 100"),
        (5000, None, "limit of 100"),
    ],
)
def test_calls_that_go_too_deep(depth, last, cause):
    model = edited(
        quick_model(Path("in")), lambda meta_graph: calling(meta_graph.graph_def, depth, last=last)
    )
    assert cause in refusal(model)


def test_calls_up_to_the_limit_are_read_without_being_expanded():
    model = edited(quick_model(Path("in")), lambda meta_graph: calling(meta_graph.graph_def, 100, calls=2))
    assert run("check", model, "--target", "cpu").exit_code == 0


def test_calls_that_expand_too_far():
    graph_def = GraphDef()
    calling(graph_def, 60, calls=2)
    for name, op, inputs in [("x", "Placeholder", []), ("y", "Identity", ["x", "^entry"])]:
        graph_def.node.add(name=name, op=op, input=inputs).attr["T" if inputs else "dtype"].type = 1
    Path("in.pb").write_bytes(graph_def.SerializeToString())
    assert "limit of 5,000,000 nodes" in refusal("in.pb", checked=False)


def test_messages_nested_without_end():
    Path("in.pbtxt").write_text('node { attr { key: "a" value { ' + 'func { attr { key: "a" value { ' * 5000)
    assert "damaged" in refusal("in.pbtxt")
