"""Ctrl-C or a kill leaves the old output or the new one."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import rnnrewrite
from tests.support import FIXTURES, contents
from tests.support.cli import copy_of, finish, is_gone, names_in, quick_model, start, wait_until

# Converts into out/1, out/2, ... and kills the Nth run at its Nth change to the file system.
_KILL_AT_EVERY_STEP = """
import itertools, os, shutil, signal, sys
import rnnrewrite

rnnrewrite.convert("in", "new", verify="off")
for step in itertools.count(1):
    shutil.copytree("old", f"out/{step}/model")
    if os.fork() == 0:
        steps = itertools.count(1)

        def strike(event, arguments):
            if event.startswith(("open", "os.", "shutil.", "ctypes.")) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(strike)
        rnnrewrite.convert("in", f"out/{step}/model", verify="off", force=True)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_kill_at_every_step():
    quick_model(Path("in"))
    copy_of("rocm_gru", "old")
    subprocess.run([sys.executable, "-c", _KILL_AT_EVERY_STEP], check=True)
    old, new = contents(Path("old")), contents(Path("new"))
    left = [contents(folder / "model") for folder in Path("out").iterdir()]
    assert left.count(old) > 10 and left.count(new) > 2 and left.count(old) + left.count(new) == len(left)


@pytest.mark.parametrize(
    "arguments", [["in/hang", "-o", "out/hang"], ["in", "-o", "out"]], ids=["one", "batch"]
)
@pytest.mark.parametrize(
    ("number", "status", "said"),
    [(signal.SIGINT, 130, "Interrupted.\n"), (signal.SIGTERM, 143, ""), (signal.SIGKILL, -9, "")],
)
def test_a_signal_in_mid_write_leaves_nothing_behind(arguments, number, status, said, trap):
    quick_model(Path("in/hang"))
    old = contents(copy_of("rocm_gru", Path("out/hang")))
    # A test runner started in the background would pass on that it ignores Ctrl-C.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start("convert", *arguments, "--force", "--verify", "off")
    signal.signal(signal.SIGINT, inherited)
    (worker,) = trap.wait_for_hang(process)
    assert len(names_in(Path("out"))) == 2
    process.send_signal(number)
    assert finish(process) == (status, "", said)
    wait_until(lambda: is_gone(worker))
    assert (names_in(Path("out")), names_in(trap.temporary)) == (["hang"], [])
    assert contents(Path("out/hang")) == old


def test_a_crash_is_one_message(trap):
    status, stdout, stderr = finish(
        start("convert", quick_model(Path("in")), "-o", "new/crash", "--verify", "off")
    )
    assert (status, stdout, len(stderr.splitlines())) == (2, "", 1)
    assert stderr.startswith("error: in: the process working on it died") and names_in(Path()) == ["in"]


def test_ctrl_c_passes_through_the_api_and_cleans_up(monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        rnnrewrite.convert(FIXTURES / "keras2_twins", "new/out", verify="off")
    assert names_in(Path()) == []
