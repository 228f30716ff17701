"""Writes out the recurrent nodes that the ONNX lowering left opaque. A bidirectional pair becomes one."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from rnnrewrite.recurrence.marker import MARKER_OP, describe

_OPERANDS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c")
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


def all_graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def write_recurrent_nodes(model: Any) -> None:
    constants = {tensor.name: tensor for graph in all_graphs(model.graph) for tensor in graph.initializer}
    # Innermost first: rebuilding a graph's list of nodes copies the graphs within.
    for graph in reversed(list(all_graphs(model.graph))):
        _GraphWriter(graph, constants).run()
    read = {name for graph in all_graphs(model.graph) for node in graph.node for name in node.input}
    for graph in all_graphs(model.graph):
        read |= {value.name for value in graph.output}
        for position in reversed(
            [at for at, tensor in enumerate(graph.initializer) if tensor.name not in read]
        ):
            del graph.initializer[position]


def _reads(node: Any) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from (name for inner in attribute.g.node for name in _reads(inner))


class _GraphWriter:
    def __init__(self, graph: Any, constants: dict[str, Any]) -> None:
        self.graph, self.constants = graph, constants
        self.producers = {name: node for node in graph.node for name in node.output}
        self.read = {name for node in graph.node for name in _reads(node)} | {
            value.name for value in graph.output
        }

    def run(self) -> None:
        by_input: dict[str, list[list[_Direction]]] = defaultdict(list)
        for node in self.graph.node:
            if node.op_type == MARKER_OP:
                description = describe(
                    next(each.s.decode() for each in node.attribute if each.name == "token")
                )
                assert description is not None
                direction = _Direction(node, description, dict(zip(description["operands"], node.input)))
                groups = by_input[direction.operands["X"]]
                partner = next((g for g in groups if len(g) == 1 and self._can_join(g[0], direction)), None)
                groups.append([direction]) if partner is None else partner.append(direction)
        if by_input:
            for group in (group for groups in by_input.values() for group in groups):
                for node in self._nodes(sorted(group, key=lambda each: each.description["backward"])):
                    self.producers |= dict.fromkeys(filter(None, node.output), node)
            ordered = [
                type(node).FromString(node.SerializeToString())
                for node in self._needed_for(self.graph.output)
            ]
            self.graph.ClearField("node")
            self.graph.ClearField("value_info")
            self.graph.node.extend(ordered)

    def _can_join(self, earlier: _Direction, later: _Direction) -> bool:
        own = [name for role, name in later.operands.items() if role not in _SHARED]
        return earlier.mirrors(later) and all(
            node.name != earlier.node.name for node in self._needed_for(own)
        )

    def _needed_for(self, values: Any) -> Iterator[Any]:
        """Each node after those that it reads."""
        pending = [(getattr(value, "name", value), False) for value in reversed(values)]
        seen: set[str] = set()
        while pending:
            name, ready = pending.pop()
            node = self.producers.get(name)
            if ready:
                yield node
            elif node is not None and name not in seen:
                seen.update(node.output)
                pending += [(name, True), *((each, False) for each in reversed(list(_reads(node))))]

    def _nodes(self, directions: list[_Direction]) -> list[Any]:
        first = directions[0]
        name, paired = first.node.name.removesuffix(MARKER_OP) + first.description["op"], len(directions) == 2
        name += f"_{len(self.producers)}"
        nodes: list[Any] = []
        inputs = []
        for role in _OPERANDS[: 4 + len(first.node.output)]:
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
        attributes = {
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
                name, np.concatenate([numpy_helper.to_array(self.constants[part]) for part in parts])
            )
        else:
            nodes.append(helper.make_node("Concat", parts, [name], name, axis=0))
        return name

    def _halves(self, scope: str) -> str:
        if (name := f"{scope}/halves") not in self.constants:
            self._add_constant(name, np.ones(2, np.int64))
        return name

    def _add_constant(self, name: str, array: Any) -> None:
        self.constants[name] = numpy_helper.from_array(array, name)
        self.graph.initializer.append(self.constants[name])
