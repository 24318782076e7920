"""A SavedModel's signatures: the public names of its inputs and outputs."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, Literal

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from bnfold.adapters.tensorflow.inputs import INPUTS
from bnfold.adapters.tensorflow.operations import Operations, Ref
from bnfold.adapters.tensorflow.shapes import Spec
from bnfold.errors import InputError

type Side = Literal["inputs", "outputs"]


def _parts(info: Any) -> list[Ref]:
    """The tensors behind one input or output, which may be sparse or ragged."""
    sparse = info.coo_sparse
    names = [info.name, sparse.indices_tensor_name, sparse.values_tensor_name, sparse.dense_shape_tensor_name]
    names += [component.name for component in info.composite_tensor.components]
    return [Ref.parse(name) for name in names if name]


def _entries(signatures: Mapping[str, Any], side: Side) -> Iterator[tuple[str, list[Ref]]]:
    for signature in signatures.values():
        yield from ((key, _parts(info)) for key, info in sorted(getattr(signature, side).items()))


def aliases(signatures: Mapping[str, Any], side: Side) -> dict[str, list[Ref]]:
    found: dict[str, list[Ref]] = {}
    for key, refs in _entries(signatures, side):
        found.setdefault(key, []).extend(refs)
    return found


def tensors_of(signatures: Mapping[str, Any], side: Side) -> list[Ref]:
    return list(dict.fromkeys(ref for _, refs in _entries(signatures, side) for ref in refs))


def check_inputs(signatures: Mapping[str, Any], operations: Operations) -> None:
    """TensorFlow 1 lets a signature feed any tensor, but a fold may change or remove all except placeholders."""
    for key, refs in _entries(signatures, "inputs"):
        if not all(ref.node in operations and operations[ref.node].kind in INPUTS for ref in refs):
            raise InputError(f"the signature's input {key!r} is not a Placeholder; export the model with one there")


def restricted(signatures: Mapping[str, Any], inputs: Container[str], outputs: Sequence[Ref]) -> dict[str, Any]:
    """The signatures, less the inputs and outputs that have gone. One that is left with no output goes too."""
    kept = {}
    for name, old in signatures.items():
        new = SignatureDef()
        new.CopyFrom(old)
        for key, info in old.inputs.items():
            if not all(ref.node in inputs for ref in _parts(info)):
                del new.inputs[key]
                new.defaults.pop(key, None)
        for key, info in old.outputs.items():
            if not all(ref in outputs for ref in _parts(info)):
                del new.outputs[key]
        if new.outputs:
            kept[name] = new
    return kept


def serving(inputs: Mapping[str, Ref], outputs: Sequence[Ref], specs: Mapping[Ref, Spec]) -> Any:
    """A signature whose outputs go by their tensors' names."""

    def entry(ref: Ref) -> dict[str, Any]:
        spec = specs.get(ref, Spec())
        return {"name": ref.tensor_name, "dtype": spec.enum, "tensor_shape": tf.TensorShape(spec.shape).as_proto()}

    return SignatureDef(
        inputs={name: entry(ref) for name, ref in inputs.items()},
        outputs={str(ref): entry(ref) for ref in outputs},
        method_name=tf.saved_model.PREDICT_METHOD_NAME,
    )
