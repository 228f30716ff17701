"""Tells what a path holds by its content, since suffixes lie."""

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from rnnrewrite.errors import InputError
from rnnrewrite.files import head, is_text

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_CHUNKED = "saved_model.cpb"

MODEL_SUFFIXES = (".h5", ".hdf5", ".keras", ".meta", ".model", ".pb", ".pbtxt")

_CHECKPOINT_PART = re.compile(r"\.index|\.data-\d+-of-\d+")


class Container(Enum):
    SAVED_MODEL = "SavedModel"
    KERAS = "Keras file"
    FROZEN_GRAPH = "frozen graph"
    CHECKPOINT = "TensorFlow 1 checkpoint"
    ONNX = "ONNX file"
    TFLITE = "TFLite file"


@dataclass(frozen=True)
class Source:
    container: Container
    path: Path
    """A SavedModel's folder, a checkpoint's .meta file, and otherwise the file."""

    @property
    def paths(self) -> list[Path]:
        """All that the model consists of."""
        if self.container is not Container.CHECKPOINT:
            return [self.path]
        siblings = (path for path in self.path.parent.iterdir() if path.stem == self.path.stem)
        return sorted({self.path, *(path for path in siblings if _CHECKPOINT_PART.fullmatch(path.suffix))})


def is_saved_model(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in SAVED_MODEL_FILES)


def detect(path: Path) -> Source:
    try:
        return _detect(path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None


def _detect(path: Path) -> Source:
    if path.is_dir():
        if is_saved_model(path):
            return Source(Container.SAVED_MODEL, path)
        if (path / _CHUNKED).exists():
            raise InputError(f"{path}: a SavedModel in the chunked format ({_CHUNKED}) is not supported")
        raise InputError(f"{path}: this folder is no model: it has no saved_model.pb")
    if not path.exists() and (meta := path.with_name(path.name + ".meta")).exists():
        path = meta
    start = head(path)
    if path.name in SAVED_MODEL_FILES:
        return Source(Container.SAVED_MODEL, path.parent)
    return Source(_container(path, start), path)


def _container(path: Path, start: bytes) -> Container:
    text = start.removeprefix(codecs.BOM_UTF8).lstrip()
    if start.startswith((b"\x89HDF", b"PK")) or (text.startswith(b"{") and is_text(start)):
        return Container.KERAS
    if start[4:8] == b"TFL3":
        return Container.TFLITE
    if is_text(start):
        return (
            Container.CHECKPOINT
            if text.startswith((b"meta_info_def", b"graph_def"))
            else Container.FROZEN_GRAPH
        )
    # An ONNX model starts with its IR version, a number. A graph and a meta graph start with a message.
    if start[0] == 0x08:
        return Container.ONNX
    has_weights = path.with_suffix(".index").exists() and path.suffix != ".pb"
    return Container.CHECKPOINT if path.suffix == ".meta" or has_weights else Container.FROZEN_GRAPH


def extent(model: Path) -> Path:
    """The file or folder that a model takes up, the same by whichever path it is named."""
    return Path(os.path.realpath(model.parent if model.name in SAVED_MODEL_FILES else model))


def is_searched(path: Path) -> bool:
    """Whether this is a folder of models, rather than a model."""
    return os.path.isdir(path) and not _holds_one_model(path)  # noqa: PTH112  (never raises)


def _holds_one_model(folder: Path) -> bool:
    """Even one that we cannot read, or whose graph is lost: a search must not pass over it."""
    return any(
        os.path.lexists(folder / name)
        for name in (*SAVED_MODEL_FILES, _CHUNKED, "keras_metadata.pb", "fingerprint.pb")
    )


def find_models(paths: Iterable[Path]) -> Iterator[tuple[Path, Path]]:
    """Each model, with its path within what was named. A folder that is no model itself is searched."""
    for path in paths:
        if not is_searched(path):
            named = path.parent if path.name in SAVED_MODEL_FILES else path
            yield path, Path(Path(os.path.abspath(named)).name)  # noqa: PTH100  (a link keeps its own name)
            continue
        found = list(_search(path))
        if not found:
            raise InputError(f"{path}: no model in this folder or below it")
        yield from ((model, model.relative_to(path)) for model in found)


def _search(top: Path) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}")

    for root, folders, files in os.walk(top, onerror=unreadable):
        visible = sorted(name for name in folders if not name.startswith("."))
        models = [name for name in visible if _holds_one_model(Path(root, name))]
        folders[:] = [name for name in visible if name not in models]
        named = [name for name in files if name.lower().endswith(MODEL_SUFFIXES) and not name.startswith(".")]
        named = [name for name in named if not name.endswith(".weights.h5")]
        yield from (Path(root, name) for name in sorted(models + named))
