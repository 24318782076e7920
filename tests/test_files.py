from pathlib import Path

import numpy as np
import onnx
import pytest

import bnfold
from bnfold import files
from bnfold.errors import naming
from tests.small_models import contents, predict, residual_net


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        ("m.ONNX", "onnx"),
        ("m.Keras", "keras"),
        ("m.H5", "keras"),
        ("m.hdf5", "keras"),
        ("m.PB", "tensorflow"),
        ("m.pbtxt", "tensorflow"),
        ("checkpoint", "tensorflow"),
        ("m.ckpt-3.meta", "tensorflow"),
        ("m.ckpt-3.index", "tensorflow"),
        ("m.ckpt-3.data-00000-of-00001", "tensorflow"),
    ],
)
def test_the_name_chooses_the_adapter(tmp_path, name, framework):
    (tmp_path / name).write_text("contents")
    assert files.framework_at(tmp_path / name) == framework


def test_folders_and_checkpoint_prefixes_are_tensorflows(tmp_path):
    (tmp_path / "m.ckpt-3.meta").write_text("contents")
    assert files.framework_at(tmp_path) == files.framework_at(tmp_path / "m.ckpt-3") == "tensorflow"


def test_what_is_loaded_can_be_saved_over_itself(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(residual_net(), path)
    expected = predict(path)
    bnfold.save(bnfold.load(str(path)), str(path))
    np.testing.assert_array_equal(predict(path), expected)
    assert list(contents(tmp_path)) == ["model.onnx"]


def test_save_refuses_another_format(tmp_path):
    with pytest.raises(bnfold.InputError, match=r"model\.keras: .* saved as \.onnx"):
        bnfold.save(residual_net(), tmp_path / "model.keras")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("model is damaged", "model: model is damaged"),
        ("the model has no input", "model: the model has no input"),
        ("model: it is empty", "model: it is empty"),
    ],
)
def test_an_error_names_its_file_even_if_that_is_a_common_word(said, shown):
    with pytest.raises(bnfold.CannotRun) as raised, naming(Path("model")):
        raise bnfold.CannotRun(said)
    assert str(raised.value) == shown
