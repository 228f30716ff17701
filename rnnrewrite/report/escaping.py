"""Keeps text from a model or a file name from acting on whatever displays it."""

import re
from collections.abc import Iterable

# CI runners obey these in any log: GitHub "::" at the start of a line and "##[", Azure "##vso[".
_LOG_COMMAND = re.compile(r"^(\s*):(?=:)|#(?=#(?:vso)?\[)")


def printable(text: str) -> str:
    """One line. Control and invisible characters are spelled out, and letters of any script stay."""
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return _LOG_COMMAND.sub(lambda found: f"{found[1] or ''}\\x{ord(found[0][-1]):02x}", line)


def lines(texts: Iterable[str]) -> str:
    return "".join(printable(text) + "\n" for text in texts)
