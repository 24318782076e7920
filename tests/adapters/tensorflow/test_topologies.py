import numpy as np
import pytest

import bnfold
from tests.adapters.tensorflow.graphs import assert_same, build, kinds, outputs_of, v1
from tests.topologies import TOPOLOGIES, check


@pytest.mark.parametrize("channels_first", [False, True], ids=["NHWC", "NCHW"])
@pytest.mark.parametrize("case", TOPOLOGIES, ids=str)
def test_topology_folds_and_reloads_in_stock_tensorflow(case, channels_first, tmp_path):
    original = build(case.build, channels_first=channels_first)
    before = original.SerializeToString(deterministic=True)
    bnfold.save(check(case, original, outputs=outputs_of(original)), tmp_path / "folded.pb")
    folded = v1.GraphDef.FromString((tmp_path / "folded.pb").read_bytes())
    assert_same(original, folded)
    assert kinds(folded)["FusedBatchNormV3"] + kinds(folded)["Rsqrt"] + kinds(folded)["Sqrt"] == case.kept
    assert original.SerializeToString(deterministic=True) == before


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-2), (np.float64, 1e-12)])
def test_weights_keep_their_dtype(dtype, tolerance):
    original = build(lambda b: b.dense(b.relu(b.hand_norm(b.dense(b.input(6, ()), 5))), 3), dtype=dtype)
    folded, report = bnfold.fold(original)
    assert len(report.removed) == 1
    assert_same(original, folded, tolerance=tolerance)
