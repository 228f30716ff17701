"""The one family of exceptions that rnnrewrite raises."""


class RnnRewriteError(Exception):
    """Base class. `exit_code` is what the command line exits with."""

    exit_code = 1


class InputError(RnnRewriteError):
    """A file, a destination or an option cannot be used."""

    exit_code = 2


class InternalError(InputError):
    """Something failed that no check foresaw. It is a bug in rnnrewrite."""

    @classmethod
    def of(cls, error: BaseException, where: str = "") -> "InternalError":
        cause = f"{type(error).__name__}: {brief(error)}"
        return cls(f"{where}internal error ({cause}). This is a bug in rnnrewrite; --debug shows where")


class RefusedError(RnnRewriteError):
    """The model cannot be rewritten exactly, or the format cannot express it."""


class MismatchError(RnnRewriteError):
    """Two models that should agree gave different answers."""


class UnverifiedError(RnnRewriteError):
    """Verification was required, and could not be carried out."""


def brief(error: BaseException, limit: int = 300) -> str:
    """Another library's error on one line, without the Python stack that TensorFlow pastes in."""
    text = str(getattr(error, "message", "") or error)
    if "Detected at node" in text:
        noise = (" ", "\t", "Detected at node", "Node: ", "Graph execution error", "Original stack trace")
        text = "\n".join(line for line in text.splitlines() if not line.startswith(noise))
    text = " ".join(text.split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
