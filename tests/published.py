"""Published models, which lie outside the repository. Tests that need them skip when they are absent."""

from pathlib import Path

import pytest

MODELS = Path(__file__).parents[2] / "shared" / "models"


def published(name):
    path = MODELS / name
    if not path.exists():
        pytest.skip(f"{name} is not here")
    return path
