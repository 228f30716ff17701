from functools import partial
from pathlib import Path
from typing import Any

import click

from rnnrewrite import api
from rnnrewrite.cli import flags
from rnnrewrite.cli.running import Command, isolated
from rnnrewrite.options import VerifyMode
from rnnrewrite.report import text
from rnnrewrite.targets import Target


@click.command(cls=Command)
@click.argument("model", type=flags.PATH)
@click.option("-o", "--output", type=flags.PATH, required=True, metavar="OUT", help="Where to write.")
@click.option(
    "--target", type=flags.one_of(Target), help="The runtime to write for. [default: by the format]"
)
@flags.force
@click.option(
    "--verify",
    type=flags.one_of(VerifyMode),
    default="auto",
    show_default=True,
    help="If the result cannot be compared with the source, `auto` warns and `require` fails.",
)
@flags.comparing
@flags.gate_order
@flags.reading
@click.option("--opset", type=int, help="The ONNX opset.")
@click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    callback=flags.parse_shapes,
    metavar="NAME=1,128,9",
    help="Fix an input's sizes, in ONNX or TFLite. Repeat it for each input.",
)
@click.option(
    "--expose-state", is_flag=True, help="Make each forward layer's state an input and an output, to stream."
)
def convert(model: Path, output: Path, **options: Any) -> None:
    """Rewrite a model, verify the result and write it."""
    done = isolated(partial(api.convert, model, output, **options), model, output)
    click.echo(text.conversion(done), nl=False)
