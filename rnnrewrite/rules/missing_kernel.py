from collections.abc import Iterator

from rnnrewrite.backends import Silent
from rnnrewrite.frozen.ops.admitted import lacks_type
from rnnrewrite.frozen.ops.complex_numbers import is_complex
from rnnrewrite.frozen.ops.expansions import operand_type
from rnnrewrite.frozen.ops.foretelling import lacking_nodes
from rnnrewrite.frozen.ops.site import Runtime, Site
from rnnrewrite.frozen.tokenizer import looks_up_words
from rnnrewrite.graph.graph import Graph
from rnnrewrite.graph.layers import layer_of
from rnnrewrite.graph.module import LOOPS, Module
from rnnrewrite.graph.values import DOUBLE, STRING, Node, attribute, numpy_type
from rnnrewrite.keras import catalog
from rnnrewrite.keras.cutting import cutting_flags
from rnnrewrite.keras.lacking import lacking_op
from rnnrewrite.keras.model import KerasModel
from rnnrewrite.recurrence.lift.cudnn_node import FORWARD_OPS
from rnnrewrite.recurrence.lift.stepping import Stepping
from rnnrewrite.rules.rule import Fault, Rule, Settings, naming_op
from rnnrewrite.targets import Capability

_TOKENIZES = (
    "StaticRegexReplace",
    "RegexReplace",
    "StringLower",
    "StringSplitV2",
    "StringStrip",
    "UnicodeDecode",
    "UnicodeEncode",
)
_TOKENIZER = "pass --tokenizer tokenizer.json, which moves the text front end out of the model"
_FIX_SIZES = "name its axes, or pass --input-shape"
_CUT = "cut it off with --inputs or --outputs, or write a SavedModel"


class MissingKernel(Rule[Module | KerasModel]):
    """The target has no kernel for an op, or for the type that a recurrent layer computes in.

    ## Why it fails
    ONNX and TFLite cover arithmetic, and rnnrewrite spells out the ops that one of them lacks, such as those
    on complex numbers. That leaves most ops on strings, the decoders of audio and images, CTC's beam search,
    and a few on matrices, such as `Svd`. TFLite lacks float64 too. `tensorrt`, `openvino` and `litert-micro`
    lack more: all ops on strings, and some others, such as `Unique`. `litert-micro` also lacks int64, and
    any tensor whose size depends on values. `tensorrt` must know how many items a loop collects, and
    `openvino` the rank of every tensor.

    ## Fix
    `convert` refuses such a model, unless it is told what to leave out. `--tokenizer` moves a text front end
    into a file of its own, and `--inputs` and `--outputs` cut off a decoder or a head.
    The refusal names the flags for that.
    """

    code = "RR501"
    name = "missing-kernel"
    subject = (Module, KerasModel)
    spared_by = Capability.TENSORFLOW | Capability.LAYERS
    error = Silent("the runtime has no kernel for it")

    def applies(self, part: object, settings: Settings) -> bool:
        # `convert` meets a Keras file's ops in the graph that it traces.
        return isinstance(part, Module) and super().applies(part, settings)

    def find(self, subject: Module | KerasModel, settings: Settings, /) -> Iterator[Fault]:
        if isinstance(subject, KerasModel):
            return self._in_layers(subject, settings)
        return self._in_graphs(subject, settings)

    def _in_graphs(self, module: Module, settings: Settings) -> Iterator[Fault]:
        backend, nodes = settings.target.backend, list(module.nodes_behind(module.fetched_nodes))
        reason = backend.refusal(DOUBLE)
        if reason and (layers := [layer for place in nodes if (layer := _float64_layer(*place))]):
            yield from (_in_float64(layer, reason) for layer in layers)
            return
        has_vocabulary = any(looks_up_words(node) for _, node in nodes)
        if backend.runtime is None or (settings.moves_text and has_vocabulary):
            return

        def needs_sizes(site: Site) -> bool:
            return not settings.fixes_sizes and backend.needs_fixed_sizes(site)

        for site in lacking_nodes(
            module, backend.runtime, lambda site: backend.lacks(site) or needs_sizes(site)
        ):
            node, layer = site.node, layer_of(site.graph, site.node)
            if needs_sizes(site):
                yield self._uses(
                    node.op, layer, _FIX_SIZES, settings, f"{node.op} with no axes, on open sizes"
                )
                continue
            is_text = looks_up_words(node) or (has_vocabulary and node.op in _TOKENIZES)
            what = _with_type(node, backend.runtime) or backend.lacks(site)
            yield self._uses(node.op, layer, _TOKENIZER if is_text else _CUT, settings, what)

    def _in_layers(self, model: KerasModel, settings: Settings) -> Iterator[Fault]:
        backend = settings.target.backend
        for member in model.members():
            for layer in member.unwrapped():
                cleans = layer.config.get("standardize") or layer.config.get("split")
                if layer.is_a("TextVectorization") and cleans:
                    yield Fault(member.name, "is a TextVectorization", _TOKENIZER, error=self.error)
                is_double = "float64" in str(layer.config.get("dtype"))
                if layer.is_a(*catalog.RECURRENT) and is_double and (reason := backend.refusal(DOUBLE)):
                    yield _in_float64(member.name, reason)
                if op := lacking_op(layer, backend.formats[0], backend.lacking_ops):
                    flags = cutting_flags(model, [layer])
                    remedy = f"cut it off with {flags}, or write a SavedModel" if flags else _CUT
                    yield self._uses(op, member.name, remedy, settings)

    def _uses(self, op: str, layer: str, remedy: str, settings: Settings, what: str | None = None) -> Fault:
        error = naming_op(self.error_for(settings.target), op, in_place_of="...")
        return Fault(layer, f"uses {what or op}", remedy, error=error, op=op)


def _with_type(node: Node, runtime: Runtime) -> str | None:
    """Names a node's op with the type of its operands, if that type is what the runtime lacks."""
    if is_complex(node):
        return f"{node.op} on complex numbers"
    dtype = operand_type(node)
    if dtype and lacks_type(node, runtime):
        return f"{node.op} on {'strings' if dtype == STRING else numpy_type(dtype)}"
    return None


def _float64_layer(graph: Graph, node: Node) -> str | None:
    """Names the layer, if the node is a recurrent one that computes in float64."""
    if node.op in FORWARD_OPS and attribute(node, "T") == DOUBLE:
        return layer_of(graph, node, graph.inputs(node)[3])
    if node.op in LOOPS and DOUBLE in node.attr["T"].list.type:
        loop = Stepping.of(graph, node)
        return loop.layer() if loop.looks_recurrent() else None
    return None


def _in_float64(layer: str, reason: str) -> Fault:
    return Fault(layer, "computes in float64", reason, error=MissingKernel.error)
