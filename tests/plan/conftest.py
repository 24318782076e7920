import pytest

from tests.plan.interpreter import NumpyBuilder


@pytest.fixture
def b():
    return NumpyBuilder()
