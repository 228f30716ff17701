"""The models that are raced, and their inputs."""

from dataclasses import dataclass

import keras
import numpy as np

from fixtures.make import randomised

FEATURES = 64


@dataclass(frozen=True)
class Case:
    cell: str
    """"LSTM", "GRU", or "stack": two bidirectional LSTMs."""
    masked: bool
    units: int

    def model(self, batch=None, steps=None, *, use_cudnn="auto"):
        """Padded steps give zeros, so that cuDNN and the generic loop agree."""
        frames = keras.Input(batch_shape=[batch, steps, FEATURES], name="frames")
        mask = keras.ops.any(keras.ops.not_equal(frames, 0), axis=-1) if self.masked else None
        options = {"return_sequences": True, "zero_output_for_mask": True, "use_cudnn": use_cudnn}
        x = frames
        for _ in range(2 if self.cell == "stack" else 1):
            layer = (keras.layers.GRU if self.cell == "GRU" else keras.layers.LSTM)(self.units, **options)
            x = (keras.layers.Bidirectional(layer) if self.cell == "stack" else layer)(x, mask=mask)
        return randomised(keras.Model(frames, x), scale=0.5 / self.units**0.5)

    def frames(self, batch, steps):
        """Right-padded rows from half to full length. The first is full, so no runtime may stop early."""
        x = np.random.default_rng(batch).normal(size=(batch, steps, FEATURES)).astype("float32")
        if self.masked:
            x[np.arange(steps) >= np.linspace(steps, steps / 2, batch)[:, None]] = 0
        return x
