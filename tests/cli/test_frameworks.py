"""The command on Keras and TensorFlow files. The adapters' own tests cover each format in depth."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.small_models import contents, images
from tests.topologies import random_statistics

CUSTOM_LAYER = """
import keras

@keras.saving.register_keras_serializable("command_tests")
class Twice(keras.layers.Layer):
    def call(self, x):
        return 2 * x
"""


def keras_model(*tail):
    norm = keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input((4, 8, 8)), keras.layers.Conv2D(4, 3), norm, *tail])
    mean, variance, gamma, beta = random_statistics(np.random.default_rng(0), 4)
    norm.set_weights([gamma, beta, mean, variance])
    return model


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_keras_file_with_an_awkward_name(succeeds, suffix):
    model = keras_model()
    model.save(f"model{suffix}")
    source, target = Path(f"mon modèle{suffix.upper()}"), Path(f"plus vite é{suffix.upper()}")
    Path(f"model{suffix}").rename(source)
    assert "Removed 1 of 1" in succeeds("fold", source, "-o", target)
    folded = keras.saving.load_model(target.rename(f"fast{suffix}"), compile=False)
    np.testing.assert_allclose(folded(images()), model(images()), atol=1e-4)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_truncated_keras_file(refuses, name):
    keras_model().save(name)
    os.truncate(name, Path(name).stat().st_size // 2)
    assert name in refuses("inspect", name)


def test_an_h5_of_weights_only(refuses):
    keras_model().save_weights("only.weights.h5")
    Path("only.weights.h5").rename("model.h5")
    message = refuses("inspect", "model.h5")
    assert "model.h5" in message and "weights" in message


def test_a_file_that_carries_code_needs_trust(refuses, succeeds):
    keras_model(keras.layers.Lambda(lambda x: x * x, output_shape=(2, 6, 4))).save("model.keras")
    assert "--trust-code" in refuses("inspect", "model.keras")
    assert "Removed 1 of 1" in succeeds("fold", "model.keras", "-o", "fast.keras", "--trust-code")


def test_import_supplies_a_custom_layer(refuses, succeeds):
    Path("code").mkdir()
    Path("code/my_layers.py").write_text(CUSTOM_LAYER)
    # Saved elsewhere, so that this process has never seen the class.
    save = "import keras, my_layers; keras.Sequential([keras.Input((4,)), my_layers.Twice()]).save('../model.keras')"
    subprocess.run([sys.executable, "-B", "-c", save], cwd="code", check=True, capture_output=True)
    message = refuses("inspect", "model.keras")
    assert "Twice" in message and "--import" in message
    assert "Wrote fast.keras" in succeeds("fold", "model.keras", "-o", "fast.keras", "--import", "code/my_layers.py")


def serve(folder):
    return next(iter(tf.saved_model.load(folder).signatures["serving_default"](tf.constant(images())).values()))


def test_a_pb_that_is_really_a_saved_models_folds_in_place(refuses, succeeds):
    keras_model().export("mon modèle", verbose=False)
    expected = serve("mon modèle")
    assert "give its folder" in refuses("fold", "mon modèle", "-o", "mon modèle/saved_model.pb", "--force")
    assert "outside it" in refuses("fold", "mon modèle", "-o", "mon modèle", "--force", "--json", "mon modèle/r.json")
    assert "Wrote mon modèle" in succeeds("fold", "mon modèle/saved_model.pb", "-o", "mon modèle", "--force")
    assert "no batch norms" in succeeds("inspect", "mon modèle/")
    np.testing.assert_allclose(serve("mon modèle"), expected, atol=1e-4)
    assert sorted(path.name for path in Path.cwd().iterdir()) == ["model.onnx", "mon modèle"]


def test_a_saved_model_is_only_read(succeeds):
    keras_model().export("saved", verbose=False)
    shutil.copytree("saved", "copy")
    succeeds("fold", "saved", "-o", "Frozen.PB")
    assert contents(Path("saved")) == contents(Path("copy"))
    assert tf.compat.v1.GraphDef.FromString(Path("Frozen.PB").read_bytes()).node
