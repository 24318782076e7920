"""Loading and saving: old files, awkward names, damage, and files that carry code."""

import json
import shutil
import subprocess
import sys
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import bnfold
from bnfold import limits
from bnfold.layers.keras import BatchNorm
from tests.adapters.keras.building import assert_same, chain, fold, noise

SUFFIXES = [".keras", ".h5"]


def small(api, *extra):
    L = api.layers
    return chain(api, (6, 3), L.Conv1D(4, 3), L.BatchNormalization(), L.ReLU(), L.Flatten(), L.Dense(2), *extra)


def saved(model, path):
    model.save(str(path))
    return path


def with_config(path, change):
    """Rewrite a saved model's config, given as text."""
    if path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            file.attrs["model_config"] = change(file.attrs["model_config"])
        return path
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(data.decode()) if name == "config.json" else data)
    return path


@pytest.mark.parametrize("name", ["modèle un.KERAS", "modèle un.H5", "m.Hdf5"])
def test_file_loads_with_the_keras_that_wrote_it_under_any_name(api, name, tmp_path):
    model = small(api)
    bnfold.save(model, tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    loaded = bnfold.load(tmp_path / name)
    assert isinstance(loaded, api.Model)
    assert_same(model, loaded)


def test_format_is_told_by_content(api, tmp_path):
    """Keras 2 wrote HDF5 under any suffix, .keras included."""
    model = small(api)
    assert_same(model, bnfold.load(saved(model, tmp_path / "m.h5").rename(tmp_path / "m.keras")))


def test_weights_only_file_is_refused(api, tmp_path):
    small(api).save_weights(str(tmp_path / "m.weights.h5"))
    with pytest.raises(bnfold.InputError, match=r"m\.weights\.h5.*only weights"):
        bnfold.load(tmp_path / "m.weights.h5")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("share", [0.001, 0.5, 0.99])
def test_truncated_file_is_refused(suffix, share, tmp_path):
    path = saved(small(keras), tmp_path / f"cut{suffix}")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(bnfold.InputError, match=r"cut\..*cut short"):
        bnfold.load(path)


def test_archive_that_unpacks_too_large_is_refused_unread(tmp_path):
    path = saved(small(keras), tmp_path / "m.keras")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("assets/big", b"0")
        archive.getinfo("assets/big").file_size = limits.UNPACKED_ARCHIVE_BYTES
    with pytest.raises(bnfold.InputError, match=r"unpacked size.*limit"):
        bnfold.load(path)


def test_config_that_is_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "KERAS_CONFIG_BYTES", 1000)
    with pytest.raises(bnfold.InputError, match=r"config\.json.*limit of 1,000"):
        bnfold.load(saved(small(keras), tmp_path / "m.keras"))


def test_full_disk_is_a_clear_error_and_leaves_nothing(tmp_path):
    script = """
import resource, bnfold, keras, tf_keras
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
for api in (keras, tf_keras):
    model = api.Sequential([api.Input((64,)), *(api.layers.Dense(64) for _ in range(16))])
    for name in ("m.h5", "m.keras"):
        try:
            bnfold.save(model, name)
        except bnfold.InputError as error:
            print(error)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert run.stdout.splitlines() == ["m.h5: File too large", "m.keras: File too large"] * 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("way", ["link", "storage"])
def test_weights_that_lie_in_another_file_are_refused(suffix, way, tmp_path):
    path = weights = saved(small(tf_keras), tmp_path / f"m{suffix}")
    if suffix == ".keras":
        shutil.unpack_archive(path, tmp_path / "parts", "zip")
        weights = tmp_path / "parts/model.weights.h5"
    with h5py.File(weights, "r+") as file:
        if way == "link":
            file["extra"] = h5py.ExternalLink(str(tmp_path / "other"), "/")
        else:
            file.create_dataset("extra", (2,), "f4", external=[(str(tmp_path / "other"), 0, 8)])
    if suffix == ".keras":
        shutil.move(shutil.make_archive(str(tmp_path / "m"), "zip", weights.parent), path)
    with pytest.raises(bnfold.InputError, match="takes extra from another file"):
        bnfold.load(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("depth", [limits.NESTING_DEPTH + 1, 100_000])
def test_file_nested_too_deeply_is_refused(suffix, depth, tmp_path):
    opening, closing = '{"class_name": "Sequential", "config": {"layers": [' * depth, "]}}" * depth
    path = with_config(saved(small(keras), tmp_path / f"m{suffix}"), lambda config: opening + config + closing)
    with pytest.raises(bnfold.InputError, match="nest"):
        bnfold.load(path)


def nested(depth):
    model = chain(keras, (2,), keras.layers.Dense(2), keras.layers.BatchNormalization())
    for _ in range(depth):
        x = keras.Input((2,))
        model = keras.Model(x, model(x))
    return model


def test_model_folds_up_to_the_nesting_limit_and_no_further():
    fold(nested(limits.NESTING_DEPTH))
    with pytest.raises(bnfold.InputError, match="nesting depth"):
        bnfold.fold(nested(limits.NESTING_DEPTH + 1))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_lambda_needs_trust(api, suffix, tmp_path):
    model = small(api, api.layers.Lambda(lambda x: x * x, output_shape=(2,)))
    path = saved(model, tmp_path / f"m{suffix}")
    with pytest.raises(bnfold.InputError, match=r"code of its own.*Lambda.*--trust-code"):
        bnfold.load(path)
    bnfold.save(fold(bnfold.load(path, trust_code=True))[0], path)
    assert_same(model, bnfold.load(path, trust_code=True))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_tensorflow_arithmetic_loads_but_a_call_with_side_effects_needs_trust(suffix, tmp_path):
    model = small(tf_keras, lambda x: tf.math.tanh(tf.concat([x, x[:, :1]], 1) + 1))
    path = saved(model, tmp_path / f"m{suffix}")
    assert_same(model, bnfold.load(path))
    with_config(path, lambda config: config.replace('"math.tanh"', '"io.write_file"'))
    with pytest.raises(bnfold.InputError, match=r"tf\.io\.write_file.*--trust-code"):
        bnfold.load(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "entry",
    [
        {"module": "this", "class_name": "function", "config": "s", "registered_name": "function"},
        {"module": "this", "class_name": "Anything", "config": {}, "registered_name": None},
        {"module": "builtins", "class_name": "function", "config": "print", "registered_name": "function"},
        {"module": "keras.utils", "class_name": "function", "config": "set_random_seed", "registered_name": None},
        {"module": "keras.src.utils.tf_utils", "class_name": "ELU", "config": {}, "registered_name": "set_random_seed"},
    ],
    ids=lambda entry: entry["module"],
)
def test_file_cannot_make_tf_keras_import_or_call_what_it_names(entry, suffix, tmp_path):
    path = saved(small(tf_keras), tmp_path / f"m{suffix}")
    with_config(path, lambda config: config.replace('"linear"', json.dumps(entry), 1))
    with pytest.raises(bnfold.InputError, match=r"--trust-code|--import"):
        bnfold.load(path)
    assert "this" not in sys.modules


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_custom_layer_loads_once_its_class_exists(api, suffix, tmp_path):
    class Square(api.layers.Layer):
        def call(self, x):
            return x * x

    model = small(api, Square())
    path = saved(model, tmp_path / f"m{suffix}")
    Square.__name__ = "Elsewhere"
    with pytest.raises(bnfold.InputError, match=r"needs Square.*--import"):
        bnfold.load(path)
    Square.__name__ = "Square"
    try:
        assert_same(model, fold(bnfold.load(path))[0])
    finally:
        Square.__name__ = "Elsewhere"


def test_registered_activation_loads_without_trust(api, tmp_path):
    @api.saving.register_keras_serializable("tests")
    def cube(x):
        return x * x * x

    model = small(api, api.layers.Activation(cube))
    assert_same(model, bnfold.load(saved(model, tmp_path / "m.keras")))


def test_command_loads_the_training_layer_unasked_and_the_result_needs_only_keras(tmp_path):
    L = keras.layers
    model = chain(keras, (4,), BatchNorm(), L.ELU(), L.Dense(4), BatchNorm())
    saved(model, tmp_path / "in.h5")
    np.savez(tmp_path / "io.npz", x=noise(model), y=model(noise(model)))
    subprocess.run([sys.executable, "-m", "bnfold", "fold", "in.h5", "-o", "out.keras"], cwd=tmp_path, check=True)
    script = """
import sys; sys.modules["bnfold"] = None
import keras, numpy as np
io = np.load("io.npz")
np.testing.assert_allclose(keras.models.load_model("out.keras")(io["x"]), io["y"], rtol=1e-4, atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def mutated_config(text, rng):
    """One value of the config replaced by another of any type."""
    config = json.loads(text)
    places, pending = [], [config]
    while pending:
        holder = pending.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                pending.append(holder[key])
    holder, key = places[rng.integers(len(places))]
    values = [None, True, 0, -1, 1, 3, 0.5, "", "same", "relu", "float16", "int32", [], [1], [[None]], {}]
    holder[key] = values[rng.integers(len(values))]
    return json.dumps(config)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_mutated_files_give_a_result_or_a_clear_error(api, suffix, tmp_path):
    path = saved(small(api), tmp_path / f"m{suffix}")
    original, rng, outcomes = path.read_bytes(), np.random.default_rng(0), set()
    for round_ in range(40):
        data = np.frombuffer(original, np.uint8).copy()
        if round_ % 4 == 0:
            data[rng.integers(len(data), size=3)] = rng.integers(256, size=3)
        path.write_bytes(data.tobytes())
        if round_ % 4:
            with_config(path, lambda config: mutated_config(config, rng))
        try:
            bnfold.save(bnfold.fold(bnfold.load(path))[0], tmp_path / f"out{suffix}")
            outcomes.add("result")
        except bnfold.InputError:
            outcomes.add("error")
    assert outcomes == {"result", "error"}
