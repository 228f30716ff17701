"""Picks rules by code or prefix, as ruff does."""

from collections.abc import Sequence
from typing import Any

from rnnrewrite.errors import InputError
from rnnrewrite.rules.registry import RULES
from rnnrewrite.rules.rule import Rule


def selected(select: Sequence[str], ignore: Sequence[str]) -> list[Rule[Any]]:
    """The longest prefix of a code decides, and `ignore` wins a tie."""
    wanted, unwanted = list(map(_prefix, select)), list(map(_prefix, ignore))
    rules = [rule for rule in RULES if _longest(wanted, rule.code) > _longest(unwanted, rule.code)]
    if not rules:
        raise InputError("no rule is left selected, so nothing would be checked")
    return rules


def _prefix(selector: str) -> str:
    prefix = selector.strip().upper()
    if prefix == "ALL":
        return ""
    if not prefix or not any(rule.code.startswith(prefix) for rule in RULES):
        raise InputError(f"unknown rule selector {selector!r}; `rnnrewrite rules` lists the codes")
    return prefix


def _longest(prefixes: list[str], code: str) -> int:
    return max((len(prefix) for prefix in prefixes if code.startswith(prefix)), default=-1)
