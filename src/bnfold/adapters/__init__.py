"""Which adapter serves a model. Frameworks are imported only here, and only when one of their models appears."""

from __future__ import annotations

import importlib
from typing import Any, cast

from bnfold.adapters.protocol import Adapter
from bnfold.errors import InputError

# Matched against the top-level package of each base class, so that no framework is imported to ask.
_PACKAGES = {
    "keras": ("keras", "tf_keras"),  # First: on the torch back end, a Keras model is a torch module too.
    "torch": ("torch",),
    "onnx": ("onnx",),
    "tensorflow": ("tensorflow",),
}


def framework_of(model: Any) -> str:
    modules = [base.__module__ for base in type(model).__mro__]
    for name, packages in _PACKAGES.items():
        if any(
            module.partition(".")[0] in packages or f"{module}.".startswith(f"{__name__}.{name}.") for module in modules
        ):
            return name
    raise InputError(
        f"a {type(model).__name__} is not a model: pass a Keras model, an ONNX ModelProto, a TensorFlow GraphDef or "
        "Session, a PyTorch module, or what bnfold.load(path) returns"
    )


def adapter(framework: str) -> Adapter:
    try:
        return cast(Adapter, importlib.import_module(f"{__name__}.{framework}"))
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed: in bnfold's folder, run pip install '.[{framework}]'"
        ) from error
