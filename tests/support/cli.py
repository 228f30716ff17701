"""Runs the command line, in this process or as a real one, and makes models that are quick to convert."""

import os
import shutil
import subprocess
import sys
import time
from unittest import mock

import psutil
from click.testing import CliRunner

from rnnrewrite.cli import commands
from tests.support import FIXTURES, saved_model_proto

PROGRAM = [sys.executable, "-m", "rnnrewrite"]

# Loaded by every Python that a test starts. It strikes while a result is half written.
_TRAP = """
import os, signal, sys, time

def trap(event, arguments):
    if event == "import" and arguments[0] == "tensorflow":
        with open(os.path.join(os.path.dirname(__file__), "imports"), "a") as log:
            log.write(f"{os.getpid()}\\n")
    if event == "open" and ".rnnrewrite-" in (path := str(arguments[0])):
        if path.endswith("/crash/saved_model.pb"):
            os.kill(os.getpid(), signal.SIGKILL)
        if path.endswith("/hang/saved_model.pb"):
            with open(os.path.join(os.path.dirname(__file__), "hanging"), "w"):
                pass
            while True:
                time.sleep(0.05)

sys.addaudithook(trap)
"""


def run(*arguments):
    """With the one TensorFlow that this process has, in place of a worker. Batches still start theirs."""
    with mock.patch("rnnrewrite.cli.running.Worker") as worker:
        worker.return_value.call = lambda function, *_: function()
        return CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)


def start(*arguments, **options):
    """As a user would, without the settings that keep TensorFlow quiet in tests."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": environment, **options}
    return subprocess.Popen([*PROGRAM, *map(str, arguments)], encoding="utf-8", **options)


def finish(process):
    stdout, stderr = process.communicate(timeout=300)
    return process.returncode, stdout, stderr


def error_of(result, exit_code=2):
    """The message of a run that must fail with one line on stderr and nothing else."""
    assert (result.exit_code, result.stdout) == (exit_code, ""), result.output
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and "unexpected" not in line and "is a bug" not in line, line
    return line


def copy_of(fixture, folder):
    return shutil.copytree(FIXTURES / fixture, folder)


def quick_model(folder):
    """With --verify off, it converts without TensorFlow, which a fingerprint or a list of ops needs."""
    (copy_of("keras2_twins", folder) / "fingerprint.pb").unlink()
    return edited(folder, lambda meta_graph: meta_graph.meta_info_def.ClearField("stripped_op_list"))


def edited(folder, edit):
    """`edit` changes the model's meta graph."""
    saved = saved_model_proto(folder)
    edit(saved.meta_graphs[0])
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    return folder


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


class Trap:
    """Makes child processes die on an output named "crash", and hang on one named "hang"."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.temporary = folder, folder / "tmp"
        self.temporary.mkdir()
        (folder / "sitecustomize.py").write_text(_TRAP)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        monkeypatch.setenv("TMPDIR", str(self.temporary))

    def wait_for_hang(self, process):
        """Returns the workers of the process."""
        wait_until(lambda: (self.folder / "hanging").exists() or process.poll() is not None)
        return psutil.Process(process.pid).children()

    def tensorflow_imports(self):
        log = self.folder / "imports"
        return len(set(log.read_text().split())) if log.exists() else 0


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("it never happened")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
