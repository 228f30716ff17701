"""Makes GPU-trained TensorFlow LSTM, GRU and SimpleRNN models run anywhere, and checks the numbers."""

import rnnrewrite.verify  # isort: skip
from rnnrewrite.api import check, convert, verify
from rnnrewrite.errors import InputError, MismatchError, RefusedError, RnnRewriteError, UnverifiedError
from rnnrewrite.results import CheckReport, Conversion, Finding, State, Verification
from rnnrewrite.training import portable
from rnnrewrite.version import __version__

__all__ = [
    "CheckReport",
    "Conversion",
    "Finding",
    "InputError",
    "MismatchError",
    "RefusedError",
    "RnnRewriteError",
    "State",
    "UnverifiedError",
    "Verification",
    "__version__",
    "check",
    "convert",
    "portable",
    "verify",
]
