"""What a source means, worked out without any rule, lifter or lowering."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnrewrite.runner import Runner, Units

_EXPLOSION = 1e4
"""A layer whose output exceeds its input by this factor has a state that grows without bound."""


class Masks(Enum):
    """What a reference makes of a mask that does not fit its sequence."""

    AS_SAVED = auto()
    EXTENDED = auto()
    """Missing steps count as masked, as in a result that is written from layers."""
    FITTED = auto()
    """It has the whole meaning that it has in a converted graph."""


@dataclass(frozen=True)
class Noise:
    """Moves each value by a share of itself, up or down."""

    share: float = 0
    seed: int = 0

    def added_to(self, tensor: NDArray[Any]) -> NDArray[Any]:
        if not self.share:
            return tensor
        signs = np.random.default_rng(self.seed).integers(2, size=tensor.shape, dtype=np.int8) * 2 - 1
        with np.errstate(over="ignore"):
            return np.asarray(tensor * (1 + self.share * signs)).astype(tensor.dtype)


@dataclass(eq=False)
class Probe:
    """Watches what enters and leaves one recurrent layer of a running source, and can disturb it."""

    layer: str
    is_output: bool = False
    """What the layer gives is among the model's outputs, so an error in it shows without a test."""
    steps: int | None = None
    """Of its latest input, if it reads a sequence."""
    width: int | None = None
    """Of the narrowest tensor that it gave. None until it has run."""
    gave_signal: bool = False
    """It has given something other than zeros."""
    exploded: bool = False
    """On its latest input."""
    input_noise: Noise = Noise()
    output_noise: Noise = Noise()
    _largest_input: float = 1

    def entering(self, time_axis: int, sequence: NDArray[Any]) -> NDArray[Any]:
        self.steps, self.exploded = sequence.shape[time_axis], False
        self._largest_input = float(np.abs(sequence).max(initial=1))
        return self.input_noise.added_to(sequence)

    def leaving(self, tensor: NDArray[Any]) -> NDArray[Any]:
        width = max(tensor.shape[-1], 1) if tensor.ndim else 1
        self.width = min(width, self.width or width)
        largest = float(np.abs(tensor).max(initial=0))
        self.gave_signal |= largest > 0
        self.exploded |= (
            math.isfinite(self._largest_input) and not largest <= _EXPLOSION * self._largest_input
        )
        return self.output_noise.added_to(tensor)


@dataclass(frozen=True)
class Reference(Runner):
    """A running source, with what is known of its inside."""

    precision: str = "float32"
    """The coarsest float type computed in: float32, float16 or bfloat16. It sets the tolerance."""
    ops: frozenset[str] | None = None
    """The TensorFlow ops that it may run. None for the formats that have none."""
    probes: Sequence[Probe] = ()
    snapshot: Callable[[], Callable[[], None]] | None = None
    """If it keeps state: returns a function that puts the state back to what it is now."""
    caveats: tuple[str, ...] = ()
    """What it shares with the conversion, so that a mistake there would be on both sides."""
    lengths: tuple[int, ...] = ()
    """Numbers of steps that its graph may be unrolled for, although its inputs leave the length open."""
    output_units: Mapping[str, Units] = field(default_factory=dict)
    """The outputs that are raw, with a scaler between the model and them."""

    @contextmanager
    def restoring_state(self) -> Iterator[None]:
        """Leaves a stateful source as the block found it, so that it can serve another comparison."""
        restore = self.snapshot() if self.snapshot else None
        try:
            yield
        finally:
            if restore:
                restore()

    @property
    def may_be_random(self) -> bool:
        return self.ops is None or any(map(is_random, self.ops))


def is_random(op: str) -> bool:
    return any(word in op for word in ("Random", "Multinomial", "TruncatedNormal", "PyFunc"))
