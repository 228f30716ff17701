"""Loads a graph model into a TensorFlow session, as a server would."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnrewrite.errors import InputError, brief
from rnnrewrite.formats.graph_model import GraphModel
from rnnrewrite.graph.graph import Tensor
from rnnrewrite.graph.live import imported, plain_cpu_config
from rnnrewrite.graph.module import Module
from rnnrewrite.graph.protos import messages
from rnnrewrite.graph.values import Node, attribute
from rnnrewrite.recurrence.marker import describe

_REACHES_OUTSIDE = re.compile(
    r"(Eager)?PyFunc.*|Write.*|Save.*|ShardedSave.*|MergeV2Checkpoints|Create.*Writer|Debug(Identity|N).*|Abort"
    r"|.*(Cache|Snapshot|DataService|Sql).*Dataset.*|DatasetToTFRecord|.*Rpc.*|Remote.*|(IO|Io)>.*"
)


def outside_effect(module: Module) -> str | None:
    """Describes a node that would write files or call Python when the model is loaded or a signature runs."""
    roots = [tensor.node for tensor in module.exposed_tensors] + module.setup_nodes + module.state_updates
    nodes = [node for _, node in module.nodes_behind(roots)]
    # Python loads a model through its object graph, which names functions of its own.
    nodes += [node for graph in module.reachable(_loading_functions(module)) for node in graph.nodes.values()]
    culprit = next(filter(_reaches_outside, nodes), None)
    return culprit and f"node {culprit.name!r} ({culprit.op}) would write files or call Python"


def _loading_functions(module: Module) -> list[str]:
    objects = module.meta_graph.object_graph_def.nodes
    ids = [each.restore_function for saved in objects for each in saved.saveable_objects.values()]
    for saved in objects:
        for child in saved.children:
            if child.local_name == "signatures":
                ids += [signature.node_id for signature in objects[child.node_id].children]
            elif saved.HasField("resource"):
                ids.append(child.node_id)
    names = [objects[at].bare_concrete_function.concrete_function_name for at in ids]
    names += [name for at in ids for name in objects[at].function.concrete_functions]
    return [name for name in names if name in module.functions]


def _reaches_outside(node: Node) -> bool:
    if node.op == "PrintV2":
        return attribute(node, "output_stream", "").startswith("file:")
    return bool(_REACHES_OUTSIDE.fullmatch(node.op)) and describe(attribute(node, "token", "")) is None


def asset_files(model: GraphModel, module: Module) -> dict[str, Path]:
    """By the name of the tensor that takes the path."""
    assets = list(module.meta_graph.asset_file_def)
    if "saved_model_assets" in module.meta_graph.collection_def:
        packed = module.meta_graph.collection_def["saved_model_assets"].any_list.value
        assets += [messages.AssetFileDef.FromString(each.value) for each in packed]
    for name in (Path(asset.filename) for asset in assets):
        # A table filled from any file of this host would carry that file into the result.
        if name.is_absolute() or ".." in name.parts:
            raise InputError(f"{model.source.path}: its asset {str(name)!r} lies outside the model")
    files = {asset.tensor_info.name: model.source.path / "assets" / asset.filename for asset in assets}
    return {name: path for name, path in files.items() if Tensor.parse(name).node in module.top.nodes}


@contextmanager
def literal_path(path: Path) -> Iterator[Path]:
    """Another path to a folder or a checkpoint, if TensorFlow would take this one for a pattern."""
    if not re.search(r"[\[*?]", str(path)):
        yield path
        return
    with TemporaryDirectory() as scratch:
        for entry in path.parent.iterdir():
            if entry.name == path.name or entry.name.startswith(f"{path.name}."):
                Path(scratch, "model" + entry.name.removeprefix(path.name)).symlink_to(
                    entry.resolve(), entry.is_dir()
                )
        yield Path(scratch, "model")


def open_session(model: GraphModel, module: Module, *, any_device: bool = False) -> Any:
    """With variables restored and tables filled. `module` is one of the model's, or cut from one."""
    import tensorflow as tf

    with imported(module) as graph:
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True) if any_device else plain_cpu_config()
        session = tf.compat.v1.Session(graph=graph, config=config)
    saver = module.meta_graph.saver_def
    assets = {name: str(path) for name, path in asset_files(model, module).items()}
    _fill_constants(session, model, module)
    try:
        if model.checkpoint is not None and saver.restore_op_name:
            with literal_path(model.checkpoint) as prefix:
                session.run(saver.restore_op_name, {saver.filename_tensor_name: str(prefix), **assets})
            _fill_shadowed_variables(session, model, module)
        session.run(module.initializers, assets)
    except (tf.errors.DataLossError, tf.errors.NotFoundError, tf.errors.OutOfRangeError) as error:
        raise InputError(
            f"{model.source.path}: its variables or assets cannot be read: {brief(error)}"
        ) from error
    return session


def _fill_constants(session: Any, model: GraphModel, module: Module) -> None:
    import tensorflow as tf

    fills, feeds = [], {}
    with session.graph.as_default() as graph:
        for name, array in model.constants.items():
            if name in module.top.nodes:
                handle, slot = graph.get_tensor_by_name(f"{name}:0"), tf.compat.v1.placeholder(array.dtype)
                fills.append(tf.raw_ops.AssignVariableOp(resource=handle, value=slot))
                feeds[slot] = array
    session.run(fills, feeds)


def _fill_shadowed_variables(session: Any, model: GraphModel, module: Module) -> None:
    """A Keras 3 model saved inside a tf.Module restores copies of its variables, but reads the originals.

    Python's loader takes the two for one. A session has to be told.
    """
    import tensorflow as tf

    restore = Tensor.parse(module.meta_graph.saver_def.restore_op_name).node
    restored = {node.name for node in module.top.ancestors([restore])}
    fills = []
    for graph in (whole.top for whole in model.modules):
        for initializer in graph.find("AssignVariableOp"):
            copy, value = graph.inputs(initializer)
            read = graph.producer(value, "ReadVariableOp")
            original = read and graph.inputs(read)[0].node
            if copy.node in restored and original in module.top.nodes and original not in restored:
                with session.graph.as_default() as live:
                    source, handle = (live.get_tensor_by_name(f"{name}:0") for name in (copy.node, original))
                    saved = tf.raw_ops.ReadVariableOp(resource=source, dtype=initializer.attr["dtype"].type)
                    fills.append(tf.raw_ops.AssignVariableOp(resource=handle, value=saved))
    session.run(fills)


def variable_values(session: Any, variables: list[Node]) -> dict[str, NDArray[Any]]:
    """By node, in one run: each run costs as much as the whole graph is large."""
    import tensorflow as tf

    def read(node: Node) -> Any:
        tensor = session.graph.get_tensor_by_name(f"{node.name}:0")
        if node.op != "VarHandleOp":
            return tensor
        return tf.raw_ops.ReadVariableOp(resource=tensor, dtype=node.attr["dtype"].type)

    with session.graph.as_default():
        values = session.run({node.name: read(node) for node in variables})
    return {name: np.asarray(value) for name, value in values.items()}
