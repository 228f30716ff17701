"""Writes out the recurrent nodes that the ONNX lowering left opaque. A bidirectional pair becomes one."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper

from rnnrewrite.backends.onnx.canonical import all_graphs, needed_for, reads
from rnnrewrite.backends.onnx.storing import Store
from rnnrewrite.recurrence.marker import MARKER_OP, describe

_OPERANDS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_SHARED = ("X", "sequence_lens")


@dataclass(frozen=True, eq=False)
class _Direction:
    node: Any
    description: dict[str, Any]
    operands: dict[str, str]

    def mirrors(self, other: "_Direction") -> bool:
        mine, theirs = self.description, other.description
        alike = all(mine[key] == theirs[key] for key in ("op", "operands", "attributes"))
        same_inputs = all(self.operands.get(name) == other.operands.get(name) for name in _SHARED)
        return alike and same_inputs and mine["backward"] != theirs["backward"]


def write_recurrent_nodes(model: Any, store: Store) -> None:
    """Leaves the nodes out of order."""
    constants = {tensor.name: tensor for graph in all_graphs(model.graph) for tensor in graph.initializer}
    for graph in list(all_graphs(model.graph)):
        _GraphWriter(graph, constants, store).run()


class _GraphWriter:
    def __init__(self, graph: Any, constants: dict[str, Any], store: Store) -> None:
        self.graph, self.constants, self.store = graph, constants, store
        self.producers = {name: node for node in graph.node for name in node.output}
        self.read = {name for node in graph.node for name in reads(node)} | {
            value.name for value in graph.output
        }

    def run(self) -> None:
        opaque = [
            (position, node) for position, node in enumerate(self.graph.node) if node.op_type == MARKER_OP
        ]
        by_input: dict[str, list[_Direction]] = defaultdict(list)
        for _, node in opaque:
            description = describe(next(each.s.decode() for each in node.attribute if each.name == "token"))
            assert description is not None
            direction = _Direction(node, description, dict(zip(description["operands"], node.input)))
            by_input[direction.operands["X"]].append(direction)
        for waiting in by_input.values():
            waiting.sort(key=lambda each: each.node.name)
            while waiting:
                group = [waiting.pop(0)]
                group += [other for other in waiting if self._can_join(group[0], other)][:1]
                waiting[:] = [other for other in waiting if other not in group]
                for node in self._nodes(sorted(group, key=lambda each: each.description["backward"])):
                    self.producers |= dict.fromkeys(node.output, node)
                    self.graph.node.append(node)
        for position, _ in reversed(opaque):
            del self.graph.node[position]

    def _can_join(self, one: _Direction, other: _Direction) -> bool:
        """Neither may start from what the other computes."""
        own = [name for each in (one, other) for role, name in each.operands.items() if role not in _SHARED]
        pair = one.node.name, other.node.name
        return one.mirrors(other) and not any(node.name in pair for node in needed_for(own, self.producers))

    def _nodes(self, directions: list[_Direction]) -> list[Any]:
        first = directions[0]
        name, paired = f"{first.node.name}/native", len(directions) == 2
        nodes: list[Any] = []
        inputs = []
        for role in _OPERANDS[: 1 + max(map(_OPERANDS.index, first.operands))]:
            parts = [each.operands.get(role, "") for each in directions]
            inputs.append(
                self._stacked(f"{name}/{role}", parts, nodes) if paired and role not in _SHARED else parts[0]
            )
        outputs = []
        for position, parts in enumerate(map(list, zip(*(each.node.output for each in directions)))):
            whole = f"{name}:{position}" if paired else parts[0]
            outputs.append(whole if self.read.intersection(parts) else "")
            if paired and outputs[-1]:
                nodes.append(
                    helper.make_node(
                        "Split", [whole, self._halves(name)], parts, f"{whole}/Split", axis=int(position == 0)
                    )
                )
        attributes: dict[str, Any] = {
            key: setting * len(directions) if isinstance(setting, list) else setting
            for key, setting in first.description["attributes"].items()
        }
        direction = "bidirectional" if paired else "reverse" if first.description["backward"] else "forward"
        return [
            *nodes,
            helper.make_node(
                first.description["op"], inputs, outputs, name, direction=direction, **attributes
            ),
        ]

    def _stacked(self, name: str, parts: list[str], nodes: list[Any]) -> str:
        if all(part in self.constants for part in parts):
            self._add_constant(
                name, np.concatenate([self.store.array(self.constants[part]) for part in parts])
            )
        else:
            nodes.append(helper.make_node("Concat", parts, [name], name, axis=0))
        return name

    def _halves(self, scope: str) -> str:
        if (name := f"{scope}/halves") not in self.constants:
            self._add_constant(name, np.ones(2, np.int64))
        return name

    def _add_constant(self, name: str, array: Any) -> None:
        self.constants[name] = self.store.add(self.graph, name, array)
