"""Runs the rules as Grappler runs its passes: in a fixed order, for a bounded number of rounds, with a
structural check after each. Unlike in Grappler, a pass that fails stops the run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from rnnrewrite.backends import Silent
from rnnrewrite.errors import InternalError, RefusedError, RnnRewriteError
from rnnrewrite.graph.cut import serving
from rnnrewrite.graph.lint import lint
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.shortcuts import leave_out_shortcuts
from rnnrewrite.graph.transposes import cancel_transposes
from rnnrewrite.keras.model import KerasModel
from rnnrewrite.recurrence import NotLiftable
from rnnrewrite.results import Finding
from rnnrewrite.rules.registry import RULES
from rnnrewrite.rules.rule import Fault, Rule, Settings, Severity
from rnnrewrite.rules.unfused_loop import UnfusedLoop, is_wanted
from rnnrewrite.sources.reading import Model
from rnnrewrite.sources.tf1.loops import raise_loops
from rnnrewrite.targets import Capability, Target

_MAX_ROUNDS = 3


@dataclass
class Journal:
    """Findings and warnings, one per layer."""

    notes: list[str] = field(default_factory=list)
    _findings: dict[tuple[str, str], Finding] = field(default_factory=dict)
    _warnings: dict[str, None] = field(default_factory=dict)

    def record(self, rule: Rule[Any], fault: Fault, settings: Settings) -> None:
        fixable = fault.fix is not None or fault.severity is Severity.FIXED_ON_EXPORT
        blocking = not fixable and fault.severity is Severity.FATAL
        error = fault.error or rule.error_for(settings.target)
        effect = error.effect if isinstance(error, Silent) else None
        message = error if isinstance(error, str) else f"none: {effect}"
        finding = Finding(
            rule.code, rule.name, fault.layer, fault.problem, message, fixable, fault.remedy, blocking, effect
        )
        # Of a layer's faults, the worst stands for all.
        known = self._findings.get((rule.code, fault.layer), finding)
        self._findings[rule.code, fault.layer] = max(
            known, finding, key=lambda each: (each.blocking, not each.fixable)
        )
        self.warn(*(f"{fault.layer}: {warning}" for warning in fault.warnings))

    def warn(self, *warnings: str) -> None:
        self._warnings.update(dict.fromkeys(warnings))

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(finding for _, finding in sorted(self._findings.items()))

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(self._warnings)


def parts_met_by(target: Target, model: Model) -> list[object]:
    """Lists what a target would meet of a model. Other runtimes than TensorFlow get the signatures alone."""
    if isinstance(model, KerasModel):
        return [model]
    if target.has(Capability.TENSORFLOW):
        return model.parts
    return [serving(module, module.signatures, twins=True) for module in model.modules]


def examine(
    parts: Sequence[object], settings: Settings, rules: Sequence[Rule[Any]] = RULES
) -> tuple[Finding, ...]:
    journal, settings = Journal(), _heeding_xla(parts, settings)
    if not settings.target.has(Capability.TENSORFLOW):
        for module in _modules_to_lift(parts, settings):
            leave_out_shortcuts(module, lambda node: is_wanted(node, settings))
            raise_loops(module, must_run=False)
    for rule in rules:
        for part in parts:
            # Not `applies`, by which a rule may also skip or improve a part for `convert` alone.
            if isinstance(part, rule.subject) and rule.concerns(settings.target):
                with _blamed(rule):
                    for fault in rule.find(part, settings):
                        if fault.severity is not Severity.HARMLESS:
                            journal.record(rule, fault, settings)
    return journal.findings


def rewrite(parts: Sequence[object], settings: Settings, journal: Journal) -> None:
    """Edits the parts in place."""
    settings = _heeding_xla(parts, settings)
    for module in _modules_to_lift(parts, settings):
        leave_out_shortcuts(module, lambda node: is_wanted(node, settings))
        if settings.defer_lowering:
            journal.warn(*raise_loops(module, must_run=True))
    for _ in range(_MAX_ROUNDS):
        changed = False
        for rule, part in product(RULES, parts):
            if rule.applies(part, settings):
                changed |= _run_pass(rule, part, settings, journal)
        if not changed:
            return
    raise InternalError(f"the rewrites did not settle in {_MAX_ROUNDS} rounds; this is a bug in rnnrewrite")


def _heeding_xla(parts: Sequence[object], settings: Settings) -> Settings:
    if not any(isinstance(part, Module) and part.must_compile for part in parts):
        return settings
    return replace(settings, target=replace(settings.target, backend=settings.target.backend.under_xla()))


def _modules_to_lift(parts: Sequence[object], settings: Settings) -> list[Module]:
    """Lists the modules whose loops the rules will lift. Those loops must first be in their plain form."""
    return [part for part in parts if isinstance(part, Module) and UnfusedLoop().applies(part, settings)]


def _run_pass(rule: Rule[Any], part: object, settings: Settings, journal: Journal) -> bool:
    with _blamed(rule):
        faults = list(rule.find(part, settings))
        refusals = [fault for fault in faults if fault.severity is Severity.FATAL and not fault.fix]
        if refusals:
            reasons = {
                fault.layer: f"{rule.code} {fault.layer} {fault.problem}: {fault.remedy}"
                for fault in refusals
            }
            ops = [fault.op for fault in refusals if fault.op]
            raise RefusedError("; ".join(reasons.values()), ops=ops, layers=reasons)
        for fault in faults:
            journal.record(rule, fault, settings)
            if fault.fix is not None:
                fault.fix()
        if isinstance(part, Module):
            edited = part.settle()
            for graph in edited:
                cancel_transposes(graph)
            part.settle()
            lint(edited)
    return any(fault.fix for fault in faults)


@contextmanager
def _blamed(rule: Rule[Any]) -> Iterator[None]:
    try:
        yield
    except RnnRewriteError:
        raise
    except NotLiftable as reason:
        raise RefusedError(f"{rule.code} {rule.name}: {reason}") from reason
    except Exception as error:
        raise InternalError.of(error, f"{rule.code} {rule.name}: ") from error
