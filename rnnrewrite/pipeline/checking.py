"""Foretells what converting one model would meet. It imports neither TensorFlow nor the user's code."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rnnrewrite.errors import RefusedError
from rnnrewrite.graph.cut import serving
from rnnrewrite.keras.code.declared import declared_names
from rnnrewrite.options import ExportOptions, ReadOptions
from rnnrewrite.pipeline.failures import our_errors
from rnnrewrite.pipeline.scaling.matching import ends_of, match_scalers
from rnnrewrite.results import CheckReport
from rnnrewrite.rules.driver import examine, parts_met_by
from rnnrewrite.rules.rule import Rule, Settings
from rnnrewrite.sources.describe_weights import describe_script
from rnnrewrite.sources.detect import Location, detect
from rnnrewrite.sources.graph_model import GraphModel
from rnnrewrite.sources.keras_tokenizer import read_keras_tokenizer
from rnnrewrite.sources.reading import Model, read_model
from rnnrewrite.sources.unpacking import unpacked
from rnnrewrite.targets import Target


def check_model(
    path: Path, target: Target, read: ReadOptions, export: ExportOptions, rules: Sequence[Rule[Any]]
) -> CheckReport:
    settings = Settings(
        target,
        read.gate_order,
        moves_text=export.tokenizer is not None,
        fixes_sizes=bool(export.input_shapes),
        supplied_code=declared_names(read.custom_objects),
        trust=read.trust,
    )
    with our_errors(path), unpacked(detect(path)) as location:
        if location.script:
            describe_script(location.script, read)  # For the faults that show without running it.
            return CheckReport(path, str(target), examine([location.script], settings, rules))
        looking = replace(read, custom_objects=None, trust=False, looks_only=True)
        model = _read_for(target, location, looking)
        if read.scalers:
            match_scalers(ends_of(model, looking), looking)
        if export.keras_tokenizer:
            read_keras_tokenizer(export.keras_tokenizer.source)
        if export.signature and isinstance(model, GraphModel):
            module, key = model.pick_signature(export.signature)
            model.modules = [serving(module, [key], twins=True)]
        return CheckReport(path, str(target), examine(parts_met_by(target, model), settings, rules))


def _read_for(target: Target, location: Location, options: ReadOptions) -> Model:
    if target.backend.needs_layers(target.backend.formats[0]) and location.as_layers() != location:
        with suppress(RefusedError):  # A SavedModel without layers is read as a graph, which a rule reports.
            return read_model(location.as_layers(), options, must_run=False)
    return read_model(location, options, must_run=False)
