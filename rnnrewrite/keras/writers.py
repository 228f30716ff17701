"""What each release of Keras computes, where releases read the same file differently.

Each row is a `Trait`, and a pass asks `release in TRAIT`. docs/keras.md states every row, and
benchmarks/conformance checks them against the releases themselves.
"""

from typing import NamedTuple

from rnnrewrite.keras.model import Release


class Span(NamedTuple):
    """Consecutive releases of one line."""

    standalone: bool
    since: tuple[int, ...]
    before: tuple[int, ...]


def _span(standalone: bool, since: str, before: str) -> Span:
    return Span(standalone, Release.parse(since).number, Release.parse(before).number)


def standalone(since: str = "0", before: str = "2.4") -> Span:
    """Keras as a library of its own, which ended with 2.3."""
    return _span(True, since, before)


def tf_keras(since: str = "0", before: str = "3") -> Span:
    """By the number in its files, which is TensorFlow's own only from 2.5 on."""
    return _span(False, since, before)


def keras_3(since: str = "3", before: str = "4") -> Span:
    return _span(False, since, before)


def is_standalone(release: Release) -> bool:
    return release.number < (2, 4) and not release.in_tensorflow


class Trait:
    """The releases that behave in some way."""

    def __init__(self, *spans: Span) -> None:
        self._spans = spans

    def __contains__(self, release: Release) -> bool:
        return any(
            span.standalone == is_standalone(release) and span.since <= release.number < span.before
            for span in self._spans
        )


# Which mask a layer is given, and which it passes on.
WRAPPERS_DROP_MASKS = Trait(keras_3("3.16"))
"""Recurrent layers, `Bidirectional` and `TimeDistributed` pass no mask on."""
SECOND_TENSOR_HIDES_MASK = Trait(keras_3())
"""A layer that is given more than one tensor, such as an initial state, gets no mask."""
NAMED_MASK_STOPS = Trait(keras_3(before="3.11"))
"""A mask that is given by name is not passed on."""
LISTS_DROP_MASKS = Trait(keras_3(before="3.4"))
"""A layer that takes a list, such as a merge, passes no mask on."""
MERGES_OR_MASKS = Trait(keras_3("3.4"))
"""Merges OR their masks instead of AND. `Multiply`, `Minimum` and `Maximum` skip masked values."""
HEADS_USE_MASKS = Trait(tf_keras("2.10"), keras_3())
"""`MultiHeadAttention` reads the masks of its inputs, and passes one on."""
HEADS_STRIP_MASKS = Trait(keras_3("3.8"))
"""`MultiHeadAttention` takes the masks off its inputs, so that their later readers find none."""
PREPROCESSING_KEEPS_MASKS = Trait(keras_3())
"""`Identity`, `Normalization` and `Rescaling` pass a mask on."""
TIME_DISTRIBUTED_ONLY_RELAYS = Trait(keras_3())
"""`TimeDistributed` passes on the mask that it got, whatever its layer makes of it."""

# What a recurrent layer emits at masked steps.
BIDIRECTIONAL_REPEATS = Trait(standalone(), tf_keras(before="2.2"))
"""`Bidirectional` repeats the last valid output, where others emit zeros."""
STATE_BEFORE_FIRST_STEP = Trait(standalone(before="2.2.5"), tf_keras(before="2.2"))
"""Before a row's first valid step a layer emits its initial state, where others emit zeros."""

# Arithmetic.
BIAS_ALONG_WIDTH = Trait(keras_3("3.7", "3.16"))
"""A channels-first convolution adds its bias along the width, if the output is as wide as it has filters."""
