from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from rnnrewrite import api
from rnnrewrite.cli import flags
from rnnrewrite.cli.running import Command, complain
from rnnrewrite.errors import InputError, RnnRewriteError
from rnnrewrite.report import Gate
from rnnrewrite.targets import TARGETS


@click.command(cls=Command)
@flags.models
@click.option("--target", type=flags.one_of(TARGETS), help="The runtime to check for. [default: portable]")
@click.option(
    "--format",
    type=click.Choice(["text", "json", "sarif", "github"], case_sensitive=False),
    default="text",
    show_default=True,
    help="The form of the report.",
)
@click.option("--select", multiple=True, metavar="CODES", help="Only these rules, by code or prefix.")
@click.option("--ignore", multiple=True, metavar="CODES", help="Not these rules, by code or prefix.")
@flags.gate_order
def check(models: tuple[Path, ...], format: str, **given: Any) -> int:
    """List what would keep models from running on a target.

    A MODEL is a file, a SavedModel or a folder to search. Defaults come from `[tool.rnnrewrite]` in the
    nearest pyproject.toml. TensorFlow is not imported.
    """
    from rnnrewrite.cli.config import check_options
    from rnnrewrite.report import github, json, sarif, text

    seen = Gate()
    # Options first, so that a fault in them is told once and before any work.
    for model, options in [(model, check_options(model, **given)) for model in _models(models, seen)]:
        try:
            seen.reports.append(api.check(model, **options))
        except RnnRewriteError as error:
            _note_unusable(model, error, seen)
    render = {"text": text.gate, "json": json.gate, "sarif": sarif.gate, "github": github.gate}[format]
    click.echo(render(seen), nl=False)
    return InputError.exit_code if seen.unusable else int(any(report.findings for report in seen.reports))


def _models(paths: Sequence[Path], seen: Gate) -> Iterator[Path]:
    """Each once, however often it is named."""
    from rnnrewrite.formats.detect import extent, find_models

    places = set()
    for path in paths:
        try:
            for model, _ in find_models([path]):
                if extent(model) not in places:
                    places.add(extent(model))
                    yield model
        except InputError as error:
            _note_unusable(path, error, seen)


def _note_unusable(path: Path, error: RnnRewriteError, seen: Gate) -> None:
    seen.unusable[path] = str(error)
    complain(error, path)
