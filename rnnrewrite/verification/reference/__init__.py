"""What a source means, worked out without any rule, lifter or lowering."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnrewrite.runner import Runner


@dataclass(eq=False)
class Probe:
    """Watches what enters and leaves one recurrent layer of a running source, and can disturb it."""

    layer: str
    steps: int | None = None
    """Of its latest input, if it reads a sequence."""
    width: int | None = None
    """Of the narrowest tensor that it gave. None until it has run."""
    input_noise: float = 0
    output_noise: float = 0
    """Each value moves by this share of itself, up or down."""

    def entering(self, time_axis: int, sequence: NDArray[Any]) -> NDArray[Any]:
        self.steps = sequence.shape[time_axis]
        return disturbed(sequence, self.input_noise)

    def leaving(self, tensor: NDArray[Any]) -> NDArray[Any]:
        width = max(tensor.shape[-1], 1) if tensor.ndim else 1
        self.width = min(width, self.width or width)
        return disturbed(tensor, self.output_noise)


def disturbed(tensor: NDArray[Any], noise: float) -> NDArray[Any]:
    if not noise:
        return tensor
    signs = np.random.default_rng(0).integers(2, size=tensor.shape, dtype=np.int8) * 2 - 1
    with np.errstate(over="ignore"):
        return np.asarray(tensor * (1 + noise * signs)).astype(tensor.dtype)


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

    @property
    def may_be_random(self) -> bool:
        return self.ops is None or any(map(is_random, self.ops))


def is_random(op: str) -> bool:
    return any(word in op for word in ("Random", "Multinomial", "TruncatedNormal", "PyFunc"))
