"""`[tool.rnnrewrite]` in pyproject.toml, found and overridden as ruff's table is."""

import codecs
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rnnrewrite.api import split_names
from rnnrewrite.errors import InputError
from rnnrewrite.options import GateOrder
from rnnrewrite.rules.selection import selected
from rnnrewrite.targets import target_named

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEYS = {"target": str, "gate-order": str, "select": list, "ignore": list}


@dataclass(frozen=True)
class _Config:
    target: str
    gate_order: str | None
    codes: list[str]


def check_options(
    model: Path, target: str | None, gate_order: str | None, select: Sequence[str], ignore: Sequence[str]
) -> dict[str, Any]:
    """The keywords for `api.check`. --select replaces the file's whole selection, and --ignore narrows it."""
    config = _nearest(model) or _nearest(Path()) or _parse({})
    codes = _codes(split_names(select) if select else ["ALL"], split_names(ignore))
    if not select:
        codes = _codes([code for code in codes if code in config.codes], [])
    return {"target": target or config.target, "gate_order": gate_order or config.gate_order, "select": codes}


def _codes(select: Sequence[str], ignore: Sequence[str]) -> list[str]:
    return [rule.code for rule in selected(select, ignore)]


def _nearest(path: Path) -> _Config | None:
    start = Path(os.path.abspath(path))  # noqa: PTH100  (a link belongs to the project that it lies in)
    for file in filter(os.path.isfile, (folder / "pyproject.toml" for folder in (start, *start.parents))):
        try:
            tools = _read(file).get("tool")
            if isinstance(tools, dict) and "rnnrewrite" in tools:
                return _parse(tools["rnnrewrite"])
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
    return None


def _read(file: Path) -> dict[str, Any]:
    try:
        data = file.read_bytes()
        # Windows editors add a byte order mark, and PowerShell writes UTF-16.
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError("not valid TOML: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"not valid TOML: {error}") from None


def _parse(table: Any) -> _Config:
    if not isinstance(table, dict):
        raise InputError("tool.rnnrewrite must be a table")
    for key, value in table.items():
        if key not in _KEYS:
            raise InputError(f"unknown key {key!r} in [tool.rnnrewrite]: choose from {', '.join(_KEYS)}")
        if not isinstance(value, _KEYS[key]) or not all(isinstance(item, str) for item in value):
            raise InputError(f"{key} must be {'a string' if _KEYS[key] is str else 'a list of strings'}")
    order = table.get("gate-order")
    return _Config(
        target_named(table.get("target", "portable").strip().lower()).name,
        None if order is None else GateOrder.parse(order.strip().lower(), "gate order"),
        _codes(split_names(table.get("select", ["ALL"])), split_names(table.get("ignore", []))),
    )
