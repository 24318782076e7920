"""What a layer may do with a Keras mask."""

import inspect
from typing import Any

from bnfold.adapters.keras.custom import kind_of
from bnfold.adapters.keras.library import is_stock


def makes_mask(layer: Any) -> bool:
    return any(
        getattr(inner, "mask_zero", False) or kind_of(inner) == "Masking" or not is_stock(type(inner).compute_mask)
        for inner in layer._flatten_layers()
    )


def passes_mask(layer: Any) -> bool:
    """A bare op drops it. The user's own code may hand back the very tensor that has it."""
    return bool(getattr(layer, "supports_masking", False)) or not is_stock(type(layer))


def reads_mask(layer: Any) -> bool:
    """Keras hands a mask to an argument named `mask` or, as in attention, `query_mask`."""
    return not is_stock(type(layer)) or any(name.endswith("mask") for name in inspect.signature(layer.call).parameters)
