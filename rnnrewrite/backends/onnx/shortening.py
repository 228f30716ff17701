"""Shortens the chains of small nodes that tf2onnx leaves, which slow a short sequence down."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from rnnrewrite.backends.onnx.canonical import all_graphs, in_order

_FIRST_WITH_AXES_AS_INPUT = 18
_TO_THE_END = 10**9
_MOST_SETTINGS = 8
"""A constant with more entries is no list of axes or bounds."""


def shorten(model: Any, opset: int) -> None:
    """Leaves behind nodes that nothing reads."""
    for graph in list(all_graphs(model.graph)):
        _Shortener(graph, opset).run()


class _Shortener:
    def __init__(self, graph: Any, opset: int) -> None:
        self.graph, self.opset = graph, opset
        self.producers = {name: node for node in graph.node for name in node.output}
        self.constants = {
            tensor.name: numpy_helper.to_array(tensor)
            for tensor in graph.initializer
            if np.prod(tensor.dims) <= _MOST_SETTINGS
        }

    def run(self) -> None:
        equal: dict[str, str] = {}
        for node in in_order(self.graph):
            node.input[:] = [equal.get(name, name) for name in node.input]
            if node.op_type == "Slice":
                self._open_the_ends(node)
            if operand := self._passed_on(node):
                # The graph's outputs and the graphs within it still read the node by its name.
                equal[node.output[0]] = operand
                _become(node, "Identity", [operand])
            elif node.op_type == "Squeeze":
                self._gather_one_size(node)
            elif node.op_type == "ReduceSum":
                self._sum_magnitudes_at_once(node)

    def _open_the_ends(self, cut: Any) -> None:
        """Leaves out the axes that a Slice takes whole, and has the others that run to the end say so.

        tf2onnx ends them at a large int32. OpenVINO takes that for a bound of the size, and overflows on two.
        """
        starts, ends, axes, steps = (self._setting(cut, position) for position in (1, 2, 3, 4))
        if None in (starts, ends, axes) or (steps is None and len(cut.input) > 4) or max(ends) < _TO_THE_END:
            return
        parts = [
            (start, _open_end(end, step), axis, step)
            for start, end, axis, step in zip(starts, ends, axes, steps or [1] * len(axes))
            if start != 0 or end < _TO_THE_END or step != 1
        ]
        del cut.input[1:]
        for role, values in zip(("starts", "ends", "axes", "steps"), zip(*parts)):
            name = f"{cut.output[0]}/{role}"
            self.graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
            cut.input.append(name)

    def _passed_on(self, node: Any) -> str | None:
        """Returns the value that a node gives back unchanged, if it does."""
        if node.op_type in ("Concat", "Slice") and len(node.input) == 1:
            return str(node.input[0])
        if node.op_type == "Sub" and self._setting(node, 1) == 0:
            return str(node.input[0])
        if node.op_type == "Squeeze" and (inner := self._producer(node.input[0], "Unsqueeze")):
            axes = self._setting(node, 1)
            return str(inner.input[0]) if axes and axes == self._setting(inner, 1) else None
        return None

    def _gather_one_size(self, squeeze: Any) -> None:
        """Makes one Gather of the Slice and the Squeeze that pick a size from a shape."""
        cut = self._producer(squeeze.input[0], "Slice")
        if cut is None or len(cut.input) > 4 or not self._is_shape(cut.input[0]):
            return
        starts, ends = self._setting(cut, 1), self._setting(cut, 2)
        if starts and ends == [starts[0] + 1] and starts[0] >= 0:
            axis = helper.make_tensor(f"{squeeze.output[0]}/axis", TensorProto.INT64, [], starts)
            self.graph.initializer.append(axis)
            _become(squeeze, "Gather", [cut.input[0], axis.name])

    def _sum_magnitudes_at_once(self, total: Any) -> None:
        """Makes one ReduceL1 of the Abs and the ReduceSum that look for a NaN."""
        magnitudes, axes = self._producer(total.input[0], "Abs"), self._setting(total, 1)
        keeps = [each for each in total.attribute if each.name == "keepdims"]
        if magnitudes is not None and axes == [-1] and self.opset < _FIRST_WITH_AXES_AS_INPUT:
            _become(total, "ReduceL1", [magnitudes.input[0]])
            total.attribute.extend([helper.make_attribute("axes", axes), *keeps])

    def _is_shape(self, name: str) -> bool:
        while node := self._producer(name, "Cast", "Gather"):
            name = node.input[0]
        return self._producer(name, "Shape") is not None

    def _producer(self, name: str, *kinds: str) -> Any:
        node = self.producers.get(name)
        return node if node is not None and node.op_type in kinds else None

    def _setting(self, node: Any, position: int) -> Any:
        """Returns an operand that is a small constant, as a number or a list. Otherwise None."""
        constant = self.constants.get(node.input[position]) if position < len(node.input) else None
        return None if constant is None else constant.tolist()


def _open_end(end: int, step: int) -> int:
    """Going backwards, onnxruntime would take the largest integer for the start of the axis."""
    return np.iinfo(np.int64).max if end >= _TO_THE_END and step > 0 else min(end, _TO_THE_END)


def _become(node: Any, op_type: str, inputs: list[str]) -> None:
    node.op_type, node.input[:] = op_type, inputs
    node.ClearField("attribute")
