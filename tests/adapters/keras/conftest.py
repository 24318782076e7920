import importlib

import pytest


@pytest.fixture(params=["keras", "tf_keras"])
def api(request):
    """Keras 3 or tf_keras, seeded."""
    module = importlib.import_module(request.param)
    module.utils.set_random_seed(0)
    return module


@pytest.fixture
def ops(api):
    """The functions that the library lets one apply to a symbolic tensor."""
    return api.ops if api.__name__ == "keras" else importlib.import_module("tensorflow")
