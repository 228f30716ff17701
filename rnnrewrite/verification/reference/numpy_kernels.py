"""Makes a graph run on any CPU by handing the nodes that cannot to NumPy.

It also gives the graph the documented meaning of the masks on which it would fail.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from rnnrewrite.graph.emit import Emitter, dtype_of, emitter_at, replace
from rnnrewrite.graph.expr import Expr, Leaf, Operation, op
from rnnrewrite.graph.graph import Graph, Tensor
from rnnrewrite.graph.masks import is_read_off
from rnnrewrite.graph.module import LOOPS, Module
from rnnrewrite.graph.ports import output_types
from rnnrewrite.graph.protos import messages
from rnnrewrite.graph.trace import Value, origins
from rnnrewrite.graph.values import BOOL, INT64, Node, attribute, numpy_type
from rnnrewrite.options import GateOrder
from rnnrewrite.runner import CannotRun
from rnnrewrite.verification.reference import Masks, Probe, nchw
from rnnrewrite.verification.reference.cudnn import Array, Cudnn, fitted, reverse_valid_steps
from rnnrewrite.verification.reference.layers import LayerSite, recurrent_sites

GUARD_MESSAGE = "does not correspond to right-padded sequences"
LENGTH_MESSAGE = "a length is outside the input"

_COMPILATION = ("_XlaMustCompile", "_XlaCompile")
_KERAS_GATES = {"lstm": "ifgo", "gru": "zrn"}
_LIBRARIES = {"ifgo": "cudnn", "rzn": "cudnn", "ifog": "miopen", "zrn": "miopen"}


class NumpyKernels:
    """Edits the module. TensorFlow holds the NumPy functions only for as long as this object lives."""

    def __init__(
        self, module: Module, gate_order: GateOrder | None, *, odd_masks: Masks, exposes_layers: bool
    ) -> None:
        """With masks as saved only kernels are replaced, as a result must mend its own masks."""
        import tensorflow as tf

        self._gate_order = gate_order or GateOrder.CUDNN
        self._exposes_layers = exposes_layers
        self._registry = tf.Graph()
        self._probes: dict[tuple[Graph, Tensor], Probe] = {}
        sites = {key: recurrent_sites(module, key) for key in module.signatures}
        for graph in module.graphs:
            for node in graph.nodes.values():
                node.device = ""
            # XLA cannot call NumPy.
            for holder in filter(None, (graph.function, *graph.nodes.values())):
                for name in _COMPILATION:
                    holder.attr.pop(name, None)
            masks = _asserted_masks(graph) if odd_masks is Masks.FITTED else {}
            edits = [(node, self._kernel_for(graph, node, masks)) for node in graph.nodes.values()]
            for node, outputs in edits:
                if outputs is not None:
                    replace(graph, node, dict(enumerate(outputs)))
            for node in graph.find("Assert"):
                on_a_mask = any(mask.node in _behind(graph, node) for mask in masks.values())
                if on_a_mask and _is_guard(graph, node):
                    graph.overwrite(node, messages.NodeDef(op="NoOp", input=graph.controls(node)))
            for kernel in graph.find("BlockLSTM", "BlockLSTMV2"):
                self._check_length(graph, kernel)
            for loop in () if odd_masks is Masks.AS_SAVED else graph.find(*LOOPS):
                self._fit_masks(graph, loop, may_cut=odd_masks is Masks.FITTED)
        self.probes = {key: [self._probe(site) for site in found] for key, found in sites.items()}
        """By signature."""
        module.settle()

    def _probe(self, site: LayerSite) -> Probe:
        place = site.graph, site.outputs[0]
        if place not in self._probes:
            is_output = self._exposes_layers and not site.graph.function
            probe = self._probes[place] = Probe(site.layer, is_output)
            if site.sequence is not None:
                self._intercept(site.graph, site.sequence, partial(probe.entering, site.time_axis))
            for tensor in site.outputs:
                self._intercept(site.graph, tensor, probe.leaving)
        return self._probes[place]

    def _intercept(self, graph: Graph, tensor: Tensor, function: Callable[[Array], Array]) -> None:
        """Passes a tensor through a function, on the way to all that read it."""
        old = graph.current(tensor)
        (call,) = self._call(function, [old], [dtype_of(graph, old)])
        new = Emitter(graph, "probe")(call)
        graph.redirect(old, new)
        graph.set_inputs(graph.nodes[new.node], [old])
        for signature in () if graph.function else graph.module.meta_graph.signature_def.values():
            for info in signature.outputs.values():
                if info.name and Tensor.parse(info.name) == old:
                    info.name = f"{new.node}:0"

    def _call(
        self, function: Callable[..., Any], inputs: Sequence[Tensor], types: Sequence[int]
    ) -> list[Expr]:
        """Outputs that the function does not return are zeros."""
        import tensorflow as tf

        def typed(*arrays: Array) -> list[Array]:
            wide = [a.astype(np.float64) if "float" in a.dtype.name else a for a in map(np.asarray, arrays)]
            with np.errstate(all="ignore"):  # Verification feeds NaN and infinity on purpose.
                results = function(*wide)
                results = results if isinstance(results, list) else [results]
                padded = [*results, *[np.zeros(())] * len(types)]
                return [np.array(each, numpy_type(dtype), order="C") for each, dtype in zip(padded, types)]

        with self._registry.as_default():
            token = tf.numpy_function(typed, [], [tf.float32])[0].op.get_attr("token").decode()
        node = Operation("PyFuncStateless", tuple(map(Leaf, inputs)), {"token": token, "Tout": types})
        return [node[position] for position in range(len(types))]

    def _kernel_for(self, graph: Graph, node: Node, masks: dict[Tensor, Tensor]) -> list[Expr] | None:
        inputs = graph.inputs(node)
        function: Callable[..., Any]
        if node.op in ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"):
            mask = masks.get(graph.source(inputs[-1]))
            inputs[-1] = mask or inputs[-1]
            cudnn = _settings(node, _library(graph, node) or self._gate_order.value)
            function = partial(_recur, cudnn, mask is not None)
        elif node.op.startswith("CudnnRNN") and "Params" in node.op:
            function = partial(_convert_params, node.op, _settings(node, "cudnn"))
        elif node.op == "ReverseSequence" and graph.source(inputs[1]) in masks and _wraps_cudnn(graph, node):
            inputs[1] = masks[graph.source(inputs[1])]
            function = partial(_reverse, attribute(node, "seq_dim"))
        elif attribute(node, "data_format", "").startswith("NC") and node.op in nchw.KERNELS:
            attrs = {name: attribute(node, name) for name in node.attr}
            attrs |= {
                name: list(node.attr[name].list.i) for name in attrs if node.attr[name].HasField("list")
            }
            function = partial(nchw.KERNELS[node.op], attrs)
        elif node.op.startswith("Cudnn") or attribute(node, "data_format", "").startswith("NC"):
            raise CannotRun(f"there is no reference for {node.op} (node {node.name!r})")
        else:
            return None
        return self._call(function, inputs, [dtype for *_, dtype in output_types(node)])

    def _check_length(self, graph: Graph, kernel: Node) -> None:
        """Makes an error of a length beyond the input, on which the kernel would abort the process."""
        (length,) = self._call(_within, graph.inputs(kernel)[:2], [INT64])
        graph.set_inputs(kernel, [emitter_at(graph, kernel)(op("Identity", length)), *kernel.input[1:]])

    def _fit_masks(self, graph: Graph, loop: Node, *, may_cut: bool) -> None:
        lists = [graph.producer(tensor, "TensorListFromTensor") for tensor in graph.inputs(loop)]
        masks = [node for node in lists if node is not None and attribute(node, "element_dtype") == BOOL]
        sequence = next((node for node in lists if node is not None and node not in masks), None)
        if sequence is None:
            return
        for node in masks:
            flags, reversal = graph.inputs(node)[0], graph.producer(graph.inputs(node)[0], "ReverseV2")
            backward = reversal is not None and graph.integers(graph.inputs(reversal)[1]) == [0]
            operands = [graph.inputs(reversal)[0] if backward else flags, graph.inputs(sequence)[0]]
            cuts = may_cut and not (backward and is_read_off(*(Value(graph, each) for each in operands)))
            (fit,) = self._call(partial(_fit_to_sequence, backward, cuts), operands, [BOOL])
            graph.set_inputs(node, [emitter_at(graph, node)(op("Identity", fit)), *node.input[1:]])


def _settings(node: Node, library: str) -> Cudnn:
    given = {field.name: attribute(node, field.name) for field in fields(Cudnn) if field.name in node.attr}
    return Cudnn(**given, library=library)


def _recur(
    cudnn: Cudnn,
    masked: bool,
    x: Array,
    h: Array,
    c: Array,
    params: Array,
    steps: Any = None,
) -> list[Array]:
    axis = 0 if cudnn.time_major else 1
    if masked:
        steps = np.moveaxis(fitted(steps, x.shape[axis], axis), axis, 1)
    elif steps is not None:
        if steps.max() > x.shape[axis] or steps.min() < 0:
            raise ValueError(LENGTH_MESSAGE)
        steps = np.arange(x.shape[axis]) < steps[:, None]
    return cudnn.run(x, h, c, params, steps)[: 3 if cudnn.rnn_mode == "lstm" else 2]


def _within(length: Array, sequence: Array) -> Array:
    if not 0 <= length <= len(sequence):
        raise ValueError(LENGTH_MESSAGE)
    return length


def _reverse(axis: int, x: Array, mask: Array) -> Array:
    return reverse_valid_steps(x, np.moveaxis(fitted(mask, x.shape[axis], axis), axis, 1), axis)


def _fit_to_sequence(backward: bool, cuts: bool, mask: Array, sequence: Array) -> Array:
    steps = len(sequence) if cuts else max(len(sequence), len(mask))
    return fitted(mask, steps, 0)[:: -1 if backward else 1]


def _convert_params(name: str, cudnn: Cudnn, layers: Any, units: Any, features: Any, *given: Array) -> Any:
    sizes = int(layers), int(units), int(features)
    if name == "CudnnRNNParamsSize":
        return np.array([sum(np.prod(shape) for _, shape in cudnn.stored(*sizes))])
    if "ToCanonical" in name:
        return list(cudnn.unpack(given[0], *sizes).values())
    return np.concatenate([tensor.ravel() for tensor in given])


def _library(graph: Graph, node: Node) -> str | None:
    """Keras splits its kernel into gates in an order of its own, and packs them as the library wants."""
    gates = _KERAS_GATES.get(attribute(node, "rnn_mode", "lstm"), "")
    for packing in origins(Value(graph, graph.inputs(node)[3])):
        if packing.op != "ConcatV2" or len(packing.inputs) != 4 * len(gates) + 1:
            continue
        order = ""
        for piece in packing.inputs[: len(gates)]:
            path = []
            for _ in range(3):
                piece = Value(piece.graph, piece.graph.source(piece.tensor))
                path.append((piece.op, piece.tensor.slot))
                piece = next(iter(piece.inputs), piece)
            if [name for name, _ in path] == ["Reshape", "Transpose", "Split"]:
                order += gates[path[-1][1] : path[-1][1] + 1]
        return _LIBRARIES.get(order)
    return None


def _is_guard(graph: Graph, assertion: Node) -> bool:
    return any(GUARD_MESSAGE in str(graph.constant(tensor)) for tensor in graph.inputs(assertion)[1:])


def _behind(graph: Graph, assertion: Node) -> set[str]:
    """The few nodes that the condition is made of, and their inputs."""
    names = {graph.inputs(assertion)[0].node}
    for _ in range(6):
        names |= {t.node for name in names if name in graph.nodes for t in graph.inputs(graph.nodes[name])}
    return names


def _asserted_masks(graph: Graph) -> dict[Tensor, Tensor]:
    """Keras 3's masks, by the lengths that it counts from them for cuDNN."""
    guarded = {
        name for node in graph.find("Assert") if _is_guard(graph, node) for name in _behind(graph, node)
    }
    masks = {}
    for node in graph.find("CudnnRNNV3"):
        lengths = graph.source(graph.inputs(node)[4])
        total = graph.producer(lengths, "Sum")
        cast = total and graph.producer(graph.inputs(total)[0], "Cast")
        if cast is not None and graph.inputs(cast)[0].node in guarded:
            masks[lengths] = graph.inputs(cast)[0]
    return masks


def _wraps_cudnn(graph: Graph, node: Node) -> bool:
    neighbours = [graph.producer(graph.inputs(node)[0]), *graph.users(node.name)]
    return any(other is not None and other.op == "CudnnRNNV3" for other in neighbours)
