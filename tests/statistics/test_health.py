import numpy as np
import pytest

from bnfold.graph import Affine, Graph, Statistics, Tensor
from bnfold.statistics.health import diagnose

HEALTHY = {"mean": [0.1, -2, 3], "variance": [0.5, 1, 2], "gamma": [1, -1, 2], "beta": [0, 0, 1]}


def findings(calls=1, epsilon=1e-3, **changes):
    vectors = {key: np.array(value, float) for key, value in (HEALTHY | changes).items()}
    op = Affine.from_statistics(Statistics(**vectors, epsilon=epsilon), 1, 2)
    graph, x = Graph(), Tensor("x", (None, 3), np.dtype("float32"))
    for _ in range(calls):
        x = graph.add("bn", "BatchNorm", op, [x], [Tensor("y", x.shape, x.dtype)]).output
    return diagnose(graph)


def test_healthy_statistics_give_no_finding():
    assert findings() == []


@pytest.mark.parametrize(
    ("changes", "kind", "serious", "words"),
    [
        ({"variance": [np.nan, 1, 1]}, "invalid", True, "NaN or infinite mean or variance in 1 of 3"),
        ({"mean": [np.inf, np.nan, 1]}, "invalid", True, "2 of 3"),
        ({"variance": [-1e-6, 1, 1]}, "invalid", True, "negative variance"),
        ({"variance": [0, 1, 1], "epsilon": 0}, "invalid", True, "epsilon of zero"),
        ({"gamma": [np.nan, 1, 1]}, "invalid", True, "diverged"),
        ({"mean": [0, 0, 0], "variance": [1, 1, 1]}, "never-updated", True, "never updated"),
        ({"mean": [0, 0, 0], "variance": [0, 0, 0]}, "never-updated", True, "never updated"),
        ({"variance": [6e-45, 1, 1], "gamma": [1, 0, 1]}, "dead-channels", False, "2 of 3"),
        ({"variance": [0, 0, 0]}, "dead-channels", True, "3 of 3"),
        ({"variance": [1e-3, 1e-3, 5]}, "large-epsilon", False, "50%"),
    ],
)
def test_each_fault_gives_one_finding_that_names_the_layer(changes, kind, serious, words):
    (finding,) = findings(**changes)
    assert (finding.name, finding.kind, finding.serious) == ("bn", kind, serious)
    assert finding.message.startswith("bn") and words in finding.message


def test_a_layer_called_twice_is_reported_once():
    assert len(findings(calls=2, variance=[-1, 1, 1])) == 1
