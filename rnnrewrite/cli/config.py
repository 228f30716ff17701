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
from rnnrewrite.options import Choice, GateOrder
from rnnrewrite.rules.selection import selected
from rnnrewrite.targets import target_named

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEYS = {"target": list, "gate-order": str, "select": list, "ignore": list, "exclude": list, "fail-on": str}


class FailOn(Choice):
    ANY = "any"
    UNFIXABLE = "unfixable"


@dataclass(frozen=True)
class Config:
    targets: Sequence[str]
    gate_order: Any
    codes: list[str]
    exclude: Sequence[str]
    fail_on: str


def config_for(
    path: Path,
    targets: Sequence[str],
    gate_order: str | None,
    select: Sequence[str],
    ignore: Sequence[str],
    exclude: Sequence[str],
    fail_on: str | None,
) -> Config:
    """Lays the flags over the nearest table. --ignore and --exclude add to it, and the others replace."""
    table = _nearest(path) or _nearest(Path()) or _parse({})
    codes = _codes(split_names(select) if select else ["ALL"], split_names(ignore))
    if not select:
        codes = _codes([code for code in codes if code in table.codes], [])
    targets = list(dict.fromkeys(targets or table.targets))
    return Config(
        targets, gate_order or table.gate_order, codes, [*table.exclude, *exclude], fail_on or table.fail_on
    )


def _codes(select: Sequence[str], ignore: Sequence[str]) -> list[str]:
    return [rule.code for rule in selected(select, ignore)]


def _nearest(path: Path) -> Config | None:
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


def _parse(table: Any) -> Config:
    if not isinstance(table, dict):
        raise InputError("tool.rnnrewrite must be a table")
    if isinstance(table.get("target"), str):
        table = table | {"target": [table["target"]]}
    for key, value in table.items():
        if key not in _KEYS:
            raise InputError(f"unknown key {key!r} in [tool.rnnrewrite]: choose from {', '.join(_KEYS)}")
        if not isinstance(value, _KEYS[key]) or not all(isinstance(item, str) for item in value):
            raise InputError(f"{key} must be {'a string' if _KEYS[key] is str else 'a list of strings'}")
    order = table.get("gate-order")
    return Config(
        [target_named(name.strip().lower()).name for name in table.get("target") or ["portable"]],
        None if order is None else GateOrder.parse(order.strip().lower(), "gate order"),
        _codes(split_names(table.get("select", ["ALL"])), split_names(table.get("ignore", []))),
        table.get("exclude", []),
        FailOn.parse(table.get("fail-on", "any").strip().lower(), "fail-on"),
    )
