"""Names the tensors of a TFLite file for a reader: by layer, and by what each is.

The converter's names list the nodes that a tensor came from, and take a third of a small file.
"""

from collections import Counter
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from rnnrewrite.backends.tflite.flatbuffer import TfliteFile

_WEIGHTED = ("FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D")
_ROLES = {("GATHER", 0): "table"} | {
    (op, at): role for op in _WEIGHTED for at, role in ((1, "kernel"), (2, "bias"))
}
_NO_LAYERS = ("Cudnn", "Tensordot")
"""Scopes that are named after an op."""
_CALLEES = ("cond", "body", "then", "else")


def name_tensors(file: TfliteFile, recurrent: Mapping[str, str]) -> None:
    """`recurrent` gives the recurrent layers, by the scopes under which their nodes were written."""
    (signature,) = file.model.signatureDefs
    main = file.model.subgraphs[signature.subgraphIndex]

    def layer_of(operator: Any) -> str:
        names = [main.tensors[index].name.decode() for index in operator.outputs]
        scopes = PurePosixPath("".join(names[:1]).partition(";")[0]).parents
        own = (recurrent[str(scope)] for scope in scopes if str(scope) in recurrent)
        return next(own, None) or next(
            (scope.name for scope in scopes if not scope.name.startswith(_NO_LAYERS)), ""
        )

    ends = {entry.tensorIndex: entry.name for entry in (*signature.outputs, *(signature.inputs or ()))}
    _name(file, main, [layer_of(operator) for operator in main.operators or ()], Counter(), "")
    for index, name in ends.items():
        main.tensors[index].name = name


def _name(file: TfliteFile, graph: Any, scopes: list[str], loops: Counter[str], within: str) -> None:
    """Names a subgraph's tensors, and the subgraphs that it calls. `scopes` has an entry per operator."""
    names = dict.fromkeys(graph.inputs, "arg")
    for operator, scope in zip(graph.operators or (), scopes):
        op, prefix = file.builtin_name(operator), scope and f"{scope}/"
        for at, index in enumerate(operator.inputs):
            names.setdefault(index, prefix + _ROLES.get((op, at), "const"))
        names |= dict.fromkeys(operator.outputs, prefix + op.lower())
        if op in ("WHILE", "IF"):
            owner = scope or within
            loops[owner] += 1
            title = f"{owner}/{op.lower()}_{loops[owner]}".lstrip("/")
            for part in _CALLEES:
                if (index := getattr(operator.builtinOptions, f"{part}SubgraphIndex", None)) is not None:
                    inner = file.model.subgraphs[index]
                    inner.name = f"{title}/{part}".encode()
                    _name(file, inner, [""] * len(inner.operators or ()), loops, owner)
    seen = Counter[str]()
    for index, tensor in enumerate(graph.tensors):
        name = names.get(index, "const")
        tensor.name = (f"{name}_{seen[name]}" if seen[name] else name).encode()
        seen[name] += 1
