import subprocess
import sys

import pytest

import rnnrewrite
from tests.support import FIXTURES
from tests.support.cli import error_of, finish, run, start


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        (["--help"], 0, "convert"),
        (["convert", "--help"], 0, "--expose-state"),
        (["--version"], 0, f"rnnrewrite {rnnrewrite.__version__}\n"),
        (["rules"], 0, "RR101  cudnn-op"),
        (["check", FIXTURES], 1, "RR104"),
        (["check", FIXTURES, "--target", "litert", "--format", "sarif"], 1, "is a generic loop"),
    ],
)
def test_no_tensorflow_is_imported(arguments, status, expected, trap):
    got, stdout, stderr = finish(start(*arguments))
    assert (got, stderr, trap.tensorflow_imports()) == (status, "", 0)
    assert expected in stdout


def test_importing_the_package_needs_the_standard_library_alone():
    script = "import sys; old = set(sys.modules); import rnnrewrite; print(*set(sys.modules) - old)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"rnnrewrite"}


def test_a_rule_is_explained_with_the_message_that_users_search_for():
    page = run("rules", "rr101").stdout
    assert page.startswith("# RR101 cudnn-op\n")
    assert "```text\nNo OpKernel was registered to support Op 'CudnnRNNV3'\n```" in page
    assert "```" not in run("rules", "RR401").stdout
    assert "unknown rule 'RR999'" in error_of(run("rules", "RR999"))


def test_doctor_names_the_installed_tensorflow():
    import tensorflow as tf

    result = run("doctor")
    assert result.exit_code == 0 and f"TensorFlow  {tf.__version__} (" in result.stdout
