"""Switches off the dropout of a TensorFlow 1 training graph. Imports no TensorFlow."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.protos import messages
from rnnrewrite.graph.values import Node, attribute, constant_node, numpy_type


@dataclass(frozen=True)
class _Dropout:
    """tf.nn.dropout scales x by 1 / keep, and then multiplies by a random mask or selects by one."""

    node: Node
    """The mask, or the selection."""
    setting: Tensor
    """`keep` for the oldest form, whose mask is a Floor. Otherwise the rate."""
    dtype: int


def _dropouts(graph: Graph) -> Iterator[_Dropout]:
    for node in graph.find("Cast", "Floor", "Select", "SelectV2"):
        tests = ("Add", "AddV2") if node.op == "Floor" else ("GreaterEqual",)
        if (test := graph.producer(graph.inputs(node)[0], *tests)) is None:
            continue
        noise, setting = graph.inputs(test)[:: -1 if node.op == "Floor" else 1]
        # tf.random.uniform scales and shifts its noise.
        while (scaling := graph.producer(noise, "Add", "AddV2", "Mul")) is not None:
            noise = graph.inputs(scaling)[0]
        if node.op.startswith("Select"):
            otherwise = graph.constant(graph.inputs(node)[2])
            masks = otherwise is not None and not otherwise.any()
        else:
            masks = any(user.op == "Mul" for user in graph.users(node.name))
        if masks and graph.producer(noise, "RandomUniform") is not None:
            yield _Dropout(node, setting, test.attr["T"].type)


def fix_fed_rates(graph: Graph, kept: Collection[str]) -> None:
    """A placeholder such as keep_prob becomes the constant that drops nothing, unless it is to be `kept`."""
    for dropout in list(_dropouts(graph)):
        tensor, value = dropout.setting, int(dropout.node.op == "Floor")
        while (flip := graph.producer(tensor, "Sub")) and graph.integers(graph.inputs(flip)[0]) == [1]:
            tensor, value = graph.inputs(flip)[1], 1 - value
        if (fed := graph.producer(tensor, "Placeholder")) is not None and fed.name not in kept:
            graph.overwrite(fed, constant_node("", np.array(value, numpy_type(dropout.dtype))))


def switch_off(graph: Graph) -> list[str]:
    """Returns the names of the places. A rate that is still fed is left to whoever feeds it."""
    names = []
    for node in graph.nodes.values():
        if node.op.startswith("Cudnn") and attribute(node, "dropout"):
            del node.attr["dropout"]
            if "Params" not in node.op and attribute(node, "is_training", True):
                names.append(node.name)
    for dropout in list(_dropouts(graph)):
        if all(node.op != "Placeholder" for node in graph.ancestors([dropout.setting.node], control=False)):
            _undo_scaling(graph, dropout)
            names.append(dropout.node.name.rpartition("/")[0] or dropout.node.name)
    return names


def _undo_scaling(graph: Graph, dropout: _Dropout) -> None:
    def typed(op: str, *inputs: str, name: str = "") -> Node:
        node = messages.NodeDef(name=name, op=op, input=inputs)
        node.attr["T"].type = dropout.dtype
        return node

    node, keep = dropout.node, str(dropout.setting)
    if node.op != "Floor":
        one = constant_node(graph.fresh_name(f"{node.name}/one"), np.ones((), numpy_type(dropout.dtype)))
        one.input.extend(graph.controls(graph.nodes[dropout.setting.node]))
        keep = graph.add(
            typed("Sub", graph.add(one).name, keep, name=graph.fresh_name(f"{node.name}/keep"))
        ).name
    is_selection = node.op.startswith("Select")
    graph.overwrite(node, typed("Mul", node.input[1], keep) if is_selection else typed("Identity", keep))
