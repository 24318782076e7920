"""Which adapter serves a model. Frameworks are imported only here, and only when one of their models appears."""

import importlib
import os
import re
import shlex
from collections.abc import Mapping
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
    raise InputError(f"this {type(model).__name__} is not a model: {_instead_of(model)}")


def _instead_of(given: Any) -> str:
    if isinstance(given, str | os.PathLike):
        return f"pass bnfold.load({os.fspath(given)!r})"
    if isinstance(given, Mapping):
        return "if it holds weights, load them into the model and pass that"
    if isinstance(given, tuple):
        return "fold and recalibrate return a model and a report; pass the first"
    return (
        "pass a Keras model, an ONNX ModelProto, a TensorFlow GraphDef or Session, a PyTorch module, or what "
        "bnfold.load(path) returns"
    )


def adapter(framework: str) -> Adapter:
    try:
        return cast(Adapter, importlib.import_module(f"{__name__}.{framework}"))
    except Exception as error:  # Packages that do not suit each other fail in any way, and the model is not to blame.
        cause = f"the packages for {framework} fail on import ({type(error).__name__}: {error})"
        if isinstance(error, ModuleNotFoundError):
            cause = f"the packages for {framework} are not installed ({error})"
        raise InputError(f"{cause}: {_how_to_install(framework)}") from error


def _how_to_install(extra: str) -> str:
    """The second command names the extra's own packages, so it works however bnfold was installed."""
    from importlib.metadata import PackageNotFoundError, requires

    advice = f"in bnfold's folder, run pip install '.[{extra}]'"
    try:
        requirements = [text.partition(";") for text in requires("bnfold") or ()]
    except PackageNotFoundError:  # It runs from a copy of its source.
        return advice
    packages = [name for name, _, marker in requirements if extra in re.findall(r"\w+", marker)]
    return f"{advice}; or anywhere, {shlex.join(['pip', 'install', *packages])}"
