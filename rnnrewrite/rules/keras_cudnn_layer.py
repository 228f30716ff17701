from collections.abc import Iterator
from functools import partial

from rnnrewrite.keras.catalog import CUDNN
from rnnrewrite.keras.metadata import KerasMetadata
from rnnrewrite.keras.model import KerasModel
from rnnrewrite.keras.passes.cells import make_generic
from rnnrewrite.rules.rule import Fault, Rule, Settings


class KerasCudnnLayer(Rule[KerasModel | KerasMetadata]):
    """A Keras model has a `CuDNNLSTM` or `CuDNNGRU` layer.

    ## Why it fails

    These layers have no implementation but cuDNN's. Keras 3 does not know them and cannot open the file.
    Keras 2 opens it, and fails at the first call on anything but an NVIDIA GPU. On ROCm the call may
    succeed, but MIOpen reads the gates in another order than the one they were trained in.

    Renaming the layer is not enough. Its kernels have the shapes of a plain layer's and other contents,
    it has two biases, and its gates use `sigmoid` where old plain layers default to `hard_sigmoid`.

    ## Fix

    The layer becomes `RNN(LSTMCell(...))` or `RNN(GRUCell(..., reset_after=True))` under the same name,
    with its weights converted. The optimizer's state describes the old weights, and is dropped.

    A SavedModel's variables are never changed. There, `keras_metadata.pb` is edited so that
    `load_model` runs the layer's saved functions, which the graph rules rewrite.
    """

    code = "RR104"
    name = "keras-cudnn-layer"
    subject = (KerasModel, KerasMetadata)
    error = "No OpKernel was registered to support Op 'CudnnRNNV2'"

    def find(self, subject: KerasModel | KerasMetadata, settings: Settings, /) -> Iterator[Fault]:
        if isinstance(subject, KerasMetadata):
            for record in subject.records():
                if record.kind in CUDNN:
                    problem = f"load_model would rebuild it as {record.kind}, which runs only on cuDNN"
                    remedy = "have load_model run its saved functions"
                    yield Fault(record.owner, problem, remedy, partial(subject.revive_from_trace, record))
            return
        for member in subject.members():
            if layers := [layer for layer in member.unwrapped() if layer.is_a(*CUDNN)]:
                kind = layers[0].kind
                remedy = f"replace it with RNN({kind.removeprefix('CuDNN')}Cell) and convert its weights"
                yield Fault(
                    member.name, f"{kind} runs only on cuDNN", remedy, partial(make_generic, subject, layers)
                )
