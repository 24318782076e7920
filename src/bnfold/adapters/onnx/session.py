"""Running nodes in ONNX Runtime, without ever serialising their heavy weights."""

import contextlib
import os
import zlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime as ort
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from bnfold.adapters.onnx import dialect, protos
from bnfold.adapters.onnx.flat import Flat
from bnfold.adapters.onnx.weights import Weights, is_heavy, is_stub, point, stubs
from bnfold.errors import CannotRun, Error
from bnfold.graph import Array

_IR_VERSION = 10
_FATAL_ONLY = 4
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


class Session:
    """Some of a model's nodes, either run exactly as written or optimised as for deployment.

    With `pooled`, runs reuse one pool of memory, all of which lives as long as the session or any of its results.
    """

    def __init__(
        self,
        flat: Flat,
        nodes: Iterable[NodeProto],
        inputs: Sequence[ValueInfoProto],
        outputs: Sequence[str],
        *,
        optimised: bool = False,
        pooled: bool = False,
    ) -> None:
        with _running():
            self._model = _assemble(flat, nodes, inputs, outputs)
            self._outputs = list(outputs)
            self._options = _options(optimised, pooled)
            self._is_random = not optimised and _seed(self._model)
            self._feed: dict[str, Array] = {}
            self._files: dict[str, Array] = {}
            weights = Weights(ChainMap({}, flat.weights.sources))
            dialect.move_to_supported_opset(self._model)
            if not optimised:
                dialect.widen_bfloat16(self._model, weights)
            self._supply(weights, as_inputs=not optimised)
            self._session = self._start()

    def __call__(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        arrays = {name: _widened(array) for name, array in arrays.items()}
        with _running():
            # A session draws the same random numbers only on its first run.
            session = self._start() if self._is_random else self._session
            return dict(zip(self._outputs, session.run(self._outputs, {**self._feed, **arrays}), strict=True))

    def _supply(self, weights: Weights, *, as_inputs: bool) -> None:
        """ONNX Runtime copies initializers but not inputs. It optimises only around initializers."""
        graph = self._model.graph
        heavy, overridable = _lift_heavy(self._model), {value.name for value in graph.input}
        for stub in stubs(self._model):
            weights.embed(stub)
        for stub in heavy:
            if as_inputs and stub.data_type < TensorProto.BFLOAT16:
                self._feed[stub.name] = weights.array(stub)
                if stub.name not in overridable:
                    graph.input.append(helper.make_tensor_value_info(stub.name, stub.data_type, stub.dims))
            else:
                file = f"weights{len(self._files)}"
                self._files[file] = weights.raw(stub)
                point(stub, location=file)
                graph.initializer.append(stub)
        if self._files:
            sizes = [data.size for data in self._files.values()]
            self._options.add_external_initializers_from_files_in_memory(
                list(self._files), list(self._files.values()), sizes
            )

    def _start(self) -> ort.InferenceSession:
        return ort.InferenceSession(
            self._model.SerializeToString(), self._options, ["CPUExecutionProvider"], enable_fallback=False
        )


def _widened(array: Any) -> Any:
    is_bfloat16 = isinstance(array, np.ndarray) and array.dtype == ml_dtypes.bfloat16
    return array.astype(np.float32) if is_bfloat16 else array


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # ONNX Runtime's errors share no other base.
        cause = " ".join(str(error).split())
        raise CannotRun(f"ONNX Runtime cannot run the model: {cause}") from error


def _assemble(
    flat: Flat, nodes: Iterable[NodeProto], inputs: Sequence[ValueInfoProto], outputs: Sequence[str]
) -> ModelProto:
    model = ModelProto(ir_version=_IR_VERSION, opset_import=flat.model.opset_import)
    graph = model.graph
    graph.name = "bnfold"
    graph.node.extend(nodes)
    graph.input.extend(inputs)
    graph.output.extend(ValueInfoProto(name=name) for name in outputs)
    read = (name for node in graph.node for name in protos.reads(node))
    free = dict.fromkeys([*(value.name for value in inputs), *outputs, *read])
    stored = [flat.initializers[name] for name in free if name in flat.initializers]
    graph.initializer.extend(tensor for tensor in stored if isinstance(tensor, TensorProto))
    graph.sparse_initializer.extend(tensor for tensor in stored if not isinstance(tensor, TensorProto))
    # A function that takes a graph as an attribute is not inlined.
    if any(node.domain and protos.subgraphs(node) for node in protos.all_nodes(graph.node)):
        model.functions.extend(flat.model.functions)
    return model


def _lift_heavy(model: ModelProto) -> list[TensorProto]:
    """Take the heavy stubs out of every graph. Names are unique, so the main graph can supply them all."""
    heavy = []
    for graph in reversed(protos.all_graphs(model.graph)):
        returned = {value.name for value in graph.output}
        held = protos.stored_tensors(graph)
        lifted = {name: t for name, t in held.items() if is_stub(t) and is_heavy(t) and name not in returned}
        for name, tensor in lifted.items():
            tensor.name = name
            heavy.append(tensor)
        protos.replace_all(graph.initializer, (tensor for tensor in graph.initializer if tensor.name not in lifted))
        protos.replace_all(graph.node, (node for node in graph.node if protos.first_output(node) not in lifted))
    return heavy


def _seed(model: ModelProto) -> bool:
    """Fix the random numbers of each op that draws any, and say whether there is one."""
    random = [
        node
        for node in protos.all_nodes(model.graph.node)
        if protos.standard_op(node) in _RANDOM or (protos.standard_op(node) == "Dropout" and len(node.input) > 2)
    ]
    for node in random:
        if "seed" not in protos.attributes(node):
            seed = zlib.crc32(node.name.encode()) & 0xFFFF
            node.attribute.append(helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))
    return bool(random)


def _options(optimised: bool, pooled: bool) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    threads = os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
    # Two sessions take turns, and the threads of the idle one would spin on the other's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_cpu_mem_arena = pooled
    if not optimised:
        # It would otherwise fold batch norms itself, in both of the models that are being compared.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_pattern = False
    return options
