"""Cuts a module down to what some of its nodes need."""

from collections.abc import Iterable

from rnnrewrite.graph.module import Module
from rnnrewrite.graph.values import attribute


def pruned(module: Module, roots: Iterable[str], *, twins: bool = False) -> Module:
    """A copy with the given nodes of the top graph and all that they need.

    Signatures that lose a tensor are dropped. `twins` keeps the functions that Grappler could swap in.
    """
    nodes = list(module.top.ancestors(roots))
    functions = list(module.reachable(name for node in nodes for name in module.callees_of(node)))
    if twins:
        interfaces = {module.interface(graph)[0] for graph in functions} - {None}
        alike = [
            graph.name for graph in module.functions.values() if module.interface(graph)[0] in interfaces
        ]
        functions = list(module.reachable([*(graph.name for graph in functions), *alike]))

    source, meta_graph = module.meta_graph, Module.empty(like=module).meta_graph
    meta_graph.graph_def.node.extend(nodes)
    meta_graph.graph_def.library.function.extend(g.function for g in sorted(functions, key=lambda g: g.name))
    for node in meta_graph.graph_def.node:
        # Colocation may name a node that is gone.
        if attribute(node, "_class") is not None:
            del node.attr["_class"]
    kept = {node.name for node in nodes}
    for key, proto in source.signature_def.items():
        infos = (*proto.inputs.values(), *proto.outputs.values())
        if all(not info.name or info.name.partition(":")[0] in kept for info in infos):
            meta_graph.signature_def[key].CopyFrom(proto)
    for key, collection in source.collection_def.items():
        names = [name.partition(":")[0] for name in collection.node_list.value]
        if collection.HasField("any_list") or (names and kept.issuperset(names)):
            meta_graph.collection_def[key].CopyFrom(collection)
    if source.saver_def.restore_op_name.partition(":")[0] in kept:
        meta_graph.saver_def.CopyFrom(source.saver_def)
    meta_graph.asset_file_def.extend(source.asset_file_def)
    meta_graph.meta_info_def.tags.extend(source.meta_info_def.tags)
    if module.has_object_graph:
        # An empty root, which says which generation of TensorFlow wrote the model.
        meta_graph.object_graph_def.nodes.add()

    result = Module(meta_graph)
    result.top.inferred_shapes = dict(module.top.inferred_shapes)
    return result


def serving(module: Module, keys: Iterable[str], *, twins: bool = False) -> Module:
    """A copy with what it takes to load the model and to run the named signatures."""
    signatures, keys = module.signatures, list(keys)
    tensors = [
        t for key in keys for t in (*signatures[key].inputs.values(), *signatures[key].outputs.values())
    ]
    roots = [*(tensor.node for tensor in tensors), *module.state_updates, *module.setup_nodes]
    result = pruned(module, roots, twins=twins)
    for key in result.signatures.keys() - set(keys):
        del result.meta_graph.signature_def[key]
    return result
