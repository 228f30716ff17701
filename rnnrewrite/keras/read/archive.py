"""`.keras` archives: a zip of config.json, metadata.json, model.weights.h5 and assets."""

from __future__ import annotations

import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any
from zipfile import ZipFile

from rnnrewrite.errors import InputError
from rnnrewrite.keras.nest import parse_json
from rnnrewrite.keras.read import hdf5
from rnnrewrite.keras.storage import CONFIG, METADATA, WEIGHTS, Contents
from rnnrewrite.keras.write.containers import write_archive as write_archive
from rnnrewrite.limits import MAX_CONFIG_BYTES

if TYPE_CHECKING:
    import h5py
    from numpy.typing import NDArray

MAGIC = b"PK"


@contextmanager
def open_archive(path: Path) -> Iterator[ZipFile]:
    with ZipFile(path) as archive:
        for member in archive.infolist():
            name = PureWindowsPath(member.filename)  # It takes either slash, and knows drives.
            if name.anchor or ".." in name.parts or stat.S_ISLNK(member.external_attr >> 16):
                raise InputError(f"its member {member.filename!r} points outside the archive")
        hdf5.check_expansion(sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        for required in (CONFIG, METADATA, WEIGHTS):
            if required not in archive.namelist():
                raise InputError(f"it is a zip file without {required}, so not a whole Keras archive")
        yield archive


def read_json(archive: ZipFile, name: str) -> Any:
    with archive.open(name) as member:
        return parse_json(member.read(MAX_CONFIG_BYTES + 1), name)


def read_contents(path: Path) -> Contents:
    with open_archive(path) as archive:
        with hdf5.open_hdf5(io.BytesIO(archive.read(WEIGHTS)), path.stat().st_size) as file:
            contents = read_variables(file)
        for name in archive.namelist():
            if name.startswith("assets/") and not name.endswith("/"):
                contents.assets[_plain(name.removeprefix("assets/"))] = archive.read(name)
    return contents


def read_variables(file: h5py.File) -> Contents:
    numbered: dict[str, dict[int, NDArray[Any]]] = {}
    for path, data in hdf5.datasets(file):
        *folder, marker, index = _plain(path).split("/")
        if marker != "vars" or not index.isdigit():
            raise InputError(f"it stores {path!r} in a way that only the layer's own code can read")
        numbered.setdefault("/".join(folder), {})[int(index)] = data[...]
    return Contents({folder: [found[i] for i in range(len(found))] for folder, found in numbered.items()})


def _plain(path: str) -> str:
    """Evens out what Windows and the first releases with this format spelled differently."""
    aliases = {"_layer_checkpoint_dependencies": "layers"}
    return "/".join(aliases.get(step, step) for step in path.replace("\\", "/").split("/"))
