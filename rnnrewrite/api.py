"""The public functions. They check their arguments, and import the rest when called."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeAlias

from rnnrewrite.errors import InputError, RnnRewriteError, brief
from rnnrewrite.options import ExportOptions, Options, ReadOptions, VerifyMode, VerifyOptions
from rnnrewrite.results import CheckReport, Conversion, Verification
from rnnrewrite.targets import Format, GateOrder, Target

StrPath: TypeAlias = str | os.PathLike[str]


def check(
    model: StrPath, *, target: str = "portable", gate_order: Literal["cudnn", "miopen"] | None = None
) -> CheckReport:
    """Lists what would keep a model from running on the target. Imports no TensorFlow."""
    from rnnrewrite.formats.detect import detect
    from rnnrewrite.formats.graph_model import GraphModel
    from rnnrewrite.formats.reading import read_model
    from rnnrewrite.rules.driver import examine
    from rnnrewrite.rules.rule import Settings

    settings = Settings(Target.parse(target, "target"), _gate_order(gate_order))
    with _our_errors(model):
        loaded = read_model(detect(Path(model)), ReadOptions(), must_run=False)
        parts = loaded.parts_for(settings.target) if isinstance(loaded, GraphModel) else [loaded]
        return CheckReport(Path(model), str(settings.target), examine(parts, settings))


def convert(
    model: StrPath,
    output: StrPath,
    *,
    target: str | None = None,
    verify: Literal["auto", "require", "off"] = "auto",
    samples: StrPath | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    force: bool = False,
    gate_order: Literal["cudnn", "miopen"] | None = None,
    signature: str | None = None,
    opset: int | None = None,
    inputs: Iterable[str] = (),
    outputs: Iterable[str] = (),
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    expose_state: bool = False,
    weights: StrPath | None = None,
    custom_objects: Mapping[str, Any] | str | None = None,
    trust: bool = False,
) -> Conversion:
    """Rewrites a model, verifies the result and writes it. The output's suffix picks the format.

    The keywords mean what the flags of `rnnrewrite convert` do. Raises `InputError`, `RefusedError`,
    `MismatchError` or `UnverifiedError`, and then nothing has been written.
    """
    from rnnrewrite import pipeline

    format = Format.of_output(Path(output))
    options = Options(
        format.targets[0] if target is None else Target.parse(target, "target"),
        ReadOptions(
            _path(weights), _names(inputs), _names(outputs), _gate_order(gate_order), custom_objects, trust
        ),
        ExportOptions(signature, opset, _shapes(input_shapes or {}), expose_state),
        _verify_options(verify, samples, atol, rtol),
        force,
    )
    with _our_errors(model):
        return pipeline.convert(Path(model), Path(output), format, options)


def verify(
    source: StrPath,
    converted: StrPath,
    *,
    samples: StrPath | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    gate_order: Literal["cudnn", "miopen"] | None = None,
    signature: str | None = None,
    inputs: Iterable[str] = (),
    outputs: Iterable[str] = (),
    weights: StrPath | None = None,
    custom_objects: Mapping[str, Any] | str | None = None,
    trust: bool = False,
) -> Verification:
    """Compares two models of any supported formats. Raises `MismatchError` if their answers differ."""
    from rnnrewrite.formats.detect import detect
    from rnnrewrite.verify.models import Side, Streaming, verify_models

    read = ReadOptions(
        _path(weights), _names(inputs), _names(outputs), _gate_order(gate_order), custom_objects, trust
    )
    options = _verify_options("auto", samples, atol, rtol)
    with _our_errors(source):
        sides = Side(detect(Path(source)).path, read, signature), Side(detect(Path(converted)).path, read)
        return verify_models(*sides, options, Streaming(guessed=True))


@contextmanager
def _our_errors(model: StrPath) -> Iterator[None]:
    """A damaged file can trip any library in any way. Callers still get one family of exceptions."""
    try:
        yield
    except RnnRewriteError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {brief(error)}"
        raise InputError(
            f"{model}: cannot be processed ({cause}). It is damaged, or this is a bug"
        ) from error


def _path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path)


def _names(names: Iterable[str]) -> tuple[str, ...]:
    """Each entry may hold several, separated by commas, as in tf2onnx."""
    entries = [names] if isinstance(names, str) else names
    return tuple(name.strip() for entry in entries for name in entry.split(",") if name.strip())


def _gate_order(name: str | None) -> GateOrder | None:
    return None if name is None else GateOrder.parse(name, "gate order")


def _shapes(shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    for name, shape in shapes.items():
        if not all(isinstance(size, int) and size > 0 for size in shape):
            raise InputError(f"the shape of {name!r} must hold whole numbers above zero, not {list(shape)}")
    return {name.removesuffix(":0"): tuple(shape) for name, shape in shapes.items()}


def _verify_options(
    mode: str, samples: StrPath | None, atol: float | None, rtol: float | None
) -> VerifyOptions:
    for name, tolerance in (("atol", atol), ("rtol", rtol)):
        if tolerance is not None and not 0 <= tolerance < float("inf"):
            raise InputError(f"{name} must be a finite number that is not negative, not {tolerance}")
    options = VerifyOptions(VerifyMode.parse(mode, "verify mode"), _path(samples), atol, rtol)
    if options.mode is VerifyMode.OFF and samples is not None:
        raise InputError("--samples has no use with --verify off")
    return options
