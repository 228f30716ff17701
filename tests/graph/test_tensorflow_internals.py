"""What we use of TensorFlow that it does not promise to keep. A failure here names what moved."""

import ast
import importlib
import re
from collections import defaultdict
from importlib.machinery import ModuleSpec

import pytest

from rnnrewrite import InputError
from rnnrewrite.graph import protos
from tests.support import ROOT


def private_names():
    """The modules that import each private name of TensorFlow, by package and name."""
    users = defaultdict(set)
    for path in (ROOT / "rnnrewrite").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and re.match(
                r"tensorflow\.(\w+\.)?python", node.module or ""
            ):
                for alias in node.names:
                    users[node.module, alias.name].add(path.relative_to(ROOT).as_posix())
    return dict(sorted(users.items()))


PRIVATE = private_names()
ATTRIBUTES = {"op_def_registry": "get", "fingerprinting": "CreateFingerprintDef"}


@pytest.mark.parametrize(("package", "name"), PRIVATE)
def test_a_private_name_is_where_its_one_user_expects_it(package, name):
    user, *others = sorted(PRIVATE[package, name])
    assert not others, f"{name} is private to TensorFlow, so only {user} should import it"
    try:
        found = getattr(__import__(package, fromlist=[name]), name)
        getattr(found, ATTRIBUTES.get(name, "__name__"))
    except (ImportError, AttributeError) as error:
        pytest.fail(f"TensorFlow has moved or changed {package}.{name} ({error}); mend {user}")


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
