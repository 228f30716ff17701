"""A meta graph: the top graph, its library of functions and its signatures."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rnnrewrite.graph import walk
from rnnrewrite.graph.graph import Graph, Library, Tensor
from rnnrewrite.graph.protos import copy, messages
from rnnrewrite.graph.values import Node, attribute

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")

STATE_UPDATES = "rnnrewrite_state_updates"
"""A collection of the nodes that must run on every call, although no output needs them."""

_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")
_FUNCTION_ATTRIBUTES = frozenset({"f", "body", "cond", "then_branch", "else_branch", "branches"})


@dataclass(frozen=True)
class GraphSignature:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    dense: bool
    """Every input and output is a plain tensor: none is sparse or ragged."""

    @property
    def nodes(self) -> list[str]:
        """The nodes that it feeds and fetches."""
        return [tensor.node for tensor in (*self.inputs.values(), *self.outputs.values())]


def function_references(node: Node) -> list[Any]:
    """The NameAttrLists through which a node names functions."""
    references: list[Any] = []
    for name in node.attr:
        if name in _FUNCTION_ATTRIBUTES or name.endswith(("func", "fn", "predicate")):
            value = node.attr[name]
            references += [value.func] if value.HasField("func") else value.list.func
    return references


def first_passed(node: Node) -> int:
    """Returns the position of the first input that a node passes on. A branch keeps its condition."""
    return 1 if node.op in BRANCHES else 0


class Module:
    def __init__(self, meta_graph: Any) -> None:
        self.meta_graph = meta_graph
        self.graph_def = meta_graph.graph_def
        self.top = Graph(self)
        self.functions = {f.signature.name: Graph(self, f) for f in self.graph_def.library.function}
        self._callees: dict[str, list[tuple[Node, str]]] = {}
        self._released: set[str] = set()
        self._name_counts: dict[str, int] = defaultdict(int)

    @staticmethod
    def empty(like: Library | None = None) -> "Module":
        module = Module(messages.MetaGraphDef())
        if like is not None:
            module.graph_def.versions.CopyFrom(like.graph_def.versions)
        return module

    def copy(self) -> "Module":
        duplicate = Module(copy(self.meta_graph))
        duplicate.top.inferred_shapes = dict(self.top.inferred_shapes)
        return duplicate

    @property
    def graphs(self) -> list[Graph]:
        return [self.top, *self.functions.values()]

    @property
    def has_object_graph(self) -> bool:
        """Whether Python objects were saved beside the graph, as TensorFlow 2 does."""
        return bool(self.meta_graph.object_graph_def.nodes)

    @property
    def must_compile(self) -> bool:
        """Whether a function was saved with `jit_compile=True`, so that only XLA may run it."""
        return any(attribute(graph.function, "_XlaMustCompile") for graph in self.functions.values())

    @property
    def concrete_functions(self) -> Any:
        """The functions that Python can call once the model is loaded, by name."""
        return self.meta_graph.object_graph_def.concrete_functions

    @cached_property
    def captured_tensors(self) -> dict[str, list[Any]]:
        """The object graph's references to tensors inside functions, which custom gradients read."""
        captured = defaultdict(list)
        for saved in self.meta_graph.object_graph_def.nodes:
            if saved.HasField("captured_tensor"):
                captured[saved.captured_tensor.concrete_function].append(saved.captured_tensor)
        return dict(captured)

    @cached_property
    def has_dataflow_loops(self) -> bool:
        """Whether the top graph has TensorFlow 1's loops, which are made of frames and back edges."""
        return bool(self.top.find("Enter"))

    @property
    def signatures(self) -> dict[str, GraphSignature]:
        def tensors(infos: Any) -> dict[str, Tensor]:
            return {key: Tensor.parse(infos[key].name) for key in sorted(infos) if infos[key].name}

        return {
            key: GraphSignature(
                tensors(proto.inputs),
                tensors(proto.outputs),
                dense=all(info.name for info in (*proto.inputs.values(), *proto.outputs.values())),
            )
            for key, proto in sorted(self.meta_graph.signature_def.items())
            if not key.startswith("__saved_model_")
        }

    @property
    def fed_nodes(self) -> list[str]:
        """The nodes that the signatures feed."""
        return [tensor.node for signature in self.signatures.values() for tensor in signature.inputs.values()]

    @property
    def fetched_nodes(self) -> list[str]:
        """The nodes that the signatures fetch."""
        return [tensor.node for tensor in self.exposed_tensors]

    @property
    def roots(self) -> list[str]:
        """The nodes that loading the model and calling its signatures start from."""
        return [*self.fed_nodes, *self.fetched_nodes, *self.state_updates, *self.setup_nodes]

    @cached_property
    def exposed_tensors(self) -> list[Tensor]:
        """The outputs of all signatures."""

        def names(info: Any) -> list[str]:
            sparse = info.coo_sparse
            parts = [sparse.values_tensor_name, sparse.indices_tensor_name, sparse.dense_shape_tensor_name]
            return [info.name, *parts, *(part.name for part in info.composite_tensor.components)]

        return [
            Tensor.parse(name)
            for key, proto in sorted(self.meta_graph.signature_def.items())
            if not key.startswith("__saved_model_")
            for _, info in sorted(proto.outputs.items())
            for name in names(info)
            if name
        ]

    @property
    def initializers(self) -> list[str]:
        """The nodes that fill the lookup tables."""
        meta_graph = self.meta_graph
        if _INIT_SIGNATURE in meta_graph.signature_def:
            names = [info.name for info in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
        else:
            present = [key for key in _INIT_COLLECTIONS if key in meta_graph.collection_def]
            names = list(meta_graph.collection_def[present[0]].node_list.value) if present else []
        return [Tensor.parse(name).node for name in names]

    @property
    def state_updates(self) -> list[str]:
        collections = self.meta_graph.collection_def
        return list(collections[STATE_UPDATES].node_list.value) if STATE_UPDATES in collections else []

    @property
    def setup_nodes(self) -> list[str]:
        """All that runs when the model is loaded."""
        saver = self.meta_graph.saver_def
        restore = [saver.restore_op_name, saver.filename_tensor_name] if saver.restore_op_name else []
        return [Tensor.parse(name).node for name in restore] + self.initializers

    def callees_of(self, node: Node) -> list[str]:
        direct = [node.op] if node.op in self.functions else []
        return direct + [reference.name for reference in function_references(node)]

    def callees(self, graph: Graph) -> list[tuple[Node, str]]:
        """Each function that a graph names, with the node that does, as of the last `settle`."""
        if graph.name not in self._callees:
            nodes = graph.nodes.values()
            self._callees[graph.name] = [(node, name) for node in nodes for name in self.callees_of(node)]
        return self._callees[graph.name]

    @cached_property
    def callers(self) -> dict[str, list[tuple[Graph, Node]]]:
        """The nodes that name each function, as of the last `settle`."""
        callers: dict[str, list[tuple[Graph, Node]]] = defaultdict(list)
        for graph in self.graphs:
            for node, name in self.callees(graph):
                callers[name].append((graph, node))
        return callers

    def reachable(self, names: Iterable[str]) -> Iterator[Graph]:
        """Yields the named functions and all that they call."""
        return walk.reachable(
            (self.functions[name] for name in names),
            lambda graph: [self.functions[name] for _, name in self.callees(graph)],
        )

    def nodes_behind(self, names: Iterable[str]) -> Iterator[tuple[Graph, Node]]:
        """Every node that may run when the named nodes of the top graph are fetched."""
        nodes = list(self.top.ancestors(names))
        yield from ((self.top, node) for node in nodes)
        for graph in self.reachable(name for node in nodes for name in self.callees_of(node)):
            yield from ((graph, node) for node in graph.nodes.values())

    def interface(self, graph: Graph) -> tuple[str | None, str | None]:
        """The interface that a function implements, and the device type on which Grappler picks it."""
        function = graph.function
        return attribute(function, "api_implements"), attribute(function, "api_preferred_device")

    @cached_property
    def active_graphs(self) -> list[Graph]:
        """All graphs but the GPU implementations that no node calls, and what only they call."""
        uncalled = [graph for graph in self.functions.values() if not self.callers[graph.name]]
        roots = [graph.name for graph in uncalled if self.interface(graph)[1] != "GPU"]
        active = {graph.name for graph in self.reachable(roots + [n for _, n in self.callees(self.top)])}
        return [self.top, *(graph for graph in self.functions.values() if graph.name in active)]

    def find(self, *ops: str) -> Iterator[tuple[Graph, Node]]:
        return ((graph, node) for graph in self.active_graphs for node in graph.find(*ops))

    def add_function(self, function: Any) -> Graph:
        """Adds a copy, under a fresh name if its own is taken."""
        self.graph_def.library.function.append(function)
        added = self.graph_def.library.function[-1]
        wanted = added.signature.name
        while added.signature.name in self.functions:
            self._name_counts[wanted] += 1
            added.signature.name = f"{wanted}_{self._name_counts[wanted]}"
        graph = self.functions[added.signature.name] = Graph(self, added)
        graph.edited = True
        return graph

    def release(self, names: Iterable[str]) -> None:
        """Marks functions to be dropped at the next `settle`, unless something still needs them."""
        self._released.update(names)

    def settle(self) -> list[Graph]:
        """Ends a round of edits: drops what they left unused, and returns the graphs that they changed."""
        edited = [graph for graph in self.graphs if graph.edited]
        if not edited and not self._released:
            return []
        for graph in edited:
            graph.sweep()
            graph.edited = False
            self.release(name for _, name in self._callees.pop(graph.name, ()))
        self._drop_released()
        for index in ("callers", "active_graphs", "exposed_tensors"):
            self.__dict__.pop(index, None)
        return [graph for graph in edited if not graph.function or graph.name in self.functions]

    def _drop_released(self) -> None:
        library = self.graph_def.library
        candidates = {graph.name for graph in self.reachable(self._released & self.functions.keys())}
        self._released = set()
        needed = [name for name in self.functions if name not in candidates]
        needed += [name for _, name in self.callees(self.top)]
        needed += [*self.concrete_functions, *self.captured_tensors]
        needed += [entry.gradient_func for entry in (*library.gradient, *library.registered_gradients)]
        dead = candidates - {graph.name for graph in self.reachable(n for n in needed if n in self.functions)}
        for position, name in reversed(list(enumerate(self.functions))):
            if name in dead:
                del library.function[position], self.functions[name]
                self._callees.pop(name, None)
