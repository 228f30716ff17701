"""Keras's own layers, as far as they can be known without importing it."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rnnrewrite.keras.nest import Config


def _kinds(names: str) -> frozenset[str]:
    """Names separated by spaces, with # for each spatial rank."""
    return frozenset(name.replace("#", f"{rank}D") for name in names.split() for rank in (1, 2, 3))


CUDNN = _kinds("CuDNNLSTM CuDNNGRU")
RECURRENT = CUDNN | _kinds("LSTM GRU SimpleRNN RNN")
CONV_LSTM = _kinds("ConvLSTM#")
CELLS = _kinds("LSTMCell GRUCell SimpleRNNCell")
CONVOLUTIONS = _kinds("Conv# Conv#Transpose DepthwiseConv# SeparableConv#")
POOLING = _kinds("MaxPooling# AveragePooling#")
GLOBAL_POOLING = _kinds("GlobalMaxPooling# GlobalAveragePooling#")
RESAMPLING = _kinds("Cropping# UpSampling# ZeroPadding#")
MERGES = _kinds("Add Average Maximum Minimum Multiply Subtract")
ATTENTION = _kinds("Attention AdditiveAttention")
HEADED_ATTENTION = _kinds("MultiHeadAttention GroupedQueryAttention")
LOOKUPS = _kinds("IntegerLookup StringLookup TextVectorization")
NETWORKS = _kinds("Functional Model Sequential")
ELEMENTWISE = _kinds("Activation ELU LeakyReLU ReLU ThresholdedReLU Dropout GaussianDropout GaussianNoise")
KEEPS_MASK = ELEMENTWISE | _kinds(
    "ActivityRegularization AlphaDropout BatchNormalization Dense GroupNormalization LayerNormalization "
    "PReLU Softmax SpatialDropout# UnitNormalization"
)
KEEPS_MASK_IN_KERAS_3 = _kinds("Identity Normalization Rescaling")
KERAS_2_OPERATIONS = _kinds("TFOpLambda SlicingOpLambda InstanceProperty InstanceMethod ClassMethod")

OPERATION_MODULES = {
    **dict.fromkeys(_kinds("Cast ConvertToTensor Slice StopGradient Unstack"), "core"),
    **dict.fromkeys(
        _kinds("Elu Gelu LeakyRelu LogSoftmax Normalize OneHot Relu Sigmoid Silu Softmax Softplus"), "nn"
    ),
    **dict.fromkeys(_kinds("Erf Logsumexp Rsqrt TopK"), "math"),
}
"""Where Keras 3 keeps the operations that are not NumPy's."""

_WEIGHTLESS = (
    (POOLING | GLOBAL_POOLING | RESAMPLING | MERGES | ELEMENTWISE)
    | _kinds("ActivityRegularization AlphaDropout Concatenate Dot Flatten Identity InputLayer Lambda Masking")
    | _kinds("Permute RepeatVector Rescaling Reshape Resizing Softmax SpatialDropout# UnitNormalization")
    | _kinds("AddLoss CategoryEncoding CenterCrop Hashing TensorFlowOpLayer Bidirectional TimeDistributed")
    | _kinds(
        "RandomBrightness RandomContrast RandomCrop RandomFlip RandomRotation RandomTranslation RandomZoom"
    )
)
_KNOWN = (
    (_WEIGHTLESS | RECURRENT | CONV_LSTM | CELLS | CONVOLUTIONS | KEEPS_MASK | KEEPS_MASK_IN_KERAS_3)
    | (ATTENTION | HEADED_ATTENTION | LOOKUPS | NETWORKS)
    | _kinds("AddMetric Discretization EinsumDense Embedding LocallyConnected# StackedRNNCells")
)
# HDF5 records only a class's name, and users' classes often have these. Keras's own have these keys.
_TELLTALE = {
    "Attention": "use_scale",
    "AdditiveAttention": "use_scale",
    "MultiHeadAttention": "attention_axes",
    "LayerNormalization": "gamma_initializer",
    "Normalization": "axis",
}


def from_keras(module: str) -> bool:
    return module.partition(".")[0] in ("keras", "tf_keras")


def is_builtin(entry: Config) -> bool:
    if module := entry.get("module"):
        return from_keras(module)
    kind = entry["class_name"]
    return kind in _KNOWN and (kind not in _TELLTALE or _TELLTALE[kind] in entry["config"])


def is_namesake(entry: Config) -> bool:
    """A user's class that Keras would take for its own, unless it is given the definition."""
    return entry["class_name"] in _TELLTALE and not entry.get("module") and not is_builtin(entry)


class FolderNames:
    """Names the items of one list as an archive does: dense, dense_1, lstm_cell."""

    def __init__(self) -> None:
        self._used: Counter[str] = Counter()

    def next(self, kind: str) -> str:
        bare = re.sub(r"\W", "", kind.rpartition(">")[2])
        words = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", bare).lower()
        self._used[words] += 1
        return words if self._used[words] == 1 else f"{words}_{self._used[words] - 1}"


class Slot(NamedTuple):
    """A weight that a layer will ask for."""

    name: str
    folder: str = ""
    trainable: bool = True


def slots(kind: str, config: Config) -> list[Slot] | None:
    """The weights of a builtin layer in Keras's order, or None if it has to be built to tell."""
    try:
        return list(_slots(kind, config, ""))
    except NotImplementedError:
        return None


def _slots(kind: str, config: Config, folder: str) -> Iterator[Slot]:
    def named(*names: str, under: str = folder) -> list[Slot]:
        absent = {"bias": "use_bias", "gamma": "scale", "beta": "center"}
        return [Slot(name, under) for name in names if config.get(absent.get(name, ""), True)]

    def cell(entry: Config, under: str) -> Iterator[Slot]:
        if not is_builtin(entry):
            raise NotImplementedError
        return _slots(entry["class_name"], entry["config"], under)

    if config.get("lora_rank") or config.get("renorm") or config.get("use_gate") or config.get("rms_scaling"):
        raise NotImplementedError
    if kind == "RNN":
        yield from cell(config["cell"], "cell")
    elif kind == "StackedRNNCells":
        names = FolderNames()
        for entry in config["cells"]:
            yield from cell(entry, f"{folder}/cells/{names.next(entry['class_name'])}")
    elif kind in RECURRENT | CONV_LSTM | CELLS:
        yield from named("kernel", "recurrent_kernel", "bias", under=folder or "cell")
    elif kind.startswith("SeparableConv"):
        yield from named("depthwise_kernel", "pointwise_kernel", "bias")
    elif kind in CONVOLUTIONS or kind == "Dense":
        yield from named("kernel", "bias")
    elif kind in ("BatchNormalization", "LayerNormalization", "GroupNormalization"):
        yield from named("gamma", "beta")
        if kind == "BatchNormalization":
            yield from (Slot(name, trainable=False) for name in ("moving_mean", "moving_variance"))
    elif kind == "MultiHeadAttention":
        for projection in ("query", "key", "value", "output"):
            yield from named("kernel", "bias", under=f"{projection}_dense")
    elif kind in ("Embedding", "PReLU"):
        yield Slot("embeddings" if kind == "Embedding" else "alpha")
    elif kind in ATTENTION:
        yield from named(*["scale"] * bool(config["use_scale"]))
        yield from named(*["concat_score_weight"] * (config.get("score_mode") == "concat"))
    elif kind == "Normalization":
        if config.get("mean") is None:
            yield from (Slot(name, trainable=False) for name in ("mean", "variance", "count"))
    elif kind not in _WEIGHTLESS:
        raise NotImplementedError
