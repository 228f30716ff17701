"""Keeps the data of large initializers out of an ONNX model until it is written."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from rnnrewrite.graph.large import is_large
from rnnrewrite.graph.protos import Pieces, in_field, serialize


class Store:
    """The data of a model's initializers. A large one has none in the model, only its number here."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._arrays: list[NDArray[Any]] = []

    def add(self, graph: Any, name: str, array: NDArray[Any]) -> Any:
        """Gives a graph an initializer. A large one goes to the top graph, where every graph sees it."""
        if not is_large(array):
            graph.initializer.append(numpy_helper.from_array(array, name))
            return graph.initializer[-1]
        self._arrays.append(np.ascontiguousarray(array))
        return self._model.graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            doc_string=str(len(self._arrays) - 1),
        )

    def array(self, tensor: Any) -> NDArray[Any]:
        return self._arrays[int(tensor.doc_string)] if tensor.doc_string else numpy_helper.to_array(tensor)

    def fill(self) -> None:
        """Puts all data into the model."""
        for tensor, data in self._take():
            tensor.raw_data = bytes(data)

    def save(self, path: Path, *, in_one_file: bool) -> None:
        """Writes the model, which is of no use afterwards."""
        model, large = self._model, self._take()
        if not in_one_file:
            _save_beside(large, path)
            large = []
        # A protobuf that held the data would take three times their size to serialize.
        graph: Pieces = []
        for tensor, data in large:
            graph += in_field(
                model.graph, "initializer", [serialize(tensor), *in_field(tensor, "raw_data", [data])]
            )
            model.graph.initializer.remove(tensor)
        whole = in_field(model, "graph", [serialize(model.graph), *graph])
        model.ClearField("graph")
        with path.open("wb") as file:
            file.writelines([serialize(model), *whole])

    def _take(self) -> list[tuple[Any, memoryview]]:
        """Hands over each large initializer with its bytes."""
        tensors = [tensor for tensor in self._model.graph.initializer if tensor.doc_string]
        taken = [(tensor, self.array(tensor).reshape(-1).view(np.uint8).data) for tensor in tensors]
        for tensor in tensors:
            tensor.ClearField("doc_string")
        self._arrays.clear()
        return taken


def _save_beside(large: list[tuple[Any, memoryview]], path: Path) -> None:
    # Named by content, so that replacing a model never changes the weights under the old one.
    digest = hashlib.sha256()
    for _, data in large:
        digest.update(data)
    beside = path.with_name(f"{path.name}.{digest.hexdigest()[:8]}.data")
    with beside.open("wb") as file:
        for tensor, data in large:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": beside.name, "offset": file.tell(), "length": len(data)}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(data)
