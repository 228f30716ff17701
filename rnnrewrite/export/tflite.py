"""Writes TFLite, with builtin ops only."""

from pathlib import Path

from rnnrewrite.errors import RefusedError
from rnnrewrite.export.frozen import Frozen


def write_tflite(frozen: Frozen, path: Path) -> None:
    raise RefusedError("this version cannot write TFLite")
