"""One model of a batch: what is sent to an executor, and what it does there."""

import hashlib
import importlib.util
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rnnrewrite.batch.ledger import Receipt
from rnnrewrite.batch.pool import Pool, shared_pool
from rnnrewrite.errors import InputError, RnnRewriteError
from rnnrewrite.formats.destination import data_files
from rnnrewrite.formats.detect import detect
from rnnrewrite.results import Conversion, Outcome
from rnnrewrite.version import __version__

_FILE_OPTIONS = ("samples", "weights", "custom_objects")


@dataclass(frozen=True)
class Job:
    convert: Callable[..., Conversion]
    source: Path
    output: Path
    options: Mapping[str, Any]
    """Every keyword of `convert`."""
    timeout: float | None
    resume: bool
    earlier: Receipt | None = None

    def absolute(self) -> "Job":
        """Makes every path absolute, for a process with another working directory."""
        files = {
            name: type(self.options[name])(path.absolute()) for name, path in self.option_files().items()
        }
        options = {**self.options, **files}
        return replace(self, source=self.source.absolute(), output=self.output.absolute(), options=options)

    def option_files(self) -> dict[str, Path]:
        given = {name: Path(self.options[name]) for name in _FILE_OPTIONS if self.options[name] is not None}
        return {
            name: path for name, path in given.items() if name != "custom_objects" or path.suffix == ".py"
        }


def perform(job: Job, pool: Pool | None = None) -> tuple[Outcome, Receipt | None]:
    try:
        with (pool or shared_pool()).worker() as worker:
            return worker.call(partial(_convert_or_skip, job), job.source, job.output, job.timeout)
    except RnnRewriteError as error:
        return Outcome(job.source, job.output, "failed", error=error), None


def _convert_or_skip(job: Job) -> tuple[Outcome, Receipt]:
    # Taken first, so that a source edited during its conversion counts as changed.
    recipe = _recipe(job)
    if job.resume and job.output.exists():
        if job.earlier is not None and (job.earlier.recipe, job.earlier.result) == (recipe, _result(job)):
            return Outcome(job.source, job.output, "skipped", job.earlier.conversion), job.earlier
        if not job.options["force"]:
            raise InputError(
                f"{job.output}: exists, and is not known to be the result of this source and these options; "
                "add --force to replace it"
            )
    conversion = job.convert(job.source, job.output, **job.options)
    return Outcome(job.source, job.output, "converted", conversion), Receipt(recipe, _result(job), conversion)


def _recipe(job: Job) -> str:
    """A digest of all that the result depends on."""
    files = {name: _digest([path]) for name, path in job.option_files().items()}
    if (module := job.options["custom_objects"]) and "custom_objects" not in files:
        with suppress(ImportError, ValueError):  # `convert` says so, if the model needs it.
            if (spec := importlib.util.find_spec(module)) and spec.origin:
                files["custom_objects"] = _digest([Path(spec.origin)])
    options = {**job.options, **files, "force": None}
    recipe = [__version__, _digest(detect(job.source).paths), options]
    return hashlib.sha256(json.dumps(recipe, sort_keys=True, default=str).encode()).hexdigest()


def _result(job: Job) -> str:
    return _digest([job.output, *sorted(data_files(job.output))])


def _digest(paths: Iterable[Path]) -> str:
    """Hashes contents, since copies and checkouts make file times lie."""
    digest = hashlib.sha256()
    for top in paths:
        folders = os.walk(top, followlinks=True)
        inside = sorted(Path(folder, name) for folder, _, names in folders for name in names)
        for path in filter(Path.is_file, [top, *inside]):
            digest.update(os.fsencode(f"{path.relative_to(top).as_posix()}\0{path.stat().st_size}\0"))
            try:
                with path.open("rb") as file:
                    while block := file.read(1 << 20):
                        digest.update(block)
            except OSError as error:
                raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    return digest.hexdigest()
