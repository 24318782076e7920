"""Copies of layers, with some weights or settings changed.

A layer is copied attribute by attribute, not through its config. That needs no `get_config` from custom layers, keeps
what a config leaves out (adapted statistics, vocabularies, tied weights), and draws no random weights to overwrite.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from bnfold.adapters.keras.calls import is_plain_graph
from bnfold.adapters.keras.custom import attributes, stock_class
from bnfold.adapters.keras.library import Library
from bnfold.graph import Array

# Of the attributes that a base layer sets up, those that say how it behaves. The rest is its own bookkeeping.
_SETTINGS = frozenset(
    """
    _activity_regularizer _allow_non_tensor_positional_args _auto_config _auto_get_config _autocast _build_input_shape
    _build_shapes_dict _call_context_args _call_has_context_arg _call_spec _called _compute_dtype_object
    _convert_input_args _dtype_policy _dynamic _input_spec _is_quantized _path _preserve_input_structure_in_config
    _stateful _supports_masking _trainable activity_regularizer autocast built quantization_config supports_jit
    """.split()  # noqa: SIM905
)
# Bookkeeping that appears later, from tracking and from training.
_TRACKING = ("_self_", "_torch_params", "_obj_reference_counts")
_TRAINING = frozenset({"_compile_config", "_compiled_trainable_state", "optimizer", "history"})


@dataclass
class Change:
    """What differs in a copy. Keys are the ids of the original's variables and layers."""

    values: dict[int, Array] = field(default_factory=dict)
    settings: dict[int, dict[str, Any]] = field(default_factory=dict)
    biases: dict[int, tuple[Any, Array]] = field(default_factory=dict)
    """For a layer that had none: its kernel, whose dtype the bias takes, and the value."""


class Copier:
    """Copies each layer and variable once, so that what was shared stays shared."""

    def __init__(
        self,
        library: Library,
        replay: Callable[[Any, Copier], Any] | None = None,
        change: Change | None = None,
        prefix: str = "",
    ) -> None:
        """`replay` copies a model that has a graph. `prefix` keeps the paths of new variables unique."""
        self.library = library
        self.copies: dict[int, Any] = {}
        self._replay = replay
        self._change = change or Change()
        self._prefix = prefix

    def layer(self, old: Any, *, as_stock: bool = False) -> Any:
        if id(old) in self.copies:
            return self.copies[id(old)]
        api = self.library.api
        if not isinstance(old, api.layers.Layer):
            new = self.copies[id(old)] = object.__new__(type(old))
            vars(new).update(vars(old), _inbound_nodes=[], _outbound_nodes=[])
            return new
        plain = None
        if self._replay and self.library.graph_of(old) is not None:
            plain = self.copies[id(old)] = self._replay(old, self)
            if is_plain_graph(self.library, old):
                return plain
        cls: Any = (as_stock and stock_class(old)) or type(old)
        new = self.copies[id(old)] = cls.__new__(cls)
        if plain is None:
            (api.Model if isinstance(old, api.Model) else api.layers.Layer).__init__(new, name=old.name)
        elif isinstance(plain, api.Sequential):
            api.Sequential.__init__(new, [self.library.input_like(plain.inputs[0]), *plain.layers], name=old.name)
        else:
            self.library.Functional.__init__(new, *self.library.structures(plain), name=old.name)
        self._fill(new, old)
        return new

    def _fill(self, new: Any, old: Any) -> None:
        own = attributes(new).keys() - _SETTINGS
        if isinstance(old, self.library.api.Model):
            own |= _TRAINING
        for name, value in (attributes(old) | self._change.settings.get(id(old), {})).items():
            if name in own or name.startswith(_TRACKING):
                continue
            copied = self._value(value)
            inert = copied is value and not isinstance(value, self.library.api.metrics.Metric)
            if name in vars(old) and (inert or not self.library.tracks(old, name)):
                vars(new)[name] = value
            else:
                setattr(new, name, copied)
        # Saved weights are matched by position, so the order must be the original's.
        for store in self.library.variable_stores:
            getattr(new, store)[:] = [self._value(variable) for variable in getattr(old, store)]
        if id(old) in self._change.biases:
            kernel, value = self._change.biases[id(old)]
            folder, slash, _ = self.library.path_of(kernel).rpartition("/")
            new.bias = self.library.variable_like(kernel, value, f"{self._prefix}{folder}{slash}bias")
        self.library.seal(new)

    def _value(self, value: Any) -> Any:
        """The value itself, unless it holds layers or variables."""
        if isinstance(value, str | int | float | None):
            return value
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, self.library.Variable):
            return self._variable(value)
        if isinstance(value, self.library.api.layers.Layer) and not isinstance(value, self.library.api.metrics.Metric):
            return self.layer(value)
        if isinstance(value, MethodType) and id(value.__self__) in self.copies:
            return MethodType(value.__func__, self.copies[id(value.__self__)])
        if type(value).__name__ == "SeedGenerator":
            generator = self.copies[id(value)] = copy.copy(value)
            generator.state = self._variable(value.state)
            return generator
        if isinstance(value, dict):
            entries = {key: self._value(item) for key, item in value.items()}
            return value if all(entries[key] is item for key, item in value.items()) else entries
        if isinstance(value, list | tuple):
            items = [self._value(item) for item in value]
            if any(item is not old for item, old in zip(items, value, strict=True)):
                return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
        return value

    def _variable(self, old: Any) -> Any:
        value = self._change.values.get(id(old))
        path = self._prefix + self.library.path_of(old)
        new = self.library.variable_like(old, self.library.to_numpy(old) if value is None else value, path)
        self.copies[id(old)] = new
        return new
