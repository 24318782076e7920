import numpy as np
import pytest
import torch

import bnfold
from tests.recalibration.reference import expected, sorted_data
from tests.recalibration.torch_net import network

X = torch.from_numpy(sorted_data())


def drifts(*samples):
    model = network().eval()
    for layer, (mean, variance) in zip(model[1::4], expected(X.numpy()), strict=True):
        layer.running_mean, layer.running_var = torch.tensor(mean).float(), torch.tensor(variance).float()
    return [finding for finding in bnfold.inspect(model, *samples).findings if finding.kind == "drift"]


@pytest.mark.parametrize("samples", [(X,), X.split(100), (X[::60],)])
def test_samples_from_the_training_data_raise_no_alarm(samples):
    (finding,) = drifts(*samples)
    assert not finding.serious and f"clearly off on the {sum(map(len, samples))} samples" in finding.message


def test_other_data_is_reported_with_its_distance():
    mean, variance = expected(X.numpy())[0]
    first = drifts(X * 4)[0]
    assert (first.name, first.serious) == ("1", True)
    assert f"off by {np.median(3 * abs(mean) / np.sqrt(variance)):.2f} deviations" in first.message
    assert "a factor of 4.00" in first.message


def test_fold_mentions_serious_faults_but_takes_no_example_for_real_data():
    _, report = bnfold.fold(network().eval(), X * 100)
    assert {finding.kind for finding in report.findings} == {"never-updated"}
