"""Moves a text front end out of a graph, into the JSON of Hugging Face's `tokenizers`.

The graph is read backward from the ids: padding, the table, the split, and then each standardising step.
"""

import string

from rnnrewrite.errors import InputError, RefusedError
from rnnrewrite.frozen.regex import matches_empty_text, translated
from rnnrewrite.frozen.signature import Frozen
from rnnrewrite.frozen.tokenizer_json import (
    BY_CHARACTER,
    LOWER_CASE,
    Json,
    Rows,
    document,
    replacing,
    splitting,
    whole_words,
)
from rnnrewrite.graph import ops
from rnnrewrite.graph.emit import Emitter, dtype_of
from rnnrewrite.graph.expr import Leaf
from rnnrewrite.graph.graph import Graph, Tensor, node_name
from rnnrewrite.graph.values import INT64, STRING, Node, attribute, placeholder_node

_REARRANGING = ("Cast", "EnsureShape", "ExpandDims", "Reshape", "Squeeze")
_SPACE = r"[\t-\r ]"


def looks_up_words(node: Node) -> bool:
    return node.op == "LookupTableFindV2" and attribute(node, "Tin") == STRING


def extract_tokenizer(frozen: Frozen) -> Json:
    """Makes each text input take ids instead, and returns the tokenizer that gives them."""
    graph = frozen.module.top
    texts = {tensor.node: name for name, tensor in frozen.inputs.items() if dtype_of(graph, tensor) == STRING}
    lookups = [node for node in graph.nodes.values() if looks_up_words(node)]
    if not texts or not lookups:
        raise InputError("--tokenizer needs a model that looks the words of a text input up in a vocabulary")
    tokenizers = []
    for lookup in lookups:
        front = _FrontEnd(frozen, lookup)
        tokenizers.append(front.tokenizer())
        if front.text.name not in texts:
            raise RefusedError(
                f"the text {front.text.name!r} is looked up twice, and can become only one input"
            )
        frozen.inputs[texts.pop(front.text.name)] = front.cut()
    if any(other != tokenizers[0] for other in tokenizers):
        raise RefusedError("its text inputs are tokenized differently, and --tokenizer writes one file")
    frozen.outputs = {name: graph.current(tensor) for name, tensor in frozen.outputs.items()}
    frozen.commit()
    if frozen.unfed_placeholders():
        raise RefusedError("the model reads its text in another way too, which ids cannot stand for")
    frozen.tables = {name: table for name, table in frozen.tables.items() if name in frozen.module.top.nodes}
    return tokenizers[0]


class _FrontEnd:
    def __init__(self, frozen: Frozen, lookup: Node) -> None:
        self._graph = graph = frozen.module.top
        table, words, default = graph.inputs(lookup)
        keys, ids = frozen.tables[graph.source(table).node]
        self._vocabulary = {key.decode(errors="replace"): int(id) for key, id in zip(keys, ids)}
        self._unknown = _number(graph, default)
        self._splitter, standardised = _split(graph, words)
        self._steps, self.text = _standardiser(graph, standardised)
        self._ids, self._length, self._padding = self._after(lookup)

    def _after(self, lookup: Node) -> tuple[Tensor, int | None, int]:
        """Follows the ids to where they are dense. Returns those, their fixed length and their padding."""
        graph, ids, padding = self._graph, Tensor(lookup.name), 0
        while len(readers := _readers(graph, ids)) == 1:
            node = readers[0]
            inputs = graph.inputs(node)
            test = graph.producer(inputs[0], "Equal") if node.op == "SelectV2" else None
            word = None if test is None else graph.constant(graph.inputs(test)[1])
            if word is not None and word.dtype == object:  # The mask token is not in the table.
                padding = self._vocabulary[word.item().decode()] = _number(graph, inputs[1])
            elif node.op == "RaggedTensorToTensor" and self._splitter:
                length = (graph.integers(inputs[0]) or [-1])[-1]
                return Tensor(node.name), length if length > 0 else None, _number(graph, inputs[2])
            elif not self._splitter or node.op not in _REARRANGING:
                break
            ids = Tensor(node.name)
        if self._splitter or self._unknown < 0:
            raise RefusedError(
                "its words do not become one padded row of ids. A tokenizer cannot give counts, tf-idf, "
                "ragged output or several buckets for unknown words"
            )
        return ids, 1, padding

    def cut(self) -> Tensor:
        """Puts a new input in the place of the ids, and returns it."""
        graph = self._graph
        shape = graph.size(Tensor(self.text.name), 0), self._length
        fed = Tensor(graph.add(placeholder_node(graph.fresh_name("ids"), INT64, shape)).name)
        ids = ops.cast(Leaf(fed, INT64), dtype_of(graph, self._ids))
        if len(graph.shape(self._ids) or ()) == 1:
            ids = ops.squeeze(ids, 1)
        graph.redirect(self._ids, Emitter(graph, "ids")(ids))
        _drop_waits_for(graph, self.text)
        return fed

    def tokenizer(self) -> Json:
        model = whole_words(self._vocabulary, self._unknown)
        return document(self._steps, self._splitter, model, Rows(self._length, self._padding))


def _drop_waits_for(graph: Graph, text: Node) -> None:
    """Removes the control edges that would keep the front end alive: its lookups and checks are stateful."""
    front = {text.name}
    for node in list(graph.ancestors(graph.nodes)):
        if any(tensor.node in front for tensor in graph.inputs(node)):
            front.add(node.name)
        elif any(node_name(text) in front for text in graph.controls(node)):
            kept = [text for text in graph.controls(node) if node_name(text) not in front]
            graph.set_inputs(node, [*graph.inputs(node), *kept])


def _readers(graph: Graph, tensor: Tensor) -> list[Node]:
    """Lists the nodes that read a tensor's values, and not only its size."""
    return [reader for reader in graph.readers(tensor) if reader.op not in ("Shape", "Size")]


def _number(graph: Graph, tensor: Tensor) -> int:
    if (values := graph.integers(_behind(graph, tensor))) is None:
        raise RefusedError(f"the id that node {tensor.node!r} gives is not a constant")
    return values[0]


def _behind(graph: Graph, tensor: Tensor) -> Tensor:
    return graph.behind(tensor, *_REARRANGING)


def _split(graph: Graph, words: Tensor) -> tuple[Json | None, Tensor]:
    """Returns how a text is split into the words, if it is, and that text."""
    node = graph.nodes[_behind(graph, words).node]
    inputs = graph.inputs(node)
    if node.op == "StringSplitV2":
        separator = graph.constant(inputs[1])
        if separator is None or separator.item() or attribute(node, "maxsplit", -1) >= 0:
            raise RefusedError("it splits its text at a separator of its own, and keeps empty words")
        return splitting(f"{_SPACE}+", "Removed"), inputs[0]
    decoder = (
        graph.producer(_behind(graph, inputs[0]), "UnicodeDecode") if node.op == "UnicodeEncode" else None
    )
    if decoder is not None:
        return BY_CHARACTER, graph.inputs(decoder)[0]
    return None, words


def _standardiser(graph: Graph, text: Tensor) -> tuple[list[Json], Node]:
    """Returns the normalizers that give a text, and the input that they start from."""
    steps: list[Json] = []
    while (node := graph.nodes[_behind(graph, text).node]).op != "Placeholder":
        steps[:0] = _normalizers(graph, node)
        text = graph.inputs(node)[0]
    if any(size != 1 for size in (graph.shape(Tensor(node.name)) or ())[1:]):
        raise RefusedError(f"its input {node.name!r} holds several texts in a row, and a tokenizer takes one")
    return steps, node


def _normalizers(graph: Graph, node: Node) -> list[Json]:
    if node.op == "StringLower" and attribute(node, "encoding"):
        return [*LOWER_CASE]
    if node.op == "StringLower":  # By default TensorFlow lowers ASCII alone.
        return [replacing(capital, capital.lower()) for capital in string.ascii_uppercase]
    if node.op == "StringStrip":
        return [replacing(rf"\A{_SPACE}+|{_SPACE}+\z", "")]
    settings = [attribute(node, name) for name in ("pattern", "rewrite")]
    if node.op == "RegexReplace":
        constants = (graph.constant(tensor) for tensor in graph.inputs(node)[1:])
        settings = [None if constant is None else constant.item().decode() for constant in constants]
    if None in settings or not attribute(node, "replace_global", True):
        what = "n-grams" if node.op == "StringNGrams" else f"op {node.op} (node {node.name!r})"
        raise RefusedError(f"a tokenizer cannot do {what} exactly, only lower-casing and regex replacements")
    pattern, rewrite = settings
    if "\\" in rewrite:
        raise RefusedError(f"the replacement {rewrite!r} refers to its match, which a tokenizer's cannot")
    if rewrite and matches_empty_text(pattern):
        raise RefusedError(
            f"the pattern {pattern!r} puts {rewrite!r} into an empty text, which a tokenizer leaves empty. "
            "Take that step out of the model, and do it before tokenizing"
        )
    return [replacing(translated(pattern), rewrite)]
