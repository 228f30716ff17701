"""Races rnnrewrite's outputs against the workaround: exporting with use_cudnn=False and converting that.

python -m benchmarks.race [--plot docs/reference/performance.png]
"""

import itertools
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import click
import numpy as np
import tensorflow as tf
import tf2onnx.convert
from onnxruntime.quantization import quantize_dynamic
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import rnnrewrite
from benchmarks import runtimes
from benchmarks.models import Case
from benchmarks.plot import plot
from fixtures.make import export

STREAM = "stream"

COLUMNS = {
    "default": ("portable", "generic loop"),
    "cpu": ("cpu", "generic loop"),
    "ONNX": ("onnx", "tf2onnx"),
    "ONNX against OpenVINO": ("onnx", "openvino"),
    "ONNX on OpenVINO": ("onnx on openvino", "openvino"),
    "TFLite, fixed sizes": ("fixed tflite", "tensorflow's tflite"),
    "TFLite, dynamic": ("tflite", "tensorflow's tflite"),
    "ONNX int8": ("onnx int8", "tf2onnx int8"),
    "ONNX int8 against our float32": ("onnx int8", "onnx"),
    "TFLite int8": ("fixed tflite int8", "tensorflow's tflite int8"),
}
"""Ours, and its peer."""

AGAINST_A_BASELINE = {
    "default against the baseline": ("portable", "baseline's portable"),
    "ONNX against the baseline": ("onnx", "baseline's onnx"),
}
"""These need a checkout of another release."""

_ALL_COLUMNS = COLUMNS | AGAINST_A_BASELINE


def run_tf2onnx(source, output):
    arguments, sys.argv = sys.argv, ["tf2onnx", "--saved-model", str(source), "--output", str(output)]
    try:
        tf2onnx.convert.main()
    finally:
        sys.argv = arguments
    return output


def stock_int8(source):
    output = source.with_suffix(".int8.onnx")
    quantize_dynamic(source, output, extra_options={"EnableSubgraph": True})
    return output


def ours(folder, name, **options):
    verify = "require" if options.get("samples") else "off"
    return rnnrewrite.convert(folder / "gpu", folder / name, verify=verify, force=True, **options).output


def from_baseline(checkout, folder, name):
    command = [sys.executable, "-m", "rnnrewrite", "convert", folder / "gpu", "-o", folder / name]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    subprocess.run(
        [*command, "--verify", "off"], cwd=checkout, env=environment, check=True, capture_output=True
    )
    return folder / name


def samples(folder, feed):
    """Without samples, int8 would quantize the weights alone."""
    np.savez(folder / "samples.npz", **{f"0/in/{name}": value for name, value in feed.items()})
    return folder / "samples.npz"


def dynamic_contestants(case, folder, baseline, sample):
    workaround = cache(lambda: export(case.model(use_cudnn=False), folder / "workaround"))
    export(case.model(), folder / "gpu")
    stock_onnx = cache(lambda: run_tf2onnx(workaround(), folder / "workaround.onnx"))
    our_onnx = cache(lambda: ours(folder, "ours.onnx"))
    return {
        "generic loop": lambda: runtimes.tensorflow(workaround()),
        "portable": lambda: runtimes.tensorflow(ours(folder, "portable")),
        "cpu": lambda: runtimes.tensorflow(ours(folder, "cpu", target="cpu")),
        "tf2onnx": lambda: runtimes.onnx(stock_onnx()),
        "tf2onnx int8": lambda: runtimes.onnx(stock_int8(stock_onnx())),
        "onnx int8": lambda: runtimes.onnx(
            ours(folder, "ours.int8.onnx", quantize="int8", samples=samples(folder, sample))
        ),
        "onnx": lambda: runtimes.onnx(our_onnx()),
        "openvino": lambda: runtimes.openvino(workaround()),
        "onnx on openvino": lambda: runtimes.openvino(our_onnx()),
        "tflite": lambda: runtimes.tflite(ours(folder, "ours.tflite")),
        "baseline's portable": lambda: runtimes.tensorflow(from_baseline(baseline, folder, "baseline")),
        "baseline's onnx": lambda: runtimes.onnx(from_baseline(baseline, folder, "baseline.onnx")),
    }


def fixed_contestants(case, batch, steps, folder):
    shapes = case.shapes(batch, steps)

    def tensorflows_own(*optimizations):
        model = case.model(batch, steps, use_cudnn=False)
        specs = [tf.TensorSpec(shape, name=name) for name, shape in shapes.items()]
        traced = tf.function(model).get_concrete_function(specs if case.streams else specs[0])
        # The converter fails on the loop's lists unless the variables are frozen first.
        frozen = convert_variables_to_constants_v2(traced, lower_control_flow=False)
        converter = tf.lite.TFLiteConverter.from_concrete_functions([frozen])
        converter.optimizations = list(optimizations)
        path = folder / f"workaround{batch}x{steps}-{len(optimizations)}.tflite"
        path.write_bytes(converter.convert())
        return runtimes.tflite(path)

    def our_own(quantize=None):
        name, given = f"ours{batch}x{steps}-{quantize}.tflite", samples(folder, case.feed(batch, steps))
        return runtimes.tflite(
            ours(folder, name, input_shapes=shapes, quantize=quantize, samples=quantize and given)
        )

    return {
        "tensorflow's tflite": tensorflows_own,
        "fixed tflite": our_own,
        "tensorflow's tflite int8": lambda: tensorflows_own(tf.lite.Optimize.DEFAULT),
        "fixed tflite int8": lambda: our_own("int8"),
    }


def speed_ups(case, sizes, columns, seconds, baseline):
    """Yields, for each pair of batch and steps, the peer's time over ours in each column."""
    pairs = {column: _ALL_COLUMNS[column] for column in columns}

    def built(makers):
        return {name: make() for name, make in makers.items() if any(name in pair for pair in pairs.values())}

    with tempfile.TemporaryDirectory() as scratch:
        sample = case.feed(1, max(steps for _, steps in sizes))
        dynamic = built(dynamic_contestants(case, Path(scratch), baseline, sample))
        for batch, steps in sizes:
            contestants = dynamic | built(fixed_contestants(case, batch, steps, Path(scratch)))
            feed, ratios = case.feed(batch, steps), {}
            runtimes.require_agreement(contestants, feed)
            # Two at a time: one untimed call does not win the caches back from several other runtimes.
            for column, (own, peer) in pairs.items():
                times = runtimes.race({name: contestants[name] for name in (own, peer)}, feed, seconds)
                ratios[column] = times[peer] / times[own]
            yield batch, steps, ratios


def cases_and_sizes(cells, maskings, widths, sizes):
    """A stream has no padding, and a bidirectional stack cannot stream."""
    whole = [tuple(map(int, size.split("x"))) for size in sizes if size != STREAM]
    for units, cell, masked in itertools.product(widths, cells, maskings):
        if whole:
            yield Case(cell, masked, units), whole
        if STREAM in sizes and cell != "stack" and not masked:
            yield Case(cell, masked, units, streams=True), [(1, 1)]


@click.command(help=__doc__)
@click.option("--cell", "cells", multiple=True, default=["LSTM", "GRU", "stack"])
@click.option("--masked", "maskings", type=bool, multiple=True, default=[True, False])
@click.option("--units", "widths", type=int, multiple=True, default=[128, 512])
@click.option(
    "--size",
    "sizes",
    multiple=True,
    default=["1x160", "32x160", "1x5", STREAM],
    help=f"BATCHxSTEPS, or {STREAM} for one step with the states going in and out.",
)
@click.option(
    "--column", "columns", type=click.Choice(list(_ALL_COLUMNS)), multiple=True, default=list(COLUMNS)
)
@click.option("--seconds", default=2.0, help="How long each pair is raced.")
@click.option(
    "--baseline",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="A checkout of another release, for the columns against the baseline.",
)
@click.option("--plot", "plot_path", type=click.Path(path_type=Path))
def main(cells, maskings, widths, sizes, columns, seconds, baseline, plot_path):
    if baseline is None and AGAINST_A_BASELINE.keys() & columns:
        raise click.UsageError("a column against the baseline needs --baseline")
    rows = {}
    click.echo(f"| Model | Units | Batch | Steps | {' | '.join(columns)} |\n|{' --- |' * (4 + len(columns))}")
    for case, its_sizes in cases_and_sizes(cells, maskings, widths, sizes):
        for batch, steps, ratios in speed_ups(case, its_sizes, columns, seconds, baseline):
            row = case.name, case.units, batch, "1, streamed" if case.streams else steps
            rows[row] = ratios
            click.echo(f"| {' | '.join([*map(str, row), *(f'{ratio:.2f}×' for ratio in ratios.values())])} |")
    if plot_path:
        plot(rows, plot_path)


if __name__ == "__main__":
    main()
