"""Models that call the cuDNN ops directly, with the NumPy reference's answers."""

from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from rnnrewrite.verification.reference.cudnn import Cudnn
from tests.support import normal, save_function

STEPS, BATCH, UNITS = 5, 3, 4


@dataclass
class BareOp:
    cudnn: Cudnn = field(default_factory=Cudnn)
    op: str = "CudnnRNNV3"
    layers: int = 1
    features: int = 2
    dtype: str = "float32"
    attrs: dict = field(default_factory=dict)
    spare: int = 0

    def __post_init__(self):
        cudnn, rows = self.cudnn, self.layers * self.cudnn.directions
        size = sum(np.prod(shape) for _, shape in cudnn.stored(self.layers, UNITS, self.features))
        dtype = tf.as_dtype(self.dtype).as_numpy_dtype
        # Nothing bounds a ReLU, so larger weights make its state explode on a long sequence.
        scale = 0.2 if self.cudnn.rnn_mode == "rnn_relu" else 0.4
        self.params = normal(size + self.spare, scale=scale).astype(dtype)
        shapes = {
            "x": (STEPS, BATCH, self.features),
            "h": (rows, BATCH, cudnn.num_proj or UNITS),
            "c": (rows, BATCH, UNITS),
        }
        order = (0, 1, 2) if cudnn.time_major else (1, 0, 2)
        self.feed = {
            name: normal(*(shape[axis] for axis in order), seed=ord(name)).astype(dtype)
            for name, shape in shapes.items()
        }
        self.specs = {
            name: tf.TensorSpec(
                [(None if name == "x" else rows, None, shape[2])[axis] for axis in order], dtype
            )
            for name, shape in shapes.items()
        }
        if self.op == "CudnnRNNV3":
            self.feed["lengths"] = np.int32([2, STEPS, 0])
            self.specs["lengths"] = tf.TensorSpec([None], tf.int32)
        self.variable = tf.Variable(self.params)

    def __call__(self, x, h, c, lengths=None):
        cudnn = self.cudnn
        attrs = {"rnn_mode": cudnn.rnn_mode, "input_mode": cudnn.input_mode, "direction": cudnn.direction}
        if self.op == "CudnnRNNV3":
            attrs |= {"sequence_lengths": lengths, "time_major": cudnn.time_major, "num_proj": cudnn.num_proj}
        outputs = getattr(tf.raw_ops, self.op)(
            input=x, input_h=h, input_c=c, params=self.variable, **attrs, **self.attrs
        )
        return list(outputs[: 3 if cudnn.rnn_mode == "lstm" else 2])

    def save(self, folder, function=None):
        return save_function(folder, function or self, [self.variable], **self.specs)

    def expected(self):
        x, h, c, *lengths = self.feed.values()
        valid = np.arange(STEPS) < lengths[0][:, None] if lengths else None
        return self.cudnn.run(x, h, c, self.params, valid)[: 3 if self.cudnn.rnn_mode == "lstm" else 2]
