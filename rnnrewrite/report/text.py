"""Reports for people."""

from collections.abc import Iterator

from rnnrewrite.report.escaping import lines
from rnnrewrite.results import Conversion, Verification


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def conversion(done: Conversion) -> str:
    return lines(_conversion(done))


def _conversion(done: Conversion) -> Iterator[str]:
    for finding in done.findings:
        yield f"{finding.code} {finding.layer}: {finding.problem}"
        yield f"      {'fixed' if finding.fixable else 'kept'}: {finding.remedy}"
    if not done.findings:
        yield "Nothing needed rewriting."
    yield from (f"state: feed {state.output} back as {state.input} ({state.layer})" for state in done.states)
    yield from (f"warning: {warning}" for warning in done.warnings)
    yield f"Wrote {done.output} ({done.format}, target {done.target})."
    yield verdict(done.verification)


def verdict(verification: Verification) -> str:
    if verification.status == "verified":
        return (
            f"Verified on {count(verification.samples, 'input')}: largest error {verification.max_error:.1e}."
        )
    if verification.status == "off":
        return "warning: not verified (--verify off)"
    return f"warning: could not be verified: {verification.reason}"
