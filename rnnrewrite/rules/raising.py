"""Brings TensorFlow 1's loops into the form that the rules read, where a target needs them lifted."""

from rnnrewrite.formats import tf1_dropout
from rnnrewrite.graph.feeds import make_placeholders
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.raising import has_dataflow, raise_dataflow
from rnnrewrite.rules.rule import Settings
from rnnrewrite.rules.unfused_loop import UnfusedLoop


def raise_loops(part: object, settings: Settings, *, must_run: bool) -> list[str]:
    """Edits a part that holds signatures alone, and returns warnings. `must_run` imports TensorFlow."""
    if not (isinstance(part, Module) and UnfusedLoop().applies(part, settings) and has_dataflow(part)):
        return []
    make_placeholders(part)
    places = tf1_dropout.switch_off_in_loops(part.top)
    raise_dataflow(part, must_run=must_run)
    return [f"dropout was switched off in {', '.join(places)}, whatever rate is fed"] if places else []
