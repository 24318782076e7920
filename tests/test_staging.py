import itertools
import signal
import subprocess
import sys

import pytest

from bnfold import InputError, staging
from tests.small_models import contents

# Replaces a folder, and is sent a signal just before its nth operation on files.
WRITER = """
import itertools, pathlib, signal, sys
from bnfold import staging

stop, step, sys.platform = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
steps = itertools.count()

def hook(event, arguments):
    if event in ("os.rename", "ctypes.dlsym", "shutil.rmtree") and next(steps) == step:
        signal.raise_signal(stop)

sys.addaudithook(hook)
with staging.staged(pathlib.Path("model")) as draft:
    draft.mkdir()
    for name in "ab":
        (draft / name).write_text("new")
"""


@pytest.mark.parametrize(
    ("stop", "platform"), [(signal.SIGKILL, "linux"), (signal.SIGINT, "linux"), (signal.SIGINT, "cannot swap")]
)
def test_a_folder_is_the_old_or_the_new_whenever_its_writer_is_stopped(tmp_path, stop, platform):
    old, new = {"a": b"old", "c": b"old"}, {"a": b"new", "b": b"new"}
    seen = []
    for step in itertools.count():
        model = tmp_path / str(step) / "model"
        model.mkdir(parents=True)
        for name, text in old.items():
            (model / name).write_bytes(text)
        command = [sys.executable, "-c", WRITER, str(int(stop)), str(step), platform]
        status = subprocess.run(command, cwd=model.parent, capture_output=True).returncode
        seen.append(contents(model))
        assert seen[-1] in (old, new) and status in (0, -stop)
        if status == 0:
            break
    assert (seen[0], seen[-1]) == (old, new)
    assert list(model.parent.iterdir()) == [model]


def test_a_failed_writer_leaves_nothing(tmp_path):
    (tmp_path / "model.onnx").write_text("old")
    with pytest.raises(KeyboardInterrupt), staging.staged(tmp_path / "model.onnx") as draft:
        draft.write_text("half")
        draft.with_name("weights").write_text("half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"model.onnx": b"old"}


def test_a_companion_never_replaces_a_file(tmp_path):
    (tmp_path / "weights").write_text("old")
    with pytest.raises(InputError, match="would overwrite"), staging.staged(tmp_path / "model.onnx") as draft:
        draft.write_text("new")
        draft.with_name("weights").write_text("new")
    assert contents(tmp_path) == {"weights": b"old"}


def test_a_link_is_replaced_and_its_target_left(tmp_path):
    (tmp_path / "blob").write_text("old")
    (tmp_path / "model.onnx").symlink_to("blob")
    with staging.staged(tmp_path / "model.onnx") as draft:
        draft.write_text("new")
    assert contents(tmp_path) == {"blob": b"old", "model.onnx": b"new"}
