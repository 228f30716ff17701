from collections.abc import Iterator
from functools import partial

from rnnrewrite.keras.metadata import KerasMetadata
from rnnrewrite.keras.model import KerasModel
from rnnrewrite.keras.passes.layout import emits_nchw, nchw_layers, to_channels_last
from rnnrewrite.rules.rule import Fault, Rule, Settings
from rnnrewrite.targets import Capability

_PROBLEM = "Keras builds it with channels-first ops"


class KerasChannelsFirst(Rule[KerasModel | KerasMetadata]):
    """A Keras layer runs a convolution, pooling or batch normalisation in the channels-first layout.

    ## Why it fails

    TensorFlow's stock CPU kernels accept only channels-last. oneDNN hides this on x86, so the model
    passes its tests there and fails on ARM, or under `TF_ENABLE_ONEDNN_OPTS=0`.

    ## Fix

    The layer becomes `channels_last` with the same weights, between two `Permute` layers, so the model's
    inputs and outputs keep their shapes. Neighbouring layers change with it, and the permutations between
    them cancel.

    In a Keras 2 SavedModel no layer can be added. There, `keras_metadata.pb` is edited so that
    `load_model` runs the layer's saved functions, which the graph rules rewrite.

    Keras 3.7 to 3.15 add a channels-first convolution's bias along the width when the output is as wide
    as the layer has filters. No stock layer computes that, so such a layer is refused.
    """

    code = "RR202"
    name = "keras-channels-first"
    subject = (KerasModel, KerasMetadata)
    spared_by = Capability.GPU
    error = "The Conv2D op currently only supports the NHWC tensor format on the CPU"

    def find(self, subject: KerasModel | KerasMetadata, settings: Settings, /) -> Iterator[Fault]:
        if isinstance(subject, KerasModel):
            for layer, obstacle in nchw_layers(subject).items():
                fix = None if obstacle else partial(to_channels_last, subject)
                yield Fault(layer.name, _PROBLEM, obstacle or "make it channels_last between transposes", fix)
            return
        for record in subject.records():
            if not emits_nchw(record.kind, record.config, record.input_rank, generation=2):
                continue
            if record.kind == "BatchNormalization":
                remedy = "have load_model build it unfused"
                fix = partial(subject.configure, record, fused=False)
            else:
                remedy = "have load_model run its saved functions"
                fix = partial(subject.revive_from_trace, record)
            yield Fault(record.owner, _PROBLEM, remedy, fix)
