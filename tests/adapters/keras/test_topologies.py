import pytest

from tests.adapters.keras.building import Builder, assert_same, norms_in, reloaded
from tests.topologies import TOPOLOGIES, check


@pytest.mark.parametrize("case", TOPOLOGIES, ids=str)
def test_topology_folds_and_reloads(api, ops, case, tmp_path):
    model = Builder(api, ops).model(case)
    loaded = reloaded(api, check(case, model), tmp_path / "folded.keras")
    assert len(norms_in(loaded)) == case.kept
    assert_same(model, loaded)
