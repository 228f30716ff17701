"""Plants an error in every recurrence that a conversion makes, whichever backend lowers it."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from rnnrewrite.graph import ops
from rnnrewrite.rules import rewiring


def _reweighted(recurrence, **weights):
    return replace(recurrence, weights=replace(recurrence.weights, **weights))


def _swapped_gates(recurrence):
    if (count := recurrence.cell.kind.gates) == 1:
        return recurrence
    first, second, *others = ops.split(recurrence.weights.recurrent_kernel, count, 1)
    return _reweighted(recurrence, recurrent_kernel=ops.concat([second, first, *others], 1))


ERRORS = {
    "swapped gates": _swapped_gates,
    "a dropped mask": lambda given: given if given.mask is None else replace(given, mask=None),
    "a reversed direction": lambda given: replace(given, backward=not given.backward),
    "a lost bias": lambda given: _reweighted(given, bias=given.weights.bias * 0),
    "a stale state": lambda given: replace(given, initial=tuple(state + 0.25 for state in given.initial)),
}


@contextmanager
def planted(error):
    """Yields a list that gains an entry for each recurrence that the error changed."""
    changed = []

    def damaging(lower):
        def damaged(recurrence):
            wrong = error(recurrence)
            changed.extend([wrong] if wrong is not recurrence else [])
            return lower(wrong)

        return damaged

    stock = rewiring._lowering
    with mock.patch.object(rewiring, "_lowering", lambda settings: damaging(stock(settings))):
        yield changed
