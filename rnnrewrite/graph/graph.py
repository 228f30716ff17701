"""One editable view of a GraphDef or a FunctionDef."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rnnrewrite.graph import walk
from rnnrewrite.graph.ports import output_types, port_at, position_of
from rnnrewrite.graph.values import Node, Shape, read_array, read_shape

_MOST_AXES = 32


class Tensor(NamedTuple):
    """An output of a node, or an argument of a function.

    A function groups a node's outputs into named ports and counts within each. A top graph has no ports.
    """

    node: str
    slot: int = 0
    port: str = ""

    @staticmethod
    def parse(text: str) -> "Tensor":
        node, *rest = text.split(":")
        if len(rest) == 2:
            return Tensor(node, int(rest[1]), rest[0])
        return Tensor(node, int(rest[0])) if rest else Tensor(node)

    def __str__(self) -> str:
        if self.port:
            return f"{self.node}:{self.port}:{self.slot}"
        return f"{self.node}:{self.slot}" if self.slot else self.node


def node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


class Library(Protocol):
    """What a graph may ask of the module that holds it. `Module` documents each member."""

    meta_graph: Any
    graph_def: Any
    functions: dict[str, "Graph"]

    @property
    def callers(self) -> Mapping[str, list[tuple["Graph", Node]]]: ...
    @property
    def captured_tensors(self) -> Mapping[str, list[Any]]: ...
    @property
    def concrete_functions(self) -> Any: ...
    @property
    def exposed_tensors(self) -> list[Tensor]: ...
    @property
    def has_dataflow_loops(self) -> bool: ...
    def add_function(self, function: Any) -> "Graph": ...
    def callees(self, graph: "Graph") -> list[tuple[Node, str]]: ...
    def callees_of(self, node: Node) -> list[str]: ...
    def reachable(self, names: Iterable[str]) -> Iterator["Graph"]: ...
    def release(self, names: Iterable[str]) -> None: ...


class Graph:
    """The nodes of a top graph or a function. Edits apply at once, but unused nodes stay until `sweep`."""

    def __init__(self, module: Library, function: Any = None) -> None:
        self.module = module
        self.function = function
        self.name: str = function.signature.name if function else ""
        self.edited = False
        self.inferred_shapes: dict[Tensor, Shape | None] = {}
        self._node_list = function.node_def if function else module.graph_def.node
        self._successors: dict[Tensor, Tensor] = {}
        self._loose: set[str] = set()
        self._name_counts: dict[str, int] = defaultdict(int)

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.name: node for node in self._node_list}

    @cached_property
    def arguments(self) -> dict[str, int]:
        """Each argument's position, by name."""
        arguments = self.function.signature.input_arg if self.function else ()
        return {argument.name: position for position, argument in enumerate(arguments)}

    @property
    def results(self) -> list[Tensor]:
        function = self.function
        return [Tensor.parse(function.ret[result.name]) for result in function.signature.output_arg]

    def find(self, *ops: str) -> list[Node]:
        return [node for node in self._node_list if node.op in ops]

    @staticmethod
    def inputs(node: Node) -> list[Tensor]:
        return [Tensor.parse(text) for text in node.input if not text.startswith("^")]

    @staticmethod
    def controls(node: Node) -> list[str]:
        return [text for text in node.input if text.startswith("^")]

    def output(self, node: Node, position: int = 0) -> Tensor:
        return self.output_in_function(node, position) if self.function else Tensor(node.name, position)

    def output_in_function(self, node: Node, position: int) -> Tensor:
        if node.op in self.module.functions:
            results = self.module.functions[node.op].function.signature.output_arg
            return Tensor(node.name, 0, results[position].name)
        port, slot = port_at(node, position)
        return Tensor(node.name, slot, port)

    def position(self, tensor: Tensor) -> int:
        """A tensor's place among all outputs of its node. Imports TensorFlow, inside a function."""
        node = self.nodes[tensor.node]
        if not tensor.port:
            return tensor.slot
        if node.op in self.module.functions:
            results = self.module.functions[node.op].function.signature.output_arg
            return [result.name for result in results].index(tensor.port)
        return [output[:2] for output in output_types(node)].index((tensor.port, tensor.slot))

    def source(self, tensor: Tensor) -> Tensor:
        """Returns the tensor behind any identities."""
        while (node := self.nodes.get(tensor.node)) is not None and node.op in ("Identity", "IdentityN"):
            tensor = Tensor.parse(node.input[tensor.slot])
        return tensor

    def producer(self, tensor: Tensor, *ops: str) -> Node | None:
        """Returns the node that computes the tensor, identities aside. If `ops` are given, it must be one."""
        node = self.nodes.get(self.source(tensor).node)
        return node if node is not None and (not ops or node.op in ops) else None

    def behind(self, tensor: Tensor, *ops: str) -> Tensor:
        """Follows a tensor back through identities, and through the first input of each of the `ops`."""
        while (node := self.producer(tensor)) is not None and node.op in ops:
            tensor = self.inputs(node)[0]
        return self.source(tensor)

    def constant(self, tensor: Tensor) -> NDArray[Any] | None:
        node = self.producer(tensor, "Const")
        return None if node is None else read_array(node.attr["value"].tensor)

    def integers(self, tensor: Tensor) -> list[int] | None:
        """The entries of a constant, if they are whole numbers."""
        if (node := self.producer(tensor, "ConcatV2", "Range")) is not None:
            return self._order_of_axes(node)
        value = self.constant(tensor)
        if value is None or value.dtype == object or not np.isfinite(value).all() or (value % 1).any():
            return None
        return [int(item) for item in value.ravel()]

    def _order_of_axes(self, node: Node) -> list[int] | None:
        """Evaluates `concat([[1, 0], range(2, rank)], 0)` and its parts, as TensorFlow 1 spelled an order."""
        inputs = self.inputs(node)
        if any(self.producer(tensor, node.op, "ConcatV2") is not None for tensor in inputs):
            return None
        parts = [part for part in map(self.integers, inputs) if part is not None]
        entries = [entry for part in parts for entry in part]
        if len(parts) != len(inputs):
            return None
        if node.op == "ConcatV2":
            return entries[:-1] if parts[-1] == [0] else None
        start, limit, stride = entries
        return list(range(start, limit)) if stride == 1 and limit - start <= _MOST_AXES else None

    def shape(self, tensor: Tensor) -> Shape | None:
        if tensor in self.inferred_shapes:
            return self.inferred_shapes[tensor]
        if tensor.node in self.arguments:
            return self._argument_shape(self.arguments[tensor.node])
        node = self.nodes[tensor.node]
        if node.op == "Const":
            return read_shape(node.attr["value"].tensor.tensor_shape)
        shapes = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()
        position = 0 if len(shapes) == 1 else position_of(node, tensor.port, tensor.slot)
        if position is not None and position < len(shapes):
            return read_shape(shapes[position])
        if node.op in ("Placeholder", "VariableV2") and "shape" in node.attr:
            return read_shape(node.attr["shape"].shape)
        if node.op == "Fill" and (sizes := self.integers(self.inputs(node)[0])) is not None:
            return tuple(sizes)
        return self.shape(self.source(tensor)) if node.op in ("Identity", "IdentityN") else None

    def size(self, tensor: Tensor, axis: int) -> int | None:
        shape = self.shape(tensor)
        return shape[axis] if shape and -len(shape) <= axis < len(shape) else None

    def _argument_shape(self, position: int) -> Shape | None:
        function = self.function
        if position in function.arg_attr and "_output_shapes" in function.arg_attr[position].attr:
            return next(map(read_shape, function.arg_attr[position].attr["_output_shapes"].list.shape), None)
        shapes = function.attr["_input_shapes"].list.shape if "_input_shapes" in function.attr else ()
        return read_shape(shapes[position]) if position < len(shapes) else None

    @cached_property
    def _users(self) -> dict[str, dict[str, None]]:
        """The users of each node. The inner dicts are ordered sets, so that edits are reproducible."""
        users: dict[str, dict[str, None]] = defaultdict(dict)
        for node in self._node_list:
            for text in node.input:
                users[node_name(text)][node.name] = None
        return users

    def users(self, name: str) -> list[Node]:
        """The nodes that take data or control from the named one."""
        return [self.nodes[user] for user in self._users[name]]

    def consumers(self, tensor: Tensor) -> list[Node]:
        return [user for user in self.users(tensor.node) if tensor in self.inputs(user)]

    def uses(self, tensor: Tensor) -> list[tuple[Node, int]]:
        """Lists each node that takes a tensor, with each position at which it does."""
        return [
            (user, position)
            for user in self.users(tensor.node)
            for position, operand in enumerate(self.inputs(user))
            if operand == tensor
        ]

    def readers(self, tensor: Tensor) -> list[Node]:
        """Lists the nodes that compute with a tensor, or with an identity of it."""
        readers = []
        for user in self.consumers(tensor):
            if user.op in ("Identity", "IdentityN"):
                places = [at for at, operand in enumerate(self.inputs(user)) if operand == tensor]
                readers += [reader for at in places for reader in self.readers(self.output(user, at))]
            else:
                readers.append(user)
        return readers

    def exposed(self) -> list[Tensor]:
        """The tensors that are read from outside."""
        return self.results if self.function else self.module.exposed_tensors

    def is_used(self, tensor: Tensor) -> bool:
        return tensor in self.exposed() or any(
            user.op != "Identity" or self.is_used(self.output(user)) for user in self.consumers(tensor)
        )

    def ancestors(self, names: Iterable[str], *, control: bool = True, short_of: str = "") -> Iterator[Node]:
        """Yields the named nodes and all that they need, each after its inputs (back edges aside).

        The search ends before any node whose op is `short_of`.
        """

        def searched(names: Iterable[str]) -> list[str]:
            return [name for name in names if name in self.nodes and self.nodes[name].op != short_of]

        def needs(name: str) -> list[str]:
            references = self.nodes[name].input
            return searched(node_name(text) for text in references if control or not text.startswith("^"))

        for name in walk.dependencies_first(searched(names), needs):
            yield self.nodes[name]

    def fresh_name(self, wanted: str) -> str:
        name = wanted
        while name in self.nodes or name in self.arguments:
            self._name_counts[wanted] += 1
            name = f"{wanted}_{self._name_counts[wanted]}"
        return name

    def add(self, node: Node) -> Node:
        users, nodes = self._users, self.nodes
        self._node_list.append(node)
        nodes[node.name] = self._node_list[-1]
        for text in node.input:
            users[node_name(text)][node.name] = None
        self.edited = True
        return nodes[node.name]

    def set_inputs(self, node: Node, inputs: Iterable[Tensor | str]) -> None:
        """Replaces a node's inputs. Data comes first, then control inputs as "^name"."""
        texts = [str(item) for item in inputs]
        for name in map(node_name, node.input):
            self._users[name].pop(node.name, None)
            self._loose.add(name)
        node.input[:] = texts
        for name in map(node_name, texts):
            self._users[name][node.name] = None
        self.edited = True

    def set_input(self, node: Node, position: int, tensor: Tensor) -> None:
        self.set_inputs(node, [*node.input[:position], tensor, *node.input[position + 1 :]])

    def overwrite(self, node: Node, replacement: Node) -> None:
        """Gives a node another op, inputs and attributes. Its name and device stay."""
        self.set_inputs(node, replacement.input)
        node.op = replacement.op
        node.ClearField("experimental_type")
        node.ClearField("attr")
        for name, value in replacement.attr.items():
            node.attr[name].CopyFrom(value)
        self._loose.add(node.name)

    def redirect(self, old: Tensor, new: Tensor) -> None:
        """Makes every use of `old` a use of `new`."""
        if old == new:
            return
        for user in self.consumers(old):
            data = [new if tensor == old else tensor for tensor in self.inputs(user)]
            self.set_inputs(user, [*data, *self.controls(user)])
        for name, text in list(self.function.ret.items()) if self.function else ():
            if Tensor.parse(text) == old:
                self.function.ret[name] = str(new)
        self._successors[old] = new
        self._loose.update((old.node, new.node))
        self.edited = True

    def current(self, tensor: Tensor) -> Tensor:
        """Returns what stands now for a tensor that was found before the latest edits."""
        while tensor in self._successors:
            tensor = self._successors[tensor]
        return tensor

    def sweep(self) -> None:
        """Drops what the edits left unused. A top graph keeps it: anyone may fetch its tensors by name."""
        loose, self._loose = self._loose, set()
        self._successors.clear()
        if not self.function:
            return
        kept = {tensor.node for tensor in self.results} | set(self.function.control_ret.values())
        kept |= {node_name(each.name) for each in self.module.captured_tensors.get(self.name, ())}
        dead: set[str] = set()
        while loose:
            name = loose.pop()
            if name in self.nodes and name not in kept and name not in dead and not self._users[name]:
                dead.add(name)
                for needed in map(node_name, self.nodes[name].input):
                    self._users[needed].pop(name, None)
                    loose.add(needed)
        self.remove(dead)

    def remove(self, names: set[str]) -> None:
        if not names:
            return
        for position in reversed([at for at, node in enumerate(self._node_list) if node.name in names]):
            del self._node_list[position]
        for index in ("nodes", "_users"):
            self.__dict__.pop(index, None)
        self.edited = True
