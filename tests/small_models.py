"""Small ONNX models, for the tests of the command, the files and the report."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tests.topologies import random_statistics


def residual_net(blocks=1, *, seed=0, shape=("batch", 4, 8, 8), prefix="", negative_variance=False):
    """Each block has a batch norm `bn<i>` that folds into `conv<i>`, and one, `stuck<i>`, that cannot fold."""
    rng = np.random.default_rng(seed)
    nodes, weights = [], {}

    def add(kind, name, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"{name}.out"], prefix + name, **attributes))
        return f"{name}.out"

    def norm(name, x):
        mean, variance, gamma, beta = random_statistics(rng, 4)
        stored = {
            "gamma": gamma,
            "beta": beta,
            "mean": mean,
            "variance": -1 - variance if negative_variance else variance,
        }
        weights.update({f"{name}.{part}": values for part, values in stored.items()})
        return add("BatchNormalization", name, x, *(f"{name}.{part}" for part in stored), epsilon=1e-3)

    x = "image"
    for block in range(blocks):
        weights[f"kernel{block}"] = rng.normal(0, 0.01, (4, 4, 3, 3)).astype(np.float32)
        y = add("Conv", f"conv{block}", x, f"kernel{block}", pads=[1] * 4)
        y = add("Tanh", f"tanh{block}", norm(f"bn{block}", y))
        y = add("Sigmoid", f"sigmoid{block}", norm(f"stuck{block}", y))
        x = add("Add", f"add{block}", x, y)
    graph = helper.make_graph(
        nodes,
        "residual",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, shape)],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def with_gain(model):
    """The output times a second input, `gain`."""
    output = model.graph.output[0]
    model.graph.node.append(helper.make_node("Mul", [output.name, "gain"], ["scaled"], "scale"))
    model.graph.input.append(helper.make_tensor_value_info("gain", TensorProto.FLOAT, [1]))
    output.name = "scaled"
    return model


def save_with_external_data(model, path, location=None):
    onnx.save(model, path, save_as_external_data=True, location=location or f"{path.name}.data", size_threshold=256)


def images(count=2):
    return np.random.default_rng(1).normal(size=(count, 4, 8, 8)).astype(np.float32)


def predict(path, **inputs):
    return onnxruntime.InferenceSession(str(path)).run(None, {"image": images(), **inputs})[0]


def norms_in(path):
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    return [node.name for node in graph.node if node.op_type == "BatchNormalization"]


def contents(folder):
    """Everything under a folder, hidden entries included, to show that a failure changed nothing."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
