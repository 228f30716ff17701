"""Loops of TFLite's builtin ops, in which no tensor changes its size.

TFLite has no list to append to, and cannot update a loop's tensor in place: each iteration copies all that
changes. One loop that collects a sequence is therefore quadratic. Here a loop collects only a few blocks,
each the result of a loop inside it, so a step's output is copied a few times on each level.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from rnnrewrite.graph import ops
from rnnrewrite.graph.expr import Expr, expr, loop, op
from rnnrewrite.graph.ops import Size
from rnnrewrite.graph.values import Shape
from rnnrewrite.recurrence import Recurrence, Result
from rnnrewrite.recurrence.lower.adapters import forward_only, in_single_precision
from rnnrewrite.recurrence.lower.step import projected_inputs, step

_BLOCKS_PER_LOOP = 6
_MOST_LOOPS = 6
"""The outermost takes any number of blocks, of 7,776 steps each."""

_Block: TypeAlias = tuple[Expr, list[Expr]]
"""The outputs of some steps, as [steps * batch, width], and the states after them."""


@dataclass(frozen=True)
class Use:
    """What the model around a layer gives it and takes from it. A size that may vary is None."""

    steps: int | None
    batch: int | None
    sequence: bool
    """Something reads the outputs. If nothing does, they are left undefined."""


def lower_to_builtins(recurrence: Recurrence, use: Use) -> Result:
    return in_single_precision(forward_only(lambda forward: _Loops(forward, use).run()))(recurrence)


@dataclass(frozen=True)
class _Loops:
    recurrence: Recurrence
    use: Use

    def run(self) -> Result:
        initial = list(self.recurrence.initial)
        if not self.use.sequence and self.use.steps != 1:
            final = loop(expr(self._steps), self._carried(initial), lambda at, old: self._step(at, old)[1])
            return Result(final[0], tuple(final))
        padded, final = self._block(self._depth, expr(0), initial)
        rows = ops.part(padded, 0, 0, self._steps * self._batch, rank=2)
        return Result(ops.reshape(rows, self._steps, self._batch, self._width), tuple(final))

    @property
    def _steps(self) -> Size:
        return self.use.steps or self.recurrence.steps

    @property
    def _batch(self) -> Size:
        return self.use.batch or self.recurrence.batch

    @property
    def _width(self) -> int:
        return self.recurrence.cell.state_widths[0]

    @property
    def _depth(self) -> int:
        steps = self.use.steps
        return sum(steps is None or _BLOCKS_PER_LOOP**level < steps for level in range(_MOST_LOOPS))

    @cached_property
    def _projected(self) -> Expr:
        shape = self.use.steps, self.use.batch, self.recurrence.cell.width
        return ops.shaped(projected_inputs(self.recurrence), *shape)

    @cached_property
    def _valid(self) -> Expr:
        return ops.shaped(self.recurrence.valid, self.use.steps, self.use.batch)

    def _carried(self, states: list[Expr]) -> list[tuple[Expr, Shape | None]]:
        shapes = [(self.use.batch, width) for width in self.recurrence.cell.state_widths]
        return [(ops.shaped(state, *shape), shape) for state, shape in zip(states, shapes)]

    def _zeros(self, rows: Size) -> Expr:
        return ops.full([rows, self._width], 0, self.recurrence.dtype)

    def _step(self, at: Expr, states: list[Expr]) -> _Block:
        updated = step(self.recurrence, ops.gather(self._projected, at), states)
        if self.recurrence.mask is None:
            return updated[0], updated
        # Select copies whole rows, whereas SelectV2 would broadcast entry by entry.
        valid = ops.gather(self._valid, at)
        kept: list[Expr] = [op("Select", valid, new, old) for new, old in zip(updated, states)]
        if self.recurrence.emits_state:
            return kept[0], kept
        return op("Select", valid, updated[0], self._zeros(self._batch)), kept

    def _block(self, depth: int, first: Expr, states: list[Expr]) -> _Block:
        """Runs `depth` nested loops from step `first`. Rows past the last step are padding."""
        if depth == 0:
            return self._step(first, states)
        span = _span(depth)

        def body(index: Expr, carried: list[Expr]) -> list[Expr]:
            rows, updated = self._block(depth - 1, first + index * span, carried[1:])
            place = ops.vector(index * self._rows(depth - 1), 0)
            return [op("XlaDynamicUpdateSlice", carried[0], rows, place), *updated]

        size = self._rows(depth)
        blank = self._zeros(size), (size if isinstance(size, int) else None, self._width)
        count = self._count(depth, self._steps - first)
        rows, *final = loop(expr(count), [blank, *self._carried(states)], body)
        return rows, final

    def _count(self, depth: int, steps: Size) -> Size:
        """How many blocks the outermost of `depth` loops makes when so many steps are left."""
        span, is_open = _span(depth), depth == self._depth
        if isinstance(steps, int):
            return -(-steps // span) if is_open else min(-(-steps // span), _BLOCKS_PER_LOOP)
        blocks = steps if span == 1 else op("FloorDiv", steps + (span - 1), span)
        return blocks if is_open else op("Minimum", blocks, _BLOCKS_PER_LOOP)

    def _rows(self, depth: int) -> Size:
        """Of a block that `depth` loops make. It is smaller than usual only where it is the only one."""
        if depth == 0:
            return self._batch
        # TFLite's loops fail on a tensor without entries.
        return self._count(depth, self.use.steps or op("Maximum", self._steps, 1)) * self._rows(depth - 1)


def _span(depth: int) -> int:
    """The steps in one iteration of the outermost of `depth` loops."""
    return _BLOCKS_PER_LOOP ** (depth - 1)
