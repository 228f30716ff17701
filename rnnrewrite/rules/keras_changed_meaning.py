from collections.abc import Iterator

from rnnrewrite.errors import RefusedError
from rnnrewrite.keras.model import KerasModel
from rnnrewrite.keras.passes.restating import changes_of_meaning
from rnnrewrite.keras.passes.wiring import READERS
from rnnrewrite.rules.rule import Fault, Rule, Settings, Severity


class KerasChangedMeaning(Rule[KerasModel]):
    """Today's Keras would compute something else from a file than the release that wrote it.

    ## Why it fails

    A Keras file holds settings and weights, and leaves the rest to the release that opens it. Releases
    differ in which layers get a mask, in what they emit at masked steps, and in the order of states. Keras
    3.16, for one, gives the second layer of a stack no mask. The file opens, and its answers are wrong.

    A file is judged against the newest release of its own generation: Keras 3.16, or tf-keras.

    ## Fix

    The model is restated so that every release agrees with its writer: masks are passed by name, and a few
    layers are taken apart. The manual's page on Keras files lists each difference.
    """

    code = "RR601"
    name = "keras-changed-meaning"
    subject = KerasModel
    error = "none: the file opens, and gives other answers"

    def find(self, model: KerasModel, settings: Settings, /) -> Iterator[Fault]:
        reader = READERS[model.release.generation][-1]
        today = f"Keras {reader.generation}.{reader.number[1]}" if reader.generation == 3 else "tf-keras"
        try:
            changes = changes_of_meaning(model, reader)
        except RefusedError as error:  # The format that is written decides whether this stops a conversion.
            yield Fault(
                model.root.name, f"means something else in {today}", str(error), severity=Severity.TOLERABLE
            )
            return
        for layer, change in changes.items():
            remedy = f"restate it to compute what Keras {model.release} did"
            yield Fault(layer, f"in {today} {change}", remedy, severity=Severity.FIXED_ON_EXPORT)
