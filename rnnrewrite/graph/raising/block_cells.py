"""Spells out LSTMBlockCell and GRUBlockCell, each of which takes one step in one op."""

from functools import partial

import numpy as np

from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.raising.nodes import Builder
from rnnrewrite.graph.values import Node, attribute, numpy_type, plain_node

BLOCK_CELLS = ("GRUBlockCell", "LSTMBlockCell")


def expand_block_cells(graph: Graph) -> None:
    for node in graph.find(*BLOCK_CELLS):
        cell = _Cell(graph, node)
        outputs = cell.lstm() if node.op == "LSTMBlockCell" else cell.gru()
        gathered = plain_node("IdentityN", *outputs, *graph.controls(node))
        gathered.attr["T"].list.type.extend([cell.dtype] * len(outputs))
        graph.overwrite(node, gathered)


class _Cell:
    def __init__(self, graph: Graph, node: Node) -> None:
        self.node, self.inputs, self.dtype = node, graph.inputs(node), node.attr["T"].type
        self.op = partial(Builder(graph, node).add, T=self.dtype)
        self.number = partial(np.array, dtype=numpy_type(self.dtype))

    def _gates(self, x: Tensor, h: Tensor, kernel: Tensor, bias: Tensor, count: int) -> list[Tensor]:
        op = self.op
        whole = op("BiasAdd", op("MatMul", op("ConcatV2", x, h, 1, N=2), kernel), bias)
        parts = op("Split", 1, whole, num_split=count)
        return [parts._replace(slot=at) for at in range(count)]

    def lstm(self) -> list[Tensor]:
        op, (x, c, h, kernel, to_i, to_f, to_o, bias) = self.op, self.inputs

        def gate(argument: Tensor, peephole: Tensor, state: Tensor) -> Tensor:
            if attribute(self.node, "use_peephole"):
                argument = op("AddV2", argument, op("Mul", state, peephole))
            return op("Sigmoid", argument)

        i, g, f, o = self._gates(x, h, kernel, bias, 4)
        f = op("AddV2", f, self.number(attribute(self.node, "forget_bias", 1.0)))
        i, f, g = gate(i, to_i, c), gate(f, to_f, c), op("Tanh", g)
        c = op("AddV2", op("Mul", f, c), op("Mul", i, g))
        if (limit := attribute(self.node, "cell_clip", 3.0)) > 0:
            c = op("Maximum", op("Minimum", c, self.number(limit)), self.number(-limit))
        o, squashed = gate(o, to_o, c), op("Tanh", c)
        return [i, c, f, o, g, squashed, op("Mul", o, squashed)]

    def gru(self) -> list[Tensor]:
        op, (x, h, gate_kernel, kernel, gate_bias, bias) = self.op, self.inputs
        r, z = (op("Sigmoid", gate) for gate in self._gates(x, h, gate_kernel, gate_bias, 2))
        n = op("Tanh", *self._gates(x, op("Mul", r, h), kernel, bias, 1))
        return [r, z, n, op("AddV2", n, op("Mul", z, op("Sub", h, n)))]
