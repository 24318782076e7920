import itertools
import signal
import subprocess
import sys

import pytest

from bnfold import InputError, staging
from tests.small_models import contents

# Replaces a folder, or a file with a companion. Its process group gets a signal just before its nth step on files.
WRITER = """
import itertools, os, pathlib, sys
from bnfold import staging

stop, step, sys.platform = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
steps = itertools.count()

def hook(event, arguments):
    if event in ("os.mkdir", "os.rename", "ctypes.dlsym", "shutil.rmtree") and next(steps) == step:
        os.killpg(os.getpid(), stop)

sys.addaudithook(hook)
with staging.staged(path := pathlib.Path("model")) as draft:
    if path.is_dir():
        draft.mkdir()
        (draft / "a").write_text("new")
    else:
        draft.write_text("new")
        draft.with_name("weights").write_text("new")
"""
FOLDER = {"model": False, "model/a": b"old", "model/b": b"old"}, {"model": False, "model/a": b"new"}
FILE = {"model": b"old"}, {"model": b"new", "weights": b"new"}


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize(("old", "new", "platform"), [(*FOLDER, "linux"), (*FOLDER, "cannot swap"), (*FILE, "linux")])
def test_only_the_old_or_the_new_is_left_whenever_the_writer_is_stopped(tmp_path, stop, old, new, platform):
    seen = []
    for step in itertools.count():
        (folder := tmp_path / str(step)).mkdir()
        for name, text in old.items():
            (folder / name).write_bytes(text) if text else (folder / name).mkdir()
        command = [sys.executable, "-B", "-c", WRITER, str(int(stop)), str(step), platform]
        # The sweeper shares the writer's standard error, so reading that to its end waits for both.
        status = subprocess.run(command, cwd=folder, capture_output=True, start_new_session=True).returncode
        seen.append(contents(folder))
        assert seen[-1] in (old, new) and status in (0, -stop)
        if status == 0:
            break
    assert (seen[0], seen[-1]) == (old, new)


def test_a_write_succeeds_where_no_sweeper_can_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    with staging.staged(tmp_path / "model.onnx") as draft:
        draft.write_text("new")
    assert contents(tmp_path) == {"model.onnx": b"new"}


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
