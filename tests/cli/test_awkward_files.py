"""Ordinary files just work."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.small_models import contents, images, norms_in, predict, residual_net, save_with_external_data, with_gain

FOLD = ("fold", "model.onnx", "-o", "fast.onnx")


@pytest.mark.parametrize(
    ("source", "target"),
    [("M.ONNX", "Fast.Onnx"), ("mes modèles/réseau [1] 模型.onnx", "mes modèles/plus vite é.onnx")],
)
def test_letter_case_spaces_and_accents_in_paths(succeeds, source, target):
    Path("mes modèles").mkdir()
    shutil.copy("model.onnx", source)
    assert f"Wrote {target}" in succeeds("fold", source, "-o", target)
    assert norms_in(target) == ["stuck0"]


def test_nothing_is_written_in_the_source_folder(succeeds):
    source = Path("source")
    source.mkdir()
    save_with_external_data(residual_net(), source / "model.onnx")
    source.chmod(0o555)
    os.utime(source, (0, 0))  # Root may write anywhere, but even a passing file would change this time.
    succeeds("fold", source / "model.onnx", "-o", "fast.onnx")
    assert source.stat().st_mtime == 0


@pytest.mark.parametrize("location", ["model.onnx.data", "fast.onnx.data"])
def test_external_data_never_overwrites_the_inputs(succeeds, location):
    save_with_external_data(residual_net(), Path("model.onnx"), location)
    before = contents(Path.cwd())
    succeeds(*FOLD)
    after = contents(Path.cwd())
    assert before.items() <= after.items() and len(after) == len(before) + 2
    np.testing.assert_allclose(predict("fast.onnx"), predict("model.onnx"), atol=1e-5)


def test_folding_again_adds_no_second_data_file(succeeds):
    save_with_external_data(residual_net(), Path("model.onnx"))
    succeeds(*FOLD)
    first = contents(Path.cwd())
    succeeds(*FOLD, "--force")
    assert contents(Path.cwd()) == first


def test_a_model_with_external_data_folds_in_place(succeeds):
    save_with_external_data(residual_net(), Path("model.onnx"))
    shutil.copy("model.onnx", "backup.onnx")
    expected = predict("model.onnx")
    succeeds("fold", "model.onnx", "-o", "model.onnx", "--force")
    assert norms_in("model.onnx") == ["stuck0"]
    np.testing.assert_allclose(predict("model.onnx"), expected, atol=1e-5)
    np.testing.assert_array_equal(predict("backup.onnx"), expected)


def test_a_replaced_private_model_stays_private(succeeds):
    save_with_external_data(residual_net(), Path("model.onnx"))
    Path("model.onnx").chmod(0o600)
    before = set(Path.cwd().iterdir())
    succeeds("fold", "model.onnx", "-o", "model.onnx", "--force")
    written = {Path("model.onnx"), *set(Path.cwd().iterdir()) - before}
    assert [stat.S_IMODE(path.stat().st_mode) for path in written] == [0o600, 0o600]


@pytest.mark.parametrize("dtype", ["float64", "int64", "uint8", ">f4"])
@pytest.mark.parametrize("batched", [True, False])
def test_samples_of_any_dtype_with_or_without_the_batch_axis(succeeds, dtype, batched):
    sample = np.asfortranarray(np.abs(images() * 3).astype(dtype))
    np.save("x.npy", sample if batched else sample[0])
    np.savez("x.npz", image=sample if batched else sample[0])
    assert "Removed 1 of 2" in succeeds(*FOLD, "--sample", "x.npy", "--sample", "x.npz")


def test_an_npz_feeds_several_inputs_by_name_or_in_order(succeeds):
    onnx.save(with_gain(residual_net()), "model.onnx")
    np.savez_compressed("named.npz", gain=[2.0], image=images())
    np.savez("ordered.npz", images(), [2.0])
    assert "Removed 1 of 2" in succeeds(*FOLD, "--sample", "named.npz", "--sample", "ordered.npz")


@pytest.mark.parametrize("shape", ["image=1,4,5,7", "image=1x4x5x7", "1X4X5X7", "image=(1, 4, 5, 7)"])
def test_shape_takes_commas_or_x_and_leaves_the_model_dynamic(succeeds, shape):
    onnx.save(residual_net(shape=("n", 4, "h", "w")), "model.onnx")
    succeeds(*FOLD, "--shape", shape)
    assert onnx.load("fast.onnx").graph.input == onnx.load("model.onnx").graph.input
