"""Turns expressions into nodes. Imports TensorFlow, for its op definitions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnrewrite.graph import values
from rnnrewrite.graph.expr import Block, Constant, ControlFlow, Expr, Leaf, Operation, Output, Parameter
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.ports import op_definition, output_types
from rnnrewrite.graph.protos import messages, serialize
from rnnrewrite.graph.values import Node, Shape


def dtype_of(graph: Graph, tensor: Tensor) -> int:
    if tensor.node in graph.arguments:
        return graph.function.signature.input_arg[graph.arguments[tensor.node]].type
    node = graph.nodes[tensor.node]
    if node.op in graph.module.functions:
        results = graph.module.functions[node.op].function.signature.output_arg
        return (
            next(r.type for r in results if r.name == tensor.port)
            if tensor.port
            else results[tensor.slot].type
        )
    outputs = output_types(node)
    if not tensor.port:
        return outputs[tensor.slot][2]
    return next(dtype for port, slot, dtype in outputs if (port, slot) == (tensor.port, tensor.slot))


class _Argument(NamedTuple):
    passed: Expr
    aliases: list[Expr]
    """What stands for it inside the function."""


class Emitter:
    """Adds nodes to one graph, under one name scope. Equal computations share a node."""

    def __init__(
        self, graph: Graph, scope: str, *, after: Sequence[str] = (), frame: Sequence[str] = ()
    ) -> None:
        self.graph = graph
        self.scope = scope
        self.reads: list[str] = []
        """Control references to the stateful nodes emitted. Those wait for `after`."""
        self._after = after
        self._frame = frame
        self._typed: dict[Expr, tuple[Tensor, int]] = {}
        self._operations: dict[Operation, list[tuple[Tensor, int]]] = {}
        self._by_content: dict[bytes, Node] = {}

    def __call__(self, value: Expr) -> Tensor:
        return self.typed(value)[0]

    def run(self, operation: Operation) -> None:
        """Adds a node for its effect alone."""
        self._operation(operation)

    def typed(self, value: Expr) -> tuple[Tensor, int]:
        if value not in self._typed:
            self._typed[value] = self._emit(value)
        return self._typed[value]

    def _emit(self, value: Expr) -> tuple[Tensor, int]:
        if isinstance(value, Leaf):
            tensor = self.graph.current(value.tensor)
            return tensor, value.dtype or dtype_of(self.graph, tensor)
        if isinstance(value, Constant):
            node = values.constant_node("", value.value)
            node.input.extend(self._frame)
            return self._add(node)[0]
        operation, position = (value.operation, value.position) if isinstance(value, Output) else (value, 0)
        assert isinstance(operation, Operation), "a parameter escaped its block"
        if operation not in self._operations:
            emit = self._control_flow if isinstance(operation, ControlFlow) else self._operation
            self._operations[operation] = emit(operation)
        return self._operations[operation][position]

    def _add(self, node: Node) -> list[tuple[Tensor, int]]:
        content = serialize(node)
        if content not in self._by_content:
            node.name = self.graph.fresh_name(f"{self.scope}/{node.op}")
            if op_definition(node.op).is_stateful:
                node.input.extend(self._after)
                self.reads.append(f"^{node.name}")
            self._by_content[content] = self.graph.add(node)
        node = self._by_content[content]
        return [
            (Tensor(node.name, slot, port) if self.graph.function else Tensor(node.name, position), dtype)
            for position, (port, slot, dtype) in enumerate(output_types(node))
        ]

    def _operation(self, operation: Operation) -> list[tuple[Tensor, int]]:
        if operation.op == "Cast" and self.typed(operation.inputs[0])[1] == operation.attrs["DstT"]:
            return [self.typed(operation.inputs[0])]
        return self._add(self._node(operation.op, operation.inputs, operation.attrs))

    def _node(self, op: str, inputs: Sequence[Expr], attrs: Mapping[str, Any]) -> Node:
        definition = op_definition(op)
        node = messages.NodeDef(op=op)
        settled = dict(attrs)
        slots = []
        for argument in definition.input_arg:
            listed = argument.number_attr or argument.type_list_attr
            count = len(inputs) - len(definition.input_arg) + 1 if listed else 1
            slots += [argument] * count
            if argument.number_attr:
                settled[argument.number_attr] = count
            elif argument.type_list_attr:
                settled[argument.type_list_attr] = []
        types: dict[str, int] = {}
        for argument, value in zip(slots, inputs, strict=True):
            if argument.type_attr and not (isinstance(value, Constant) and value.adaptable):
                types[argument.type_attr] = self.typed(value)[1]
        for argument, value in zip(slots, inputs):
            wanted = argument.type or types.get(argument.type_attr)
            if isinstance(value, Constant) and value.adaptable and wanted:
                value = Constant(value.value.astype(values.numpy_type(wanted)))
            tensor, dtype = self.typed(value)
            node.input.append(str(tensor))
            if argument.type_attr:
                settled[argument.type_attr] = dtype
            elif argument.type_list_attr:
                settled[argument.type_list_attr].append(dtype)
        kinds = {attr.name: attr.type for attr in definition.attr}
        for name, setting in settled.items():
            _set_attribute(node.attr[name], kinds.get(name), setting)
        # An older TensorFlow refuses an attribute that it does not know, even at its default.
        for attr in definition.attr:
            is_set = attr.name in node.attr and attr.HasField("default_value")
            if is_set and serialize(node.attr[attr.name]) == serialize(attr.default_value):
                del node.attr[attr.name]
        return node

    def _control_flow(self, flow: Operation) -> list[tuple[Tensor, int]]:
        assert isinstance(flow, ControlFlow)
        blocks, is_loop = list(flow.blocks.values()), "body" in flow.blocks
        own = [_Argument(passed, [each]) for each, passed in zip(blocks[0].own, flow.inputs[not is_loop :])]
        captured = [_Argument(value, [value]) for block in blocks for value in _captures(block)]
        carried, fixed = (own, self._distinct(captured)) if is_loop else ([], self._distinct(own + captured))
        arguments, attrs = carried + fixed, dict(flow.attrs)
        for role, block in flow.blocks.items():
            passed_on = [argument.aliases[0] for argument in fixed if role == "body"]
            attrs[role], result_types = self._function(role, arguments, [*block.results, *passed_on])
        if is_loop:
            attrs["output_shapes"] = [self._shape(argument) for argument in arguments]
        else:
            attrs["Tout"] = result_types
        inputs = [*flow.inputs[: not is_loop], *(argument.passed for argument in arguments)]
        return self._add(self._node(flow.op, inputs, attrs))

    def _distinct(self, arguments: list[_Argument]) -> list[_Argument]:
        """TensorFlow cannot take the gradient of a branch that is passed one tensor twice."""
        by_tensor: dict[Tensor, _Argument] = {}
        for passed, aliases in arguments:
            by_tensor.setdefault(self(passed), _Argument(passed, [])).aliases.extend(aliases)
        return list(by_tensor.values())

    def _shape(self, argument: _Argument) -> Shape | None:
        inner = argument.aliases[0]
        return inner.shape if isinstance(inner, Parameter) else self.graph.shape(self(inner))

    def _function(self, role: str, arguments: list[_Argument], results: list[Expr]) -> tuple[str, list[int]]:
        function = messages.FunctionDef()
        function.signature.name = "rnnrewrite_" + re.sub(r"\W+", "_", f"{self.scope}_{role}", flags=re.ASCII)
        for position, argument in enumerate(arguments):
            function.signature.input_arg.add(name=f"argument_{position}", type=self.typed(argument.passed)[1])
        values.set_shapes(function, [self._shape(argument) for argument in arguments], "_input_shapes")
        inner = Emitter(self.graph.module.add_function(function), role)
        function = inner.graph.function
        for argument, declared in zip(arguments, function.signature.input_arg):
            inner._typed |= dict.fromkeys(argument.aliases, (Tensor(declared.name), declared.type))
        for position, result in enumerate(results):
            tensor, dtype = inner.typed(result)
            function.signature.output_arg.add(name=f"result_{position}", type=dtype)
            function.ret[f"result_{position}"] = str(tensor)
        return inner.graph.name, [result.type for result in function.signature.output_arg]


def _captures(block: Block) -> list[Expr]:
    """The largest parts of a block that do not depend on its parameters, constants aside."""
    captured: dict[Expr, None] = {}
    seen: set[Expr] = set()
    pending = list(block.results)
    while pending:
        if (value := pending.pop()) in seen or isinstance(value, Constant):
            continue
        seen.add(value)
        if value.parameters.isdisjoint(block.own):
            captured[value] = None
        elif isinstance(value, Output):
            pending.append(value.operation)
        elif isinstance(value, Operation):
            pending += value.inputs
            if isinstance(value, ControlFlow):
                pending += [inner for nested in value.blocks.values() for inner in _captures(nested)]
    return list(captured)


def _set_attribute(proto: Any, kind: str | None, setting: Any) -> None:
    if isinstance(setting, messages.AttrValue):
        proto.CopyFrom(setting)
    elif kind == "type":
        proto.type = setting
    elif kind == "func":
        proto.func.name = setting
    elif kind == "shape":
        values.write_shape(proto.shape, setting)
    elif kind == "list(shape)":
        for shape in setting:
            values.write_shape(proto.list.shape.add(), shape)
    elif kind in ("list(type)", "list(int)"):
        proto.list.SetInParent()
        getattr(proto.list, "type" if kind == "list(type)" else "i").extend(setting)
    elif isinstance(setting, str):
        proto.s = setting.encode()
    else:
        setattr(proto, {bool: "b", int: "i", float: "f"}[type(setting)], setting)


def emitter_at(graph: Graph, node: Node) -> Emitter:
    """An emitter for nodes that run where and when `node` does."""
    frame = []
    if not graph.function and graph.module.has_dataflow_loops:
        # Inside a TensorFlow 1 loop, a constant belongs to the loop only through a control input.
        anchor = Emitter(graph, node.name)(Operation("Identity", (Leaf(graph.inputs(node)[0]),)))
        frame = [f"^{anchor.node}"]
    return Emitter(graph, node.name, after=graph.controls(node), frame=frame)


def replace(graph: Graph, node: Node, outputs: Mapping[int, Expr], emitter: Emitter | None = None) -> None:
    """Gives the node's outputs, by position, new definitions. Those left out must be unused.

    The node keeps its name, its known shapes and its place in the order of side effects.
    """
    emitter = emitter or emitter_at(graph, node)
    old = {position: graph.output(node, position) for position in outputs}
    shapes = {position: graph.shape(tensor) for position, tensor in old.items()}
    graph.module.release(graph.module.callees_of(node))
    if graph.function:
        for position, value in outputs.items():
            captured = graph.module.captured_tensors.get(graph.name, [])
            captured = [each for each in captured if each.name == f"{node.name}:{position}"]
            if captured or graph.consumers(old[position]) or old[position] in graph.results:
                new = graph.add(_identity(graph.fresh_name(f"{node.name}/output"), [emitter.typed(value)]))
                values.set_shapes(new, [shapes[position]])
                graph.set_inputs(new, [*new.input, *graph.controls(node)])
                graph.redirect(old[position], graph.output(new))
                for each in captured:
                    each.name = f"{new.name}:0"
        replacement = messages.NodeDef(op="NoOp")
    else:
        for tensor in {each for user in graph.users(node.name) for each in graph.inputs(user)}:
            if tensor.node == node.name and tensor.slot not in outputs:
                _silence_aliases(graph, tensor)
        filler = Constant(np.zeros((), np.float32))
        positions = range(max(outputs, default=0) + 1)
        replacement = _identity("", [emitter.typed(outputs.get(position, filler)) for position in positions])
        values.set_shapes(replacement, [shapes.get(position, ()) for position in positions])
    replacement.input.extend([*graph.controls(node), *emitter.reads])
    graph.overwrite(node, replacement)


def _silence_aliases(graph: Graph, unused: Tensor) -> None:
    """A top graph is not swept, so the identities that nobody reads would go on reading the tensor."""
    for alias in graph.consumers(unused):
        _silence_aliases(graph, graph.output(alias))
        graph.overwrite(alias, messages.NodeDef(op="NoOp", input=[f"^{unused.node}"]))


def _identity(name: str, inputs: Sequence[tuple[Tensor, int]]) -> Node:
    node = messages.NodeDef(name=name, input=[str(tensor) for tensor, _ in inputs])
    if len(inputs) == 1:
        node.op, node.attr["T"].type = "Identity", inputs[0][1]
    else:
        node.op = "IdentityN"
        node.attr["T"].list.type.extend(dtype for _, dtype in inputs)
    return node
