"""Where Keras 3 and tf_keras differ, so that the rest of the adapter is written once."""

import importlib
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import keras
import numpy as np

from bnfold.errors import InputError
from bnfold.graph import Array


class Keras3:
    name = "keras"
    variable_stores = ("_trainable_variables", "_non_trainable_variables")

    def __init__(self) -> None:
        self.api = keras
        self.tree = keras.tree
        self.ops = keras.ops
        self.Variable = keras.Variable
        self.Functional = importlib.import_module("keras.src.models.functional").Functional

    def graph_of(self, layer: Any) -> Any:
        """The functional model that holds the layer's nodes, if it has any."""
        if isinstance(layer, self.api.Sequential):
            return layer._functional
        return layer if isinstance(layer, self.Functional) else None

    def structures(self, graph: Any) -> tuple[Any, Any]:
        return graph.input, graph.output

    def unpack(self, node: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        return node.operation, tuple(node.arguments.args), dict(node.arguments.kwargs)

    def is_symbolic(self, value: Any) -> bool:
        return isinstance(value, keras.KerasTensor)

    def takes_training(self, layer: Any) -> bool:
        return bool(getattr(layer, "_call_has_training_arg", False))

    def input_like(self, tensor: Any) -> Any:
        layer = tensor._keras_history[0]
        return type(layer).from_config(layer.get_config()).output

    def sequential(self, original: Any, layers: list[Any], name: str) -> Any:
        return self.api.Sequential([self.input_like(original.inputs[0]), *layers], name=name)

    def rename(self, layer: Any, name: str) -> None:
        layer.name = name

    def to_numpy(self, value: Any) -> Array:
        return np.asarray(keras.ops.convert_to_numpy(value))

    def to_tensor(self, value: Any) -> Any:
        return keras.ops.convert_to_tensor(value)

    def path_of(self, variable: Any) -> str:
        return str(variable.path)

    def variable_like(self, old: Any, value: Array, path: str) -> Any:
        new = keras.Variable(
            value,
            dtype=old.dtype,
            trainable=old.trainable,
            autocast=old._autocast,
            aggregation=old.aggregation,
            name=path.rpartition("/")[2],
        )
        new._path = path
        if new.name == old.name:
            new.regularizer, new.constraint = old.regularizer, old.constraint
        return new

    def tracks(self, layer: Any, attribute: str) -> bool:
        """Whether the layers and variables in an attribute count as the layer's own, as assignment makes them."""
        return type(vars(layer)[attribute]) not in (list, dict)

    def seal(self, layer: Any) -> None:
        """What Keras does once a layer is built."""
        if layer.built:
            layer._post_build()
            layer._lock_state()

    def save_h5(self, model: Any, file: Any) -> None:
        """Into an open HDF5 file."""
        importlib.import_module("keras.src.legacy.saving.legacy_h5_format").save_model_to_hdf5(model, file)

    def keeping_state(self, layers: Sequence[Any]) -> AbstractContextManager[object]:
        """Calls made inside leave the layers' statistics, recurrent states and random seeds as they were."""
        return keras.StatelessScope()


class Keras2(Keras3):
    name = "tf_keras"
    variable_stores = ("_trainable_weights", "_non_trainable_weights")

    def __init__(self) -> None:
        try:
            self.api = importlib.import_module("tf_keras")
        except ModuleNotFoundError as error:
            raise InputError(
                "a Keras 2 model needs tf_keras: in bnfold's folder, run pip install '.[keras]'"
            ) from error
        self.ops = importlib.import_module("tensorflow")
        self.tree = self.ops.nest
        self.Variable = self.ops.Variable
        self.Functional = importlib.import_module("tf_keras.src.engine.functional").Functional
        self._symbolic = importlib.import_module("tf_keras.src.engine.keras_tensor").KerasTensor

    def graph_of(self, layer: Any) -> Any:
        return layer if getattr(layer, "_is_graph_network", False) else None

    def structures(self, graph: Any) -> tuple[Any, Any]:
        return graph._nested_inputs, graph._nested_outputs

    def unpack(self, node: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        return node.layer, tuple(node.call_args), dict(node.call_kwargs)

    def is_symbolic(self, value: Any) -> bool:
        return isinstance(value, self._symbolic)

    def takes_training(self, layer: Any) -> bool:
        return bool(layer._expects_training_arg)

    def sequential(self, original: Any, layers: list[Any], name: str) -> Any:
        if original._has_explicit_input_shape:
            return super().sequential(original, layers, name)
        # With no declared input, it goes on accepting other sizes than those of its first call.
        model = self.api.Sequential(layers, name=name)
        model._build_graph_network_for_inferred_shape(original.inputs[0].shape, original.inputs[0].dtype)
        return model

    def rename(self, layer: Any, name: str) -> None:
        layer._name = name

    def to_numpy(self, value: Any) -> Array:
        return np.asarray(value.numpy() if hasattr(value, "numpy") else value)

    def to_tensor(self, value: Any) -> Any:
        return self.ops.convert_to_tensor(value)

    def path_of(self, variable: Any) -> str:
        return str(variable.name.removesuffix(":0"))

    def variable_like(self, old: Any, value: Array, path: str) -> Any:
        new = self.Variable(
            np.asarray(value, dtype_of(old)),
            trainable=old.trainable,
            name=path,
            constraint=old.constraint if path == self.path_of(old) else None,
            aggregation=old.aggregation,
        )
        return type(old)(new) if type(old).__name__ == "AutoCastVariable" else new

    def tracks(self, layer: Any, attribute: str) -> bool:
        return layer._lookup_dependency(attribute) is not None

    def seal(self, layer: Any) -> None:
        pass

    def save_h5(self, model: Any, file: Any) -> None:
        model.save(file, save_format="h5")

    @contextmanager
    def keeping_state(self, layers: Sequence[Any]) -> Iterator[None]:
        held = [inner for layer in layers for inner in layer._flatten_layers()]
        states = [layer.states for layer in held if isinstance(layer, self.api.layers.RNN)]
        candidates = self.tree.flatten([[layer._non_trainable_weights for layer in held], states])
        saved = [(state, state.read_value()) for state in candidates if isinstance(state, self.Variable)]
        try:
            yield
        finally:
            for state, value in saved:
                state.assign(value)


Library = Keras3


@cache
def library_named(name: str) -> Library:
    return Keras2() if name == Keras2.name else Keras3()


def library_of(model: Any) -> Library:
    is_legacy = any(package_of(base) == Keras2.name for base in type(model).__mro__)
    library = library_named(Keras2.name if is_legacy else Keras3.name)
    if not isinstance(model, library.api.Model):
        raise InputError(f"a {type(model).__name__} is not a Keras model: put it in a keras.Model or keras.Sequential")
    return library


def package_of(definition: Any) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def is_stock(definition: Any) -> bool:
    return package_of(definition) in (Keras3.name, Keras2.name)


def dtype_of(tensor: Any) -> np.dtype[Any] | None:
    """None where NumPy has no such numbers, as for strings."""
    name = getattr(tensor.dtype, "name", tensor.dtype)
    return np.dtype(name) if str(name).startswith(("float", "bfloat", "int", "uint", "bool", "complex")) else None


@contextmanager
def room_for(layers: int) -> Iterator[None]:
    """Keras maps a model's graph by recursion, one frame for each layer on its longest path."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + layers)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def cause(error: BaseException) -> str:
    """The start of the first error's message. Keras wraps it in others that quote whole configs and arguments."""
    while inner := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        error = inner
    text = re.sub(r"\x1b\[\d*m|Exception encountered when calling|in user code:|{{.*?}}", "", str(error))
    return textwrap.shorten(text.partition("Arguments received by")[0], 300, placeholder=" ...") or type(error).__name__
