import json

import pytest

import rnnrewrite
from tests.support import FIXTURES
from tests.support.cli import copy_of, error_of, quick_model, run

ALL = ["RR101", "RR103", "RR106"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_of("tf1/bilstm", tmp_path / "models" / "bilstm")
    return tmp_path


def codes(*arguments):
    models = json.loads(run("check", "--format", "json", *arguments).stdout)["models"]
    return [finding["code"] for model in models for finding in model["findings"]]


def test_a_finding_names_the_code_the_layer_the_error_and_the_fix():
    result = run("check", FIXTURES / "rocm_gru", "--target", "rocm")
    headline, error, fix, total = result.stdout.splitlines()
    assert (result.exit_code, result.stderr) == (1, "")
    assert headline.startswith(f"{FIXTURES / 'rocm_gru'}: RR101 gru: uses CudnnRNNV3")
    assert error == '    error on rocm: "ROCm MIOpen only supports packed input output"'
    assert fix.startswith("    convert fixes it: ")
    assert total == "Checked 1 model for rocm: 1 finding, of which `rnnrewrite convert` fixes 1."


def test_a_clean_model_exits_0():
    result = run("check", FIXTURES / "keras2_twins", "--target", "cpu")
    assert (result.exit_code, result.output) == (0, "Checked 1 model for cpu: no findings.\n")


def test_a_model_named_in_several_ways_is_checked_once(project):
    assert codes("models/bilstm/saved_model.pb") == ALL
    assert codes(".", "models/bilstm", "models/bilstm/saved_model.pb") == ALL


def test_a_search_passes_over_hidden_folders_but_not_over_a_broken_model(project):
    quick_model(project / ".venv" / "model")
    assert codes(".") == ALL
    (copy_of("rocm_gru", project / "broken") / "saved_model.pb").unlink()
    result = run("check", ".")
    assert result.exit_code == 2 and "broken: this folder is no model" in result.stderr


def test_an_unusable_model_hides_no_other(project):
    (project / "empty").mkdir()
    (project / "models" / "a.pb").write_bytes(b"")
    result = run("check", "empty", "missing", "models", "--format", "json")
    report = json.loads(result.stdout)
    assert result.exit_code == 2 and len(result.stderr.splitlines()) == 3
    assert [error["path"] for error in report["errors"]] == ["empty", "missing", "models/a.pb"]
    assert [finding["code"] for finding in report["models"][0]["findings"]] == ALL


def test_no_weights_are_read(project):
    shard = project / "models/bilstm/variables/variables.data-00000-of-00001"
    with shard.open("r+b") as file:
        file.truncate(1 << 40)  # Sparse. Reading it would exhaust any memory.
    assert codes("models") == ALL
    shard.unlink()


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ("", "--select RR101", ["RR101"]),
        ("", "--select rr101,RR106", ["RR101", "RR106"]),
        ("", "--select RR101 --select RR103", ["RR101", "RR103"]),
        ("", "--select RR2", []),
        ("", "--ignore RR10", []),
        ("", "--select RR1 --ignore RR103", ["RR101", "RR106"]),
        ("", "--select RR103 --ignore RR1", ["RR103"]),
        ("", "--select RR103,RR101 --ignore RR103", ["RR101"]),
        ('ignore = ["RR106"]', "", ["RR101", "RR103"]),
        ('ignore = ["RR106"]', "--ignore RR101", ["RR103"]),
        ('ignore = ["RR106"]', "--select RR1", ALL),
        ('select = ["RR101", "RR201"]', "--ignore RR1", []),
        ('select = ["RR103"]\nignore = ["ALL"]', "", ["RR103"]),
        ('target = "directml"', "", ["RR101"]),
        ('target = "directml"', "--target cpu", ALL),
    ],
)
def test_selection_follows_ruff(config, flags, expected, project):
    (project / "pyproject.toml").write_text(f"[tool.rnnrewrite]\n{config}")
    assert codes("models", *flags.split()) == expected


def test_the_nearest_table_counts_and_the_working_directory_stands_in(project):
    (project / "pyproject.toml").write_text('[tool.rnnrewrite]\nselect = ["RR101"]')
    (project / "models/pyproject.toml").write_text("[tool.other]")
    assert codes("models") == codes(FIXTURES / "tf1/bilstm") == ["RR101"]
    (project / "models/pyproject.toml").write_text('[tool.rnnrewrite]\nselect = ["RR103"]')
    assert codes("models") == ["RR103"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding, project):
    (project / "pyproject.toml").write_bytes(
        '# é\r\n[tool.rnnrewrite]\r\nselect = ["RR103"]'.encode(encoding)
    )
    assert codes("models") == ["RR103"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('selct = ["RR101"]', "unknown key 'selct'"),
        ('select = "RR101"', "select must be a list of strings"),
        ("ignore = [101]", "ignore must be a list of strings"),
        ('select = ["RR9"]', "unknown rule selector 'RR9'"),
        ("select = []", "nothing would be checked"),
        ('target = "cuda"', "unknown target 'cuda'"),
        ("target = rocm", "not valid TOML"),
    ],
)
def test_a_faulty_table_stops_the_gate(config, cause, project):
    (project / "pyproject.toml").write_text(f"[tool.rnnrewrite]\n{config}")
    message = error_of(run("check", "models"))
    assert "pyproject.toml: " in message and cause in message


@pytest.mark.parametrize("flags", [["--select", "E501"], ["--select", ""], ["--ignore", "ALL"]])
def test_a_selection_of_nothing_does_not_pass(flags, project):
    assert "select" in error_of(run("check", "models", *flags))


def test_the_api_selects_too():
    report = rnnrewrite.check(FIXTURES / "tf1/bilstm", select=["RR1"], ignore="RR101,RR106")
    assert [finding.code for finding in report.findings] == ["RR103"]
