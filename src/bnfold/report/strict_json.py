"""Results as JSON that any parser reads."""

import dataclasses
import json
import math
from collections.abc import Collection
from typing import Any

import numpy as np

VERSION = 1


def to_json(result: Any, omit: Collection[str] = ()) -> str:
    """A dataclass's fields under a `version`."""
    return json.dumps({"version": VERSION, "tool": "bnfold", **_fields(result, omit)}, indent=2, allow_nan=False)


def _fields(result: Any, omit: Collection[str] = ()) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(result))
    return {name: _plain(getattr(result, name)) for name in names if name not in omit}


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if dataclasses.is_dataclass(value):
        return _fields(value)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
