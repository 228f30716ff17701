"""Turns expressions into nodes. Imports TensorFlow, for its op definitions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnrewrite.graph import values, walk
from rnnrewrite.graph.expr import Block, Constant, ControlFlow, Expr, Leaf, Operation, Output, Parameter
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.ports import op_definition, output_types
from rnnrewrite.graph.protos import messages, serialize
from rnnrewrite.graph.values import Node, Shape


def dtype_of(graph: Graph, tensor: Tensor) -> int:
    if tensor.node in graph.arguments:
        return graph.function.signature.input_arg[graph.arguments[tensor.node]].type
    node, position = graph.nodes[tensor.node], graph.position(tensor)
    if node.op in graph.module.functions:
        return graph.module.functions[node.op].function.signature.output_arg[position].type
    return output_types(node)[position][2]


class Typed(NamedTuple):
    tensor: Tensor
    dtype: int


class _Argument(NamedTuple):
    """An argument of the function that a loop or a branch calls."""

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
        self._typed: dict[Expr, Typed] = {}
        self._operations: dict[Operation, list[Typed]] = {}
        self._by_content: dict[bytes, Node] = {}

    def __call__(self, value: Expr) -> Tensor:
        return self.typed(value).tensor

    def run(self, operation: Operation) -> None:
        """Adds a node for its effect alone."""
        self._operation(operation)

    def typed(self, value: Expr) -> Typed:
        if value not in self._typed:
            self._typed[value] = self._emit(value)
        return self._typed[value]

    def _emit(self, value: Expr) -> Typed:
        if isinstance(value, Leaf):
            tensor = self.graph.current(value.tensor)
            return Typed(tensor, value.dtype or dtype_of(self.graph, tensor))
        if isinstance(value, Constant):
            node = values.constant_node("", value.value)
            node.input.extend(self._frame)
            return self._add(node)[0]
        operation, position = (value.operation, value.position) if isinstance(value, Output) else (value, 0)
        assert isinstance(operation, Operation), "a parameter escaped its block"
        if operation not in self._operations:
            self._operations[operation] = self._operation(operation)
        return self._operations[operation][position]

    def _add(self, node: Node) -> list[Typed]:
        """Adds the node unless an equal one is there, and returns its outputs."""
        content = serialize(node)
        if content not in self._by_content:
            node.name = self.graph.fresh_name(f"{self.scope}/{node.op}")
            if op_definition(node.op).is_stateful:
                node.input.extend(self._after)
                self.reads.append(f"^{node.name}")
            self._by_content[content] = self.graph.add(node)
        node = self._by_content[content]
        return [
            Typed(Tensor(node.name, slot, port) if self.graph.function else Tensor(node.name, at), dtype)
            for at, (port, slot, dtype) in enumerate(output_types(node))
        ]

    def _operation(self, operation: Operation) -> list[Typed]:
        if isinstance(operation, ControlFlow):
            return self._loop(operation) if "body" in operation.blocks else self._branch(operation)
        if operation.op == "Cast" and self.typed(operation.inputs[0]).dtype == operation.attrs["DstT"]:
            return [self.typed(operation.inputs[0])]
        return self._add(self._node(operation.op, operation.inputs, operation.attrs))

    def _node(self, op: str, inputs: Sequence[Expr], attrs: Mapping[str, Any]) -> Node:
        """Builds a node, with the attributes that follow from its inputs filled in."""
        definition, settings = op_definition(op), dict(attrs)
        declared = []
        # The arguments that are lists share the inputs that the others leave, in equal parts.
        lists = [each.name for each in definition.input_arg if each.number_attr or each.type_list_attr]
        length = (len(inputs) - len(definition.input_arg)) // max(len(lists), 1) + 1
        for argument in definition.input_arg:
            count = length if argument.name in lists else 1
            declared += [argument] * count
            if argument.number_attr:
                settings[argument.number_attr] = count
            elif argument.type_list_attr:
                settings[argument.type_list_attr] = []
        operands = self._operands(declared, inputs)
        for argument, operand in zip(declared, operands):
            if argument.type_attr:
                settings[argument.type_attr] = operand.dtype
            elif argument.type_list_attr:
                settings[argument.type_list_attr].append(operand.dtype)
        node = messages.NodeDef(op=op, input=[str(operand.tensor) for operand in operands])
        _set_attributes(node, definition, settings)
        return node

    def _operands(self, declared: list[Any], inputs: Sequence[Expr]) -> list[Typed]:
        """Emits a node's inputs. A Python number takes the type that the op or the other inputs call for."""
        pairs = list(zip(declared, inputs, strict=True))
        types = {
            argument.type_attr: self.typed(value).dtype
            for argument, value in pairs
            if argument.type_attr and not (isinstance(value, Constant) and value.adaptable)
        }
        operands = []
        for argument, value in pairs:
            wanted = argument.type or types.get(argument.type_attr)
            if isinstance(value, Constant) and value.adaptable and wanted:
                value = Constant(value.value.astype(values.numpy_type(wanted)))
            operands.append(self.typed(value))
        return operands

    def _loop(self, flow: ControlFlow) -> list[Typed]:
        """Emits a While. What its blocks capture becomes further variables, which the body hands on."""
        cond, body = flow.blocks["cond"], flow.blocks["body"]
        fixed = self._distinct(_captured(flow))
        arguments = [_Argument(passed, [own]) for own, passed in zip(body.own, flow.inputs)] + fixed
        handed_on = [argument.aliases[0] for argument in fixed]
        attrs = {
            "cond": self._function("cond", arguments, cond.results).name,
            "body": self._function("body", arguments, [*body.results, *handed_on]).name,
            "output_shapes": [self._shape(argument) for argument in arguments],
        }
        return self._add(self._node(flow.op, [each.passed for each in arguments], {**flow.attrs, **attrs}))

    def _branch(self, flow: ControlFlow) -> list[Typed]:
        """Emits an If. Both branches are passed all that either captures."""
        condition, *operands = flow.inputs
        given = [_Argument(passed, [own]) for own, passed in zip(flow.blocks["then_branch"].own, operands)]
        arguments, attrs = self._distinct(given + _captured(flow)), dict(flow.attrs)
        for role, block in flow.blocks.items():
            signature = self._function(role, arguments, block.results)
            attrs |= {role: signature.name, "Tout": [result.type for result in signature.output_arg]}
        return self._add(self._node(flow.op, [condition, *(each.passed for each in arguments)], attrs))

    def _distinct(self, arguments: list[_Argument]) -> list[_Argument]:
        """Merges the arguments that pass one tensor. TensorFlow has no gradient for such a branch."""
        by_tensor: dict[Tensor, _Argument] = {}
        for passed, aliases in arguments:
            by_tensor.setdefault(self(passed), _Argument(passed, [])).aliases.extend(aliases)
        return list(by_tensor.values())

    def _shape(self, argument: _Argument) -> Shape | None:
        inner = argument.aliases[0]
        return inner.shape if isinstance(inner, Parameter) else self.graph.shape(self(inner))

    def _function(self, role: str, arguments: list[_Argument], results: Sequence[Expr]) -> Any:
        """Adds a function to the module, and returns its signature."""
        function = messages.FunctionDef()
        function.signature.name = "rnnrewrite_" + re.sub(r"\W+", "_", f"{self.scope}_{role}", flags=re.ASCII)
        for position, argument in enumerate(arguments):
            function.signature.input_arg.add(
                name=f"argument_{position}", type=self.typed(argument.passed).dtype
            )
        values.set_shapes(function, [self._shape(argument) for argument in arguments], "_input_shapes")
        inner = Emitter(self.graph.module.add_function(function), role)
        function = inner.graph.function
        for argument, declared in zip(arguments, function.signature.input_arg):
            inner._typed |= dict.fromkeys(argument.aliases, Typed(Tensor(declared.name), declared.type))
        for position, result in enumerate(results):
            tensor, dtype = inner.typed(result)
            function.signature.output_arg.add(name=f"result_{position}", type=dtype)
            function.ret[f"result_{position}"] = str(tensor)
        return function.signature


def _captured(flow: ControlFlow) -> list[_Argument]:
    return [_Argument(value, [value]) for block in flow.blocks.values() for value in _captures(block)]


def _captures(block: Block) -> list[Expr]:
    """Lists the largest parts of a block that do not depend on its parameters, constants aside."""

    def is_outer(value: Expr) -> bool:
        return value.parameters.isdisjoint(block.own)

    parts = walk.reachable(block.results, lambda value: [] if is_outer(value) else _read_by(value))
    return [value for value in parts if is_outer(value) and not isinstance(value, Constant)]


def _read_by(value: Expr) -> list[Expr]:
    """Lists what an expression is computed from, in the scope where it stands."""
    if isinstance(value, Output):
        return [value.operation]
    if isinstance(value, ControlFlow):
        return [*value.inputs, *(argument.passed for argument in _captured(value))]
    return list(value.inputs) if isinstance(value, Operation) else []


def _set_attributes(node: Node, definition: Any, settings: Mapping[str, Any]) -> None:
    """Sets the attributes that differ from their default. An older TensorFlow refuses unknown ones."""
    kinds = {attr.name: attr.type for attr in definition.attr}
    defaults = {attr.name: attr.default_value for attr in definition.attr if attr.HasField("default_value")}
    for name, setting in settings.items():
        _set_attribute(node.attr[name], kinds.get(name), setting)
        if name in defaults and serialize(node.attr[name]) == serialize(defaults[name]):
            del node.attr[name]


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
    graph.module.release(graph.module.callees_of(node))
    for tensor in {each for user in graph.users(node.name) for each in graph.inputs(user)}:
        if tensor.node == node.name and graph.position(tensor) not in outputs:
            _silence_aliases(graph, tensor)
    shapes = {position: graph.shape(graph.output(node, position)) for position in outputs}
    if graph.function:
        for position, value in outputs.items():
            _move_readers(graph, node, position, value, emitter)
        replacement = messages.NodeDef(op="NoOp")
    else:
        # Anyone may fetch a top graph's tensors by name, so the node goes on yielding them.
        filler = Constant(np.zeros((), np.float32))
        positions = range(max(outputs, default=0) + 1)
        replacement = _identity("", [emitter.typed(outputs.get(position, filler)) for position in positions])
        values.set_shapes(replacement, [shapes.get(position, ()) for position in positions])
    replacement.input.extend([*graph.controls(node), *emitter.reads])
    graph.overwrite(node, replacement)


def _move_readers(graph: Graph, node: Node, position: int, value: Expr, emitter: Emitter) -> None:
    """Has all that read an output of a function's node, the object graph included, read `value` instead."""
    old, references = graph.output(node, position), graph.module.captured_tensors.get(graph.name, [])
    captured = [each for each in references if each.name == f"{node.name}:{position}"]
    if captured or graph.consumers(old) or old in graph.results:
        new = graph.add(_identity(graph.fresh_name(f"{node.name}/output"), [emitter.typed(value)]))
        values.set_shapes(new, [graph.shape(old)])
        graph.set_inputs(new, [*new.input, *graph.controls(node)])
        graph.redirect(old, graph.output(new))
        for each in captured:
            each.name = f"{new.name}:0"


def _silence_aliases(graph: Graph, unused: Tensor) -> None:
    """Makes NoOps of the identities of a tensor that is about to vanish. Nothing else reads them."""
    for alias in graph.consumers(unused):
        _silence_aliases(graph, graph.output(alias))
        graph.overwrite(alias, messages.NodeDef(op="NoOp", input=[f"^{unused.node}"]))


def _identity(name: str, inputs: Sequence[Typed]) -> Node:
    node = messages.NodeDef(name=name, input=[str(each.tensor) for each in inputs])
    if len(inputs) == 1:
        node.op, node.attr["T"].type = "Identity", inputs[0].dtype
    else:
        node.op = "IdentityN"
        node.attr["T"].list.type.extend(each.dtype for each in inputs)
    return node
