"""Replaces attributes of other libraries for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Afterwards an attribute that was only inherited is only inherited again."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def pinned(name: str, value: Any) -> property:
    """A class attribute that outranks what instances hold under `name`, and lets them keep it."""

    def store(instance: Any, own: Any) -> None:
        vars(instance)[name] = own

    def forget(instance: Any) -> None:
        vars(instance).pop(name, None)

    return property(lambda _: value, store, forget)
