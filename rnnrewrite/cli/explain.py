"""The commands that take no model."""

from pathlib import Path

import click

from rnnrewrite.cli.running import Command, isolated
from rnnrewrite.errors import InputError
from rnnrewrite.report.escaping import lines


@click.command(cls=Command)
@click.argument("code", required=False)
def rules(code: str | None) -> None:
    """List the rules, or explain the one with this CODE."""
    from rnnrewrite.report import catalogue

    if code is None:
        click.echo(catalogue.listing(), nl=False)
    elif rule := catalogue.BY_CODE.get(code.strip().upper()):
        click.echo(catalogue.page(rule), nl=False)
    else:
        raise InputError(f"unknown rule {code!r}: choose from {', '.join(catalogue.BY_CODE)}")


@click.command(cls=Command)
def doctor() -> None:
    """Describe this host, and the failures to expect on it."""
    from rnnrewrite.doctor import diagnose

    click.echo(lines(isolated(diagnose, Path("TensorFlow")).splitlines()), nl=False)
