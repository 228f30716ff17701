"""Makes GPU-trained TensorFlow LSTM, GRU and SimpleRNN models run anywhere, and checks the numbers."""

from rnnrewrite.api import check, convert, convert_many, inspect, verify
from rnnrewrite.errors import (
    InputError,
    InternalError,
    MismatchError,
    RefusedError,
    RnnRewriteError,
    UnverifiedError,
)
from rnnrewrite.results import (
    CheckReport,
    Conversion,
    Finding,
    Inspection,
    Outcome,
    Quantization,
    State,
    Verification,
)
from rnnrewrite.training import portable
from rnnrewrite.version import __version__

__all__ = [
    "CheckReport",
    "Conversion",
    "Finding",
    "InputError",
    "Inspection",
    "InternalError",
    "MismatchError",
    "Outcome",
    "Quantization",
    "RefusedError",
    "RnnRewriteError",
    "State",
    "UnverifiedError",
    "Verification",
    "__version__",
    "check",
    "convert",
    "convert_many",
    "inspect",
    "portable",
    "verify",
]
