"""Bad input gets status 2, one message that names the file and the cause, and no output."""

import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from bnfold import limits
from tests.small_models import images, residual_net, save_with_external_data

FOLD = ("fold", "model.onnx", "-o", "fast.onnx")
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.mark.parametrize("suffix", [".onnx", ".keras", ".h5", ".pb"])
@pytest.mark.parametrize(("text", "cause"), [(None, "no such file"), ("", "empty"), (POINTER, "git lfs pull")])
def test_a_missing_or_empty_file_or_an_lfs_pointer(refuses, suffix, text, cause):
    if text is not None:
        Path(f"bad{suffix}").write_text(text)
    message = refuses("fold", f"bad{suffix}", "-o", f"fast{suffix}")
    assert f"bad{suffix}" in message and cause in message


@pytest.mark.parametrize("part", ["saved_model.pb", "variables/variables.data-00000-of-00001"])
def test_an_lfs_pointer_inside_a_saved_model(refuses, part):
    Path("saved/variables").mkdir(parents=True)
    Path("saved", part).write_text(POINTER)
    assert f"saved/{part}: this is a Git LFS pointer" in refuses("inspect", "saved")


@pytest.mark.parametrize("share", [0.1, 0.5, 0.99])
def test_a_truncated_file(refuses, share):
    os.truncate("model.onnx", int(Path("model.onnx").stat().st_size * share))
    assert "model.onnx" in refuses(*FOLD)


def test_a_bad_second_model_is_the_one_named(refuses):
    Path("b.onnx").write_text("damaged")
    message = refuses("verify", "model.onnx", "b.onnx")
    assert "b.onnx" in message and "model.onnx" not in message


def test_a_folder_given_for_the_model_in_it(refuses):
    Path("export").mkdir()
    shutil.copy("model.onnx", "export")
    assert "such as export/model.onnx" in refuses("fold", "export", "-o", "fast.onnx")


def test_an_unzipped_keras_model_is_not_taken_for_its_weights(refuses):
    Path("hub").mkdir()
    for name in ("config.json", "metadata.json", "model.weights.h5"):
        Path("hub", name).write_text("contents")
    assert "hub: this is an unzipped Keras model" in refuses("inspect", "hub")


def test_a_pipe_is_not_waited_for(refuses):
    os.mkfifo("pipe.onnx")
    assert "pipe.onnx: not a regular file" in refuses("inspect", "pipe.onnx")


def test_an_unknown_format(refuses):
    Path("model.tflite").write_text("TFL3")
    assert "model.tflite: not a model format" in refuses("inspect", "model.tflite")


class Trap:
    """Leaves a folder behind if it is ever unpickled."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("name", ["weights.pt", "weights.PTH"])
def test_a_pytorch_file_is_never_opened(refuses, name):
    Path(name).write_bytes(pickle.dumps(Trap()))
    message = refuses("fold", name, "-o", "fast.pt")
    assert name in message and "bnfold.fold(model.eval(), example)" in message


@pytest.mark.parametrize("size", [None, 100])
def test_lost_or_truncated_external_data(refuses, size):
    save_with_external_data(residual_net(), Path("model.onnx"), "weights.bin")
    Path("weights.bin").unlink() if size is None else os.truncate("weights.bin", size)
    message = refuses(*FOLD)
    assert "model.onnx" in message and "weights.bin" in message


@pytest.mark.parametrize("absolute", [False, True])
def test_external_data_outside_the_models_folder(refuses, absolute):
    save_with_external_data(residual_net(), Path("model.onnx"), "private.bin")
    model = onnx.load("model.onnx", load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(Path("private.bin").resolve()) if absolute else "../private.bin"
    Path("inner").mkdir()
    Path("inner/model.onnx").write_bytes(model.SerializeToString())
    message = refuses("fold", "inner/model.onnx", "-o", "fast.onnx")
    assert "inner/model.onnx" in message and "outside" in message


def test_external_data_that_is_an_lfs_pointer(refuses):
    save_with_external_data(residual_net(), Path("model.onnx"), "weights.bin")
    Path("weights.bin").write_text(POINTER)
    assert "'weights.bin' is a Git LFS pointer" in refuses(*FOLD)


def test_a_sample_of_nan_is_blamed_and_not_the_weights(refuses):
    np.save("x.npy", images() * np.nan)
    assert "x.npy: the sample for 'image' holds NaN" in refuses(*FOLD, "--sample", "x.npy")


def test_a_sample_of_the_wrong_shape(refuses):
    np.save("x.npy", np.zeros((1, 3, 8, 8)))
    message = refuses(*FOLD, "--sample", "x.npy")
    assert "x.npy" in message and "(1, 3, 8, 8)" in message


def test_a_sample_with_labels_or_a_misspelled_name(refuses):
    np.savez("x.npz", image=images(), label=[0, 1])
    assert "also holds 'label', which the model does not take" in refuses(*FOLD, "--sample", "x.npz")
    np.savez("x.npz", images=images(), label=[0, 1])
    assert "no input 'images'; did you mean 'image'?" in refuses(*FOLD, "--sample", "x.npz")


def test_a_sample_too_large_for_memory_is_not_called_damaged(refuses):
    with zipfile.ZipFile("x.npz", "w") as archive, archive.open("image.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (1 << 58,)})
    assert "x.npz: there is not enough memory" in refuses(*FOLD, "--sample", "x.npz")


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.save(file, np.array([Trap()])),
        lambda file: np.savez(file, image=np.array([Trap()])),
        lambda file: pickle.dump(Trap(), file),
    ],
)
def test_a_sample_that_holds_pickles(refuses, write):
    with Path("x.npy").open("wb") as file:
        write(file)
    assert "x.npy: it holds pickled objects" in refuses(*FOLD, "--sample", "x.npy")


@pytest.mark.parametrize(("name", "write"), [("x.npy", np.save), ("x.npz", np.savez), ("x.npz", np.savez_compressed)])
@pytest.mark.parametrize("size", [20, 500])
def test_a_truncated_sample(refuses, name, write, size):
    write(name, images())
    os.truncate(name, size)
    assert f"{name}: the file is truncated or damaged" in refuses(*FOLD, "--sample", name)


def test_a_sample_that_is_no_array(refuses):
    Path("x.csv").write_text("1,2,3")
    assert "x.csv: not an .npy or .npz file" in refuses(*FOLD, "--sample", "x.csv")
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.write("x.csv")
    assert "x.npz: it holds something other than plain arrays" in refuses(*FOLD, "--sample", "x.npz")


@pytest.mark.parametrize(("name", "write"), [("x.npy", np.save), ("x.npz", np.savez), ("x.npz", np.savez_compressed)])
def test_a_mutated_sample_gives_a_result_or_a_clear_error(run, name, write):
    write(name, images(1))
    valid, rng, statuses = Path(name).read_bytes(), np.random.default_rng(0), set()
    for _ in range(40):
        mutant = np.frombuffer(valid, np.uint8).copy()
        mutant[rng.integers(-100, 130)] = rng.choice(list(b"0129-,()'<>fiuOUV\x00\xff"))  # The headers lie at the ends.
        Path(name).write_bytes(mutant)
        status, _, err = run("inspect", "model.onnx", "--sample", name)
        assert (status, err) == (0, "") or (status == 2 and name in err and "--verbose" not in err), err
        statuses.add(status)
    assert statuses == {0, 2}


def test_a_model_past_the_limit_of_nodes(refuses, monkeypatch):
    monkeypatch.setattr(limits, "NODES", 5)
    assert "model.onnx: the number of nodes is 6, above bnfold's limit of 5" in refuses(*FOLD)


def test_a_sample_that_unpacks_past_the_limit(refuses, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_ARCHIVE_BYTES", 1000)
    np.savez_compressed("x.npz", np.zeros((1, 4, 8, 8)))
    assert "x.npz: its unpacked size" in refuses(*FOLD, "--sample", "x.npz")


@pytest.mark.parametrize(
    ("flag", "given", "nearest"),
    [
        ("--outputs", "tanh0.ot", "tanh0.out"),
        ("--feed", "imag=1", "image"),
        ("--shape", "imag=1,4,8,8", "image"),
        ("--keep", "stuk0", "stuck0"),
    ],
)
def test_a_name_that_matches_nothing_gets_the_nearest(refuses, flag, given, nearest):
    message = refuses(*FOLD, flag, given)
    assert "model.onnx" in message and f"did you mean '{nearest}'" in message


@pytest.mark.parametrize(
    ("flag", "given"),
    [
        ("--shape", "image=1,-1,8,8"),
        ("--shape", "image="),
        ("--feed", "image"),
        ("--feed", "image="),
        ("--feed", "image=maybe"),
        ("--feed", "image=[1,[2]]"),
        ("--import", "no_such_module"),
    ],
)
def test_a_malformed_option_is_quoted(refuses, flag, given):
    assert f"{flag} {given}: " in refuses(*FOLD, flag, given)


def test_statistics_that_make_the_original_nan(refuses):
    onnx.save(residual_net(negative_variance=True), "model.onnx")
    message = refuses(*FOLD)
    assert "model.onnx" in message and "bn0" in message and "variance" in message


@pytest.mark.parametrize(
    ("source", "target"),
    [("m.onnx", "o.keras"), ("m.onnx", "o"), ("m.h5", "o.onnx"), ("m.pb", "o.onnx"), ("m.pb", "o.tflite")],
)
def test_an_output_format_that_does_not_match(refuses, source, target):
    shutil.copy("model.onnx", source)
    assert f"{target}: the output format does not match" in refuses("fold", source, "-o", target)


def test_an_output_in_a_missing_folder(refuses):
    assert "there is no folder nowhere" in refuses("fold", "model.onnx", "-o", "nowhere/fast.onnx")
    assert "there is no folder nowhere" in refuses(*FOLD, "--html", "nowhere/report.html")


def test_a_report_is_not_sent_to_a_stream(refuses):
    assert "not to a stream" in refuses(*FOLD, "--json", "-")
    assert "not to a stream" in refuses(*FOLD, "--html", os.devnull)


def test_force_replaces_no_folder_or_pipe_by_a_file(refuses):
    Path("fast.onnx").mkdir()
    os.mkfifo("pipe")
    assert "fast.onnx: this exists and is not a regular file" in refuses(*FOLD, "--force")
    assert "pipe: this exists and is not a regular file" in refuses(
        "inspect", "model.onnx", "--json", "pipe", "--force"
    )


@pytest.mark.parametrize("names", [["thesis.tex"], ["saved_model.pb", "thesis.tex"], ["assets"]])
def test_force_never_deletes_a_folder_that_is_not_just_a_model(refuses, names):
    shutil.copy("model.onnx", "graph.pb")
    Path("work").mkdir()
    for name in names:
        Path("work", name).write_text("precious")
    assert f"work: this folder holds {names[-1]}" in refuses("fold", "graph.pb", "-o", "work", "--force")
