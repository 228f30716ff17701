"""`.keras` archives: a zip of config.json, metadata.json, model.weights.h5 and assets."""

from __future__ import annotations

import io
import json
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any
from zipfile import ZipFile, ZipInfo

from rnnrewrite.errors import InputError
from rnnrewrite.keras.catalog import FolderNames
from rnnrewrite.keras.model import Layer
from rnnrewrite.keras.nest import Config, parse_json
from rnnrewrite.keras.order import LayerOrder
from rnnrewrite.keras.read import hdf5
from rnnrewrite.keras.write.config import kind_of
from rnnrewrite.limits import MAX_CONFIG_BYTES

if TYPE_CHECKING:
    import h5py
    from numpy.typing import NDArray

MAGIC = b"PK"
CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"


@dataclass
class Contents:
    """What the objects of a model saved, by their path from the model."""

    variables: dict[str, list[NDArray[Any]]] = field(default_factory=dict)
    assets: dict[str, bytes] = field(default_factory=dict)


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


def folders(root: Layer, generation: int, order: LayerOrder) -> dict[Layer, str]:
    """Where each layer saves. One that several networks share saves where it is met first."""
    found: dict[Layer, str] = {}

    def visit(layer: Layer, folder: str) -> None:
        if layer in found:
            return
        found[layer] = folder
        for attribute, part in layer.parts.items():
            visit(part, f"{folder}/{attribute}")
        names = FolderNames()
        for inner in order(layer.network) if layer.network else ():
            uncounted = inner.role == "operation" if generation == 3 else inner in found
            if not uncounted:
                kind = kind_of(inner) if inner.network else inner.kind
                visit(inner, f"{folder}/layers/{names.next(kind)}".lstrip("/"))

    visit(root, "")
    return found


def write_archive(path: Path, version: str, config: Config, contents: Contents) -> None:
    import h5py

    weights = io.BytesIO()
    with h5py.File(weights, "w") as file:
        for folder, values in contents.variables.items():
            group = file.require_group(f"{folder}/vars")
            for index, value in enumerate(values):
                data = group.create_dataset(str(index), data=value)
                if value.dtype.kind == "V":  # HDF5 has no bfloat16, so Keras stores labelled bytes.
                    data.attrs["dtype"] = "bfloat16"
    members = {
        METADATA: json.dumps({"keras_version": version}).encode(),
        CONFIG: json.dumps(config).encode(),
        WEIGHTS: weights.getvalue(),
        **{f"assets/{name}": data for name, data in contents.assets.items()},
    }
    with ZipFile(path, "w") as archive:
        for name, data in members.items():
            member = ZipInfo(name)  # Its date is fixed, so equal models give equal files.
            member.external_attr = (stat.S_IFREG | 0o644) << 16
            archive.writestr(member, data)
