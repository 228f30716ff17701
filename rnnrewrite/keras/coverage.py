"""Says which of a model's layers were never checked against the release of Keras that wrote it.

Only the real release can show a difference that nobody thought of. `coverage.json` lists the layers that
benchmarks/conformance has compared with each, and is written by that suite.
"""

import json
from functools import cache
from importlib.resources import files

from rnnrewrite.keras import catalog, writers
from rnnrewrite.keras.model import KerasModel, Release
from rnnrewrite.keras.passes.upsampling import is_bilinear

_COMPUTE_NOTHING = catalog.NETWORKS | {"InputLayer", "AddLoss", "AddMetric"}
# CuDNN layers are computed from cuDNN's equations, and a Lambda is the user's own code.
_NOT_THE_RELEASES_OWN = catalog.CUDNN | {"Lambda"}


@cache
def _checked() -> dict[Release, set[str]]:
    table = json.loads(files(__package__).joinpath("coverage.json").read_text("utf-8"))
    return {Release.parse(release): set(kinds.split()) for release, kinds in table.items()}


def unchecked_kinds(model: KerasModel) -> list[str]:
    """The classes that the suite lacks for the writer, or for the checked release on either side of it."""
    writer = model.release
    line = [each for each in _checked() if _line(each) == _line(writer)]
    line.sort(key=lambda release: release.number)
    below = [each for each in line if each.number[:2] <= writer.number[:2]][-1:]
    above = [each for each in line if each.number[:2] >= writer.number[:2]][:1]
    if writer.number[:2] >= max(each.number[:2] for each in _checked()):
        return []  # Not an old writer: the reference is this very release.
    checked = set.intersection(*(_checked()[each] for each in below + above)) if below else set()
    kinds = {layer.kind for layer in model.layers() if layer.role == "builtin"}
    return sorted(kinds - checked - _COMPUTE_NOTHING - _NOT_THE_RELEASES_OWN)


def _line(release: Release) -> tuple[bool, bool, int]:
    return writers.is_standalone(release), release.on_theano, release.generation


def cautions(model: KerasModel) -> list[str]:
    """Warnings for the layers whose meaning under this writer is not known for sure."""
    found = []
    if kinds := unchecked_kinds(model):
        found.append(
            f"{', '.join(kinds)}: never compared with Keras {model.release} itself. Verification would miss "
            "a difference between that release and the installed one, so check some answers that it gave"
        )
    if str(model.release) == "2.2.4-tf" and any(map(is_bilinear, model.layers())):
        found.append(
            "bilinear UpSampling2D is taken to have half-pixel centres, as from TensorFlow 1.15 on. "
            "TensorFlow 1.13 and 1.14 had none, and write the same version number"
        )
    return found
