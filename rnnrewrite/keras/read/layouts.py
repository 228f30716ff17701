"""Brings weights that were stored for Keras 1, Theano or MIOpen into the layout of Keras 2."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rnnrewrite.keras import catalog
from rnnrewrite.keras.model import Layer, Release, Weight
from rnnrewrite.keras.ranks import spatial_rank

if TYPE_CHECKING:
    from numpy.typing import NDArray

# For each of Keras 2's blocks, its place in the file. Keras 1 lists an LSTM's gates as i, c, f, o.
_SEPARATE_GATES = {"LSTM": (0, 2, 1, 3), "ConvLSTM2D": (0, 2, 1, 3), "GRU": (0, 1, 2)}
# MIOpen takes cuDNN's i, f, c, o for i, f, o, c, and its r, z, h for z, r, h.
_MIOPEN_GATES = {"LSTM": (0, 1, 3, 2), "GRU": (1, 0, 2)}


def join_gates(layer: Layer, queue: deque[Weight]) -> None:
    """Joins the layer's weights at the head of the queue, if Keras 1 stored three for each gate."""
    import numpy as np

    places = _SEPARATE_GATES.get(layer.kind, ()) if layer.role == "builtin" else ()
    units = layer.config.get("units", layer.config.get("filters"))
    if not places or len(queue) < 3 * len(places) or queue[2].value.shape != (units,):
        return
    gates = [[queue.popleft() for _ in range(3)] for _ in places]
    filters_first = layer.config.get("data_format") == "channels_first"
    for role in (2, 1, 0):
        blocks = [gates[place][role].value for place in places]
        queue.appendleft(replace(gates[0][role], value=np.concatenate(blocks, 0 if filters_first else -1)))


def _change(layer: Layer, names: tuple[str, ...], change: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
    layer.weights = [
        replace(w, value=change(w.value).copy()) if w.name in names else w for w in layer.weights
    ]


def upgrade_kernels(layer: Layer) -> None:
    """Puts the filters last, which `dim_ordering='th'` has first, and drops a 1D kernel's spare axis."""
    if not layer.is_a(*catalog.CONVOLUTIONS, *catalog.CONV_LSTM):
        return
    config = layer.config

    def filters_last(kernel: NDArray[Any]) -> NDArray[Any]:
        return kernel.transpose(*range(2, kernel.ndim), 1, 0)

    kernels = ("kernel", "recurrent_kernel", "depthwise_kernel", "pointwise_kernel")
    shape = layer.weights[0].value.shape
    if layer.kind == "Conv1D" and len(shape) == 4:
        if (*shape[:2], shape[3]) != (*config["kernel_size"], 1, config["filters"]):  # Before Keras 1.1.
            _change(layer, kernels, filters_last)
        _change(layer, kernels, lambda kernel: kernel[:, 0])
    elif config["data_format"] == "channels_first" and list(shape[2:]) == config["kernel_size"]:
        _change(layer, kernels, filters_last)


def upgrade_highway(layer: Layer) -> None:
    """Lists both matrices first, where the first releases have each bias after its matrix."""
    if layer.kind == "Highway" and [weight.value.ndim for weight in layer.weights] == [2, 1, 2, 1]:
        layer.weights = [layer.weights[at] for at in (0, 2, 1, 3)]


def recover_shared_axes(layer: Layer) -> None:
    """Takes a `PReLU`'s `shared_axes` from the shape of its weight, since Keras 1 did not record them."""
    if layer.is_a("PReLU"):
        shape = layer.weights[0].value.shape
        layer.config["shared_axes"] = [axis for axis, size in enumerate(shape, 1) if size == 1] or None


def upgrade_variance(layer: Layer, writer: Release) -> None:
    """Computes the variance where early releases store a deviation, or add epsilon after the root."""
    if not layer.is_a("BatchNormalization") or writer.number > (1, 0, 7 if writer.on_theano else 5):
        return
    epsilon = layer.config["epsilon"]

    def variance(stored: NDArray[Any]) -> NDArray[Any]:
        deviation = stored.astype("float64") ** (0.5 if writer.number == (1, 0, 7) else 1)
        return ((deviation + epsilon) ** 2 - epsilon).astype(stored.dtype)

    _change(layer, ("moving_variance",), variance)


def flip_kernels(layer: Layer) -> None:
    """Mirrors kernels, since Theano convolves. Keras itself has done so for depthwise ones."""
    if layer.is_a(*catalog.CONVOLUTIONS, *catalog.CONV_LSTM):
        mirror = (slice(None, None, -1),) * spatial_rank(layer)
        _change(layer, ("kernel", "recurrent_kernel"), lambda kernel: kernel[mirror])


def reorder_miopen_gates(layer: Layer) -> None:
    """Moves each block of a CuDNN layer to the gate that it served as on ROCm."""
    places, units = _MIOPEN_GATES[layer.kind.removeprefix("CuDNN")], layer.config["units"]

    def reordered(value: NDArray[Any]) -> NDArray[Any]:
        return value.reshape(-1, len(places), units)[:, list(places)].reshape(value.shape)

    _change(layer, ("kernel", "recurrent_kernel", "bias"), reordered)
