import numpy as np
import pytest

import bnfold
from tests.adapters.onnx.building import Net


def needing_size(size):
    net = Net()
    y = net.op("Flatten", net.norm(net.conv(net.input("n", 4, "h", "w"), after=1, size=1), 1))
    return net.model(net.op("MatMul", y, net.random(size * size, 2)))


def test_likely_sizes_are_tried_until_one_runs():
    assert bnfold.fold(needing_size(32))[1].verification.inputs == 3


def test_the_user_is_asked_only_when_no_size_runs():
    model = needing_size(13)
    with pytest.raises(bnfold.InputError, match="--shape"):
        bnfold.fold(model)
    assert bnfold.fold(model, shape=(1, 4, 13, 13))[1].verification.inputs == 3
    assert bnfold.fold(model, np.ones((4, 13, 13)))[1].verification.inputs == 3


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"x": (1, 4, 13, 13)}, "did you mean 'x0'"),
        ((1, 3, 13, 13), "does not fit"),
        ((1, 4, 12, 12), "--shape|given shape"),
        ((1, 4, 0, 0), "positive integers"),
        ("1,4,13,13", "positive integers"),
        ((1, 4, 10**6, 10**6), "limit"),
    ],
)
def test_a_shape_that_cannot_be_used_is_refused(shape, message):
    with pytest.raises(bnfold.InputError, match=message):
        bnfold.fold(needing_size(13), shape=shape)
