"""Each contestant as a function from the inputs by name to its outputs, and the race between them."""

from functools import partial

import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from rnnrewrite.backends.onnx.openvino import compile_for_cpu
from rnnrewrite.support import timing


def tensorflow(path):
    loaded = tf.saved_model.load(str(path))

    def run(feed):
        inputs = {name: tf.constant(value) for name, value in feed.items()}
        return [output.numpy() for output in loaded.signatures["serving_default"](**inputs).values()]

    return run


def onnx(path):
    settings = onnxruntime.SessionOptions()
    # Idle threads would spin on into the next contestant's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return partial(onnxruntime.InferenceSession(str(path), settings).run, None)


def tflite(path):
    interpreter = Interpreter(str(path))
    inputs = {
        each["name"].removeprefix("serving_default_").removesuffix(":0"): each["index"]
        for each in interpreter.get_input_details()
    }
    outputs = [each["index"] for each in interpreter.get_output_details()]

    def run(feed):
        for name, value in feed.items():
            interpreter.resize_tensor_input(inputs[name], value.shape)
        interpreter.allocate_tensors()
        for name, value in feed.items():
            interpreter.set_tensor(inputs[name], value)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def openvino(path):
    compiled = compile_for_cpu(path)
    return lambda feed: compiled(feed).to_tuple()


def require_agreement(contestants, feed):
    answers = {name: max(run(feed), key=np.ndim) for name, run in contestants.items()}
    exact = answers[min(answers, key=lambda name: name.endswith("int8"))]
    for name, answer in answers.items():
        atol = 0.1 if name.endswith("int8") else 1e-4
        np.testing.assert_allclose(answer, exact, atol=atol, err_msg=name)


def race(contestants, feed, seconds, least_turns=7):
    """Returns the median seconds of a call, once the contestants have shown that their sequences agree."""
    require_agreement(contestants, feed)
    return timing.race({name: partial(run, feed) for name, run in contestants.items()}, seconds, least_turns)
