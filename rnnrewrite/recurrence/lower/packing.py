"""Runs any mask on a kernel that knows only lengths.

Each row's valid steps move to the front, in order. After the kernel has run, each step fetches its
output by the running count of valid steps.
"""

from dataclasses import dataclass
from functools import cached_property

from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, op
from rnnrewrite.graph.values import INT32
from rnnrewrite.recurrence import Recurrence


@dataclass(frozen=True)
class Packing:
    recurrence: Recurrence

    @cached_property
    def _flags(self) -> Expr:
        return ops.cast(self.recurrence.valid, INT32)

    @cached_property
    def _counts(self) -> Expr:
        """How many valid steps a row has had, this one included, as [steps, batch]."""
        return ops.running_count(self.recurrence.valid)

    @cached_property
    def lengths(self) -> Expr:
        return op("Sum", self._flags, 0)

    def _rows(self, steps: Expr) -> Expr:
        """Where each row's given step lies, once steps and batch are one axis."""
        return steps * self.recurrence.batch + ops.indices(self.recurrence.batch)

    @cached_property
    def inputs(self) -> Expr:
        """The inputs with the valid steps first. What follows a row's valid steps is arbitrary."""
        recurrence = self.recurrence
        if recurrence.right_padded:
            return recurrence.inputs
        steps, batch = recurrence.steps, recurrence.batch
        # Masked steps go behind the valid ones, which makes this a permutation.
        masked_before = ops.expand(ops.indices(steps), 1) - self._counts
        places = self._rows(ops.select(recurrence.valid, self._counts - 1, self.lengths + masked_before))
        every = ops.indices(steps * batch)
        sources = op("TensorScatterUpdate", every, ops.reshape(places, -1, 1), every)
        rows = ops.reshape(recurrence.inputs, -1, ops.size(recurrence.inputs, 2))
        return ops.gather(rows, ops.reshape(sources, steps, -1))

    def _fetch(self, first: Expr, packed: Expr, counts: Expr, width: int) -> Expr:
        """Each row's value after its `counts` steps, and `first` after none."""
        return ops.gather(ops.concat([first, ops.reshape(packed, -1, width)], 0), self._rows(counts))

    def outputs(self, packed: Expr) -> Expr:
        """Puts the kernel's outputs back in place. Within a row's length it ran in the layer's direction."""
        recurrence, width = self.recurrence, self.recurrence.cell.state_widths[0]
        if not recurrence.emits_state:
            zeros = ops.full([recurrence.batch, width], 0, recurrence.dtype)
            return self._fetch(zeros, packed, self._counts * self._flags, width)
        counts = self._counts
        if recurrence.backward:
            # A masked step holds the state of the next valid one, if there is any.
            following = counts + (1 - self._flags)
            counts = ops.select(op("Greater", following, self.lengths), 0, following)
        return self._fetch(recurrence.initial[0], packed, counts, width)

    def final(self, initial: Expr, packed: Expr, width: int) -> Expr:
        """A final state, from a forward kernel's state at every step."""
        last = ops.gather(ops.reshape(packed, -1, width), self._rows(op("Maximum", self.lengths, 1) - 1))
        return self.unless_empty(last, initial)

    def unless_empty(self, final: Expr, initial: Expr) -> Expr:
        """Gives a row without steps its initial state, on which runtimes disagree."""
        return ops.select(ops.expand(op("Greater", self.lengths, 0), 1), final, initial)
