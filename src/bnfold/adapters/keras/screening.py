"""What a file's config asks for, checked before Keras builds any of it."""

import importlib
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bnfold import limits
from bnfold.adapters.keras.library import Keras2, Keras3, Library, is_stock, library_named
from bnfold.errors import InputError

_OWN_LAYER = "bnfold>BatchNorm"
_MODELS = ("Functional", "Model", "Sequential")
_CODE = {
    "Lambda": "a Lambda layer",
    "__lambda__": "a Python function",
    "TorchModuleWrapper": "a pickled PyTorch module",
    "TFSMLayer": "a layer that loads a SavedModel",
    "JaxLayer": "a JAX function",
    "FlaxLayer": "a Flax module",
    "ClassMethod": "a call of a TensorFlow class's method",
}
# tf_keras calls whatever TensorFlow function a file names. These only compute.
_PURE_NAMESPACES = ("math", "nn", "linalg", "image", "signal", "random", "dtypes", "sparse", "ragged", "__operators__")
_IMPURE_WORDS = ("file", "print", "func", "load", "save", "import", "checkpoint", "session", "assert", "reader")
_PLAIN_MODULES = ("layers", "activations", "initializers", "regularizers", "constraints", "mixed_precision")


@dataclass(frozen=True)
class Entry:
    """One serialised object."""

    kind: str
    registered_name: str | None
    module: str
    config: Any
    is_layer: bool

    @property
    def name(self) -> str:
        """The name under which Keras looks it up."""
        return str(self.config if self.kind == "function" else self.registered_name or self.kind)


def entries(config: Any) -> Iterator[Entry]:
    pending = [(config, 0, True)]
    while pending:
        value, depth, is_layer = pending.pop()
        if isinstance(value, list):
            pending += [(item, depth, is_layer) for item in value]
        elif isinstance(value, dict):
            if isinstance(kind := value.get("class_name"), str):
                depth += kind in _MODELS
                limits.check("the nesting depth of the model", depth - 1, limits.NESTING_DEPTH)
                module = str(value.get("module") or "")
                yield Entry(kind, value.get("registered_name"), module, value.get("config"), is_layer)
            pending += [
                (item, depth, key in ("layers", "layer", "backward_layer", "cell")) for key, item in value.items()
            ]


def screen(found: Sequence[Entry], version: str, *, trust_code: bool) -> tuple[Library, dict[str, Any]]:
    """The library to load with, and the user's classes and functions that the file needs."""
    if any(entry.name == _OWN_LAYER for entry in found):
        importlib.import_module("bnfold.layers.keras")
    modern = library_named(Keras3.name)
    library = library_named(Keras2.name) if version.startswith(("1.", "2.")) else modern
    distinct = {(entry.name, entry.module, entry.is_layer): entry for entry in found}.values()
    wanted = {entry.name: entry for entry in distinct if _is_custom(entry, library)}
    if any(_users_object(entry, library) is None and _users_object(entry, modern) for entry in wanted.values()):
        library = modern  # An old file whose layers have since been ported.
    custom = {name: _users_object(entry, library) for name, entry in wanted.items()}
    if missing := [name for name, value in custom.items() if value is None]:
        name = missing[0]
        module = wanted[name].module if wanted[name].module not in ("", "builtins", "__main__") else "MODULE"
        raise InputError(
            f"it needs {name}, whose code is not in the file; pass --import {module} to load the module that "
            "defines it, and registers it if it is a function (in Python, import that module first)"
        )
    for entry in () if trust_code else found:
        if code := _code_in(entry, library, custom):
            raise InputError(f"it carries code of its own, in {code}; if you trust the file, pass --trust-code")
    return library, custom


def _code_in(entry: Entry, library: Library, custom: Container[str]) -> str | None:
    """What the entry would run, beyond a layer's arithmetic."""
    config = entry.config if isinstance(entry.config, dict) else {}
    if entry.kind in _CODE:
        return _CODE[entry.kind]
    if isinstance(config.get("vocabulary"), str):
        return "a layer that reads a vocabulary from another file"
    if library.name != Keras2.name:
        return None  # Keras 3's safe mode resolves only its own and registered names.
    if entry.kind in ("TFOpLambda", "SlicingOpLambda"):
        symbol = str(config.get("function")).removeprefix("compat.v1.")
        pure = symbol.rpartition(".")[0] in ("", *_PURE_NAMESPACES) and symbol[:1].lower() == symbol[:1]
        return None if pure and not _sounds_impure(symbol) else f"a call of tf.{symbol}"
    if entry.kind == "TensorFlowOpLayer":
        node = config.get("node_def")
        op = str(node.get("op")) if isinstance(node, dict) else "unknown"
        definition = importlib.import_module("tensorflow.python.framework.op_def_registry").get(op)
        pure = definition is not None and not definition.is_stateful
        return None if pure and not _sounds_impure(op) else f"the TensorFlow op {op}"
    # tf_keras imports any module that a file names, and calls what it finds there, unless it has the name registered.
    is_users = entry.name in custom and (entry.kind == "function" or entry.registered_name)
    if entry.module and not is_users and not _is_plain_keras(entry, library):
        return f"a call of {entry.module}.{entry.name}"
    return None


def _sounds_impure(name: str) -> bool:
    return any(word in name.lower() for word in _IMPURE_WORDS)


def _is_plain_keras(entry: Entry, library: Library) -> bool:
    name = entry.name
    if entry.registered_name not in (None, entry.kind):
        return False
    if entry.module == "builtins":
        return is_stock(getattr(library.api.activations, name, None))
    if entry.module.partition(".")[0] not in ("keras", Keras2.name):
        return False
    public = any(is_stock(getattr(getattr(library.api, module), name, None)) for module in _PLAIN_MODULES)
    return public or name in (*_MODELS, "InstanceMethod", "InstanceProperty")


def _users_object(entry: Entry, library: Library) -> Any:
    """The user's object for an entry: one that is registered, or else a layer class of that name that is loaded."""
    if (registered := library.api.saving.get_registered_object(entry.name)) is not None:
        return registered
    found, pending = [], [library.api.layers.Layer]
    while pending:
        cls = pending.pop()
        pending += type.__subclasses__(cls)
        if cls.__name__ == entry.kind.rpartition(">")[2] and not is_stock(cls):
            found.append(cls)
    return max(found, key=lambda cls: cls.__module__ == entry.module, default=None)


def _is_custom(entry: Entry, library: Library) -> bool:
    if entry.module:
        in_keras = entry.module.partition(".")[0].startswith(("keras", Keras2.name))
        return not (in_keras or (entry.module == "builtins" and hasattr(library.api.activations, entry.name)))
    if ">" in entry.kind:
        return True
    # An .h5 file names only classes, and its layers may be in either library's private modules.
    return entry.is_layer and entry.kind not in _stock_names(library)


def _stock_names(library: Library) -> set[str]:
    names, pending = {*_MODELS, *vars(library.api.layers)}, [library.api.layers.Layer]
    while pending:
        cls = pending.pop()
        if is_stock(cls):
            names.add(cls.__name__)
            pending += type.__subclasses__(cls)
    return names
