"""Small graphs, built and run by TensorFlow, as modules."""

from contextlib import contextmanager

import tensorflow as tf

from rnnrewrite.graph.module import Module
from rnnrewrite.graph.protos import messages

v1 = tf.compat.v1


@contextmanager
def dataflow_graph():
    """A graph in which loops, conditionals and arrays take TensorFlow 1's form."""
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        v1.enable_control_flow_v2()


def module_of(build, feed, *, dataflow=False, shapes=True):
    """`build` is given a placeholder for each array of `feed`. Its results are named y0, y1, ..."""
    with dataflow_graph() if dataflow else tf.Graph().as_default() as graph:
        inputs = {name: v1.placeholder(value.dtype, value.shape, name) for name, value in feed.items()}
        outputs = [tf.identity(y, f"y{at}") for at, y in enumerate(tf.nest.flatten(build(**inputs)))]
    meta_graph = messages.MetaGraphDef()
    meta_graph.graph_def.ParseFromString(graph.as_graph_def(add_shapes=shapes).SerializeToString())
    signature = meta_graph.signature_def["serving_default"]
    for infos, tensors in ((signature.inputs, inputs.values()), (signature.outputs, outputs)):
        for tensor in tensors:
            infos[tensor.op.name].name = tensor.name
    return Module(meta_graph)


def run(module, feed):
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        tf.import_graph_def(v1.GraphDef.FromString(module.graph_def.SerializeToString()), name="")
        fetches = [f"{tensor.node}:{tensor.slot}" for tensor in module.exposed_tensors]
        return session.run(fetches, {f"{name}:0": value for name, value in feed.items()})


def ops_in(module):
    return [node.op for graph in module.graphs for node in graph.nodes.values()]
