from pathlib import Path

import onnxruntime

import rnnrewrite
from rnnrewrite.keras.nest import objects
from tests.keras.models import config_of

FIXTURES = Path(__file__).parents[3] / "fixtures" / "code"


def as_onnx(source, folder, *inputs, verify="require", **options):
    """The conversion, and what onnxruntime answers."""
    result = rnnrewrite.convert(source, folder / "out.onnx", verify=verify, force=True, **options)
    session = onnxruntime.InferenceSession(result.output)
    return result, session.run(
        None, dict(zip((each.name for each in session.get_inputs()), inputs, strict=True))
    )


def kinds_in(path):
    return {entry["class_name"] for entry in objects(config_of(path))}
