"""The command line, which only wraps the API."""

from typing import Any

import click

import rnnrewrite


@click.group()
def main() -> None:
    """Makes GPU-trained TensorFlow RNNs run anywhere."""


@main.command()
@click.argument("model")
@click.option("-o", "--output", required=True)
@click.option("--target")
@click.option("--verify", default="auto")
@click.option("--inputs", multiple=True)
@click.option("--outputs", multiple=True)
@click.option("--force", is_flag=True)
def convert(model: str, output: str, **options: Any) -> None:
    """Rewrites a model."""
    try:
        click.echo(rnnrewrite.convert(model, output, **options))
    except rnnrewrite.RnnRewriteError as error:
        click.echo(error)
        raise SystemExit(error.exit_code) from None
