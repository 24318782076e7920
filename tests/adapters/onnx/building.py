"""Making small ONNX models with seeded weights, and checking folds in ONNX Runtime, without bnfold's help."""

import itertools

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

import bnfold
from tests.topologies import random_statistics


class Net:
    """Values are names. An array or number among a node's inputs becomes a constant."""

    def __init__(self, opset=18, dtype=np.float32, constants="initializers", outer=None):
        self.opset, self.dtype, self.constants = opset, np.dtype(dtype), constants
        self.rng = outer.rng if outer else np.random.default_rng(0)
        self.numbers = outer.numbers if outer else itertools.count()
        self.nodes, self.inputs, self.initializers, self.functions = [], [], [], []

    def inner(self, constants=None):
        """A net for a subgraph or function."""
        return Net(self.opset, self.dtype, constants or self.constants, outer=self)

    def input(self, *shape, name=None, dtype=None):
        name = name or f"x{next(self.numbers)}"
        self.inputs.append(helper.make_tensor_value_info(name, self._element(dtype), shape))
        return name

    def _element(self, dtype=None):
        return helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))

    def constant(self, value, name=None, dtype=None):
        array = np.asarray(value)
        array = array.astype(dtype or (self.dtype if array.dtype.kind == "f" else array.dtype))
        name = name or f"c{next(self.numbers)}"
        if self.constants == "nodes":
            self.nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
        else:
            self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def random(self, *shape):
        return self.rng.normal(0, 1, shape) / np.sqrt(np.prod(shape[1:]))

    def statistics(self, channels, signs="both"):
        """In the order of BatchNormalization's inputs."""
        mean, variance, gamma, beta = random_statistics(self.rng, channels, signs)
        return gamma, beta, mean, variance

    def op(self, op, *inputs, outputs=1, name=None, **attributes):
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = name or f"{op}{next(self.numbers)}"
        results = [f"{name}:{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
        self.nodes.append(helper.make_node(op, names, results, name, **attributes))
        return results[0] if len(results) == 1 else results

    def conv(self, x, before=4, after=4, size=3, bias=True, **attributes):
        kernel = self.random(after, before // attributes.get("group", 1), size, size)
        return self.op("Conv", x, kernel, *[self.random(after)] * bias, **attributes)

    def norm(self, x, channels=4, signs="both", epsilon=1e-3, **attributes):
        attributes |= {"is_test": 1} if self.opset < 7 and "is_test" not in attributes else {}
        return self.op("BatchNormalization", x, *self.statistics(channels, signs), epsilon=epsilon, **attributes)

    def graph(self, *outputs):
        """Outputs are names, or value infos where their type is not the net's."""
        infos = [
            helper.make_tensor_value_info(value, self._element(), None) if isinstance(value, str) else value
            for value in outputs
        ]
        return helper.make_graph(self.nodes, f"graph{next(self.numbers)}", self.inputs, infos, self.initializers)

    def function(self, name, inputs, outputs, attributes=(), **more):
        imports = [helper.make_opsetid("", self.opset), helper.make_opsetid("local", 1)]
        return helper.make_function("local", name, inputs, outputs, self.nodes, imports, attributes, **more)

    def model(self, *outputs):
        domains = sorted({node.domain for node in self.nodes} - {""})
        imports = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        model = helper.make_model(self.graph(*outputs), opset_imports=imports, ir_version=10, functions=self.functions)
        inferred = onnx.shape_inference.infer_shapes(model)
        for output, found in zip(model.graph.output, inferred.graph.output, strict=True):
            output.CopyFrom(found)
        return model


def nodes_of(model):
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for node in nodes:
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
    return nodes


def count(model, op="BatchNormalization"):
    return sum(node.op_type == op for node in nodes_of(model))


def noise(model, seed=7, size=3):
    """A value for each input without a default, with `size` for every dynamic size."""
    rng, defaults = np.random.default_rng(seed), {tensor.name for tensor in model.graph.initializer}
    arrays = {}
    for value in model.graph.input:
        if value.name not in defaults:
            tensor = value.type.tensor_type
            shape = [dim.dim_value if dim.dim_value > 0 else size for dim in tensor.shape.dim]
            array = rng.random(shape) < 0.5 if tensor.elem_type == TensorProto.BOOL else rng.normal(0, 1, shape)
            arrays[value.name] = np.asarray(array, helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return arrays


def run(model, arrays):
    """`model` may be a path."""
    if isinstance(model, onnx.ModelProto):
        if model.opset_import[0].version < 7:
            model = onnx.version_converter.convert_version(model, 7)
        model = model.SerializeToString()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(model, options).run(None, arrays)


def assert_same(original, folded, arrays=None, tolerance=2e-5):
    arrays = arrays or noise(original)
    for expected, found in zip(run(original, arrays), run(folded, arrays), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert np.abs(found.astype(float) - expected).max() <= tolerance * np.abs(expected).max()


def assert_valid_like(original, folded):
    """As valid as the original, with the same interface and no new dead weights."""
    if all(output.type.tensor_type.HasField("shape") for output in original.graph.output):
        onnx.checker.check_model(folded, full_check=True)
    assert list(folded.graph.output) == list(original.graph.output)
    assert list(folded.opset_import) == list(original.opset_import)
    assert _unread(folded) <= _unread(original)


def _unread(model):
    read = {name for node in nodes_of(model) for name in node.input} | {value.name for value in model.graph.output}
    made = {node.output[0] for node in model.graph.node if len(node.output) == 1}
    return (made | {tensor.name for tensor in model.graph.initializer}) - read


def fold(model, *examples, kept=0, because="", tolerance=2e-5, **options):
    """Fold, check what stays and why, and compare the result with the original."""
    before = model.SerializeToString()
    folded, report = bnfold.fold(model, *examples, **options)
    assert model.SerializeToString() == before
    assert len(report.kept) == kept, str(report)
    assert all(because in entry.reason for entry in report.kept), str(report)
    assert count(folded) <= kept
    assert_valid_like(model, folded)
    assert_same(model, folded, tolerance=tolerance)
    return folded
