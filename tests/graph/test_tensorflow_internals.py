"""What we use of TensorFlow that it does not promise to keep. A failure here names what moved."""

import importlib
from importlib.machinery import ModuleSpec

import pytest

from rnnrewrite import InputError
from rnnrewrite.graph import protos
from tests.support import ROOT

PRIVATE = {
    "graph/ports.py": ("tensorflow.python.framework", "op_def_registry", "get"),
    "formats/saved_model.py": (
        "tensorflow.python.saved_model.pywrap_saved_model",
        "fingerprinting",
        "CreateFingerprintDef",
    ),
}


@pytest.mark.parametrize("user", PRIVATE)
def test_a_private_name_is_where_its_one_user_expects_it(user):
    package, module, name = PRIVATE[user]
    try:
        getattr(importlib.import_module(f"{package}.{module}"), name)
    except (ImportError, AttributeError):
        pytest.fail(f"TensorFlow has moved {package}.{module}.{name}; mend rnnrewrite/{user}")
    source = ROOT / "rnnrewrite"
    users = [path for path in source.rglob("*.py") if f"{package} import {module}" in path.read_text("utf-8")]
    assert users == [source / user]


@pytest.mark.parametrize(("name", "file"), protos._FILES.items())
def test_each_message_has_the_fields_of_tensorflows_own(name, file):
    theirs = getattr(importlib.import_module(f"tensorflow.{file.replace('/', '.')}_pb2"), name)
    ours = getattr(protos.messages, name)
    assert [(f.name, f.number) for f in ours.DESCRIPTOR.fields] == [
        (f.name, f.number) for f in theirs.DESCRIPTOR.fields
    ]


@pytest.mark.parametrize(
    "text", [None, "DESCRIPTOR = load('graph.binpb')", r"AddSerializedFile(b'\xff\xff')"]
)
def test_definitions_in_another_form_are_blamed_on_tensorflow(text, tmp_path, monkeypatch):
    package = tmp_path / "tensorflow"
    package.mkdir()
    if text is not None:
        (package / "changed_pb2.py").write_text(text)
    spec = ModuleSpec("tensorflow", None, origin=str(package / "__init__.py"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: spec)
    monkeypatch.setitem(protos._FILES, "Changed", "changed")
    with pytest.raises(InputError, match=r"installed TensorFlow does not define Changed.*not at fault"):
        _ = protos.messages.Changed
