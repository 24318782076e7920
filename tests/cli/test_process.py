"""The command as a process of its own: start-up, noise, terminals, signals and a full disk."""

import os
import pty
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.small_models import contents, predict, residual_net, save_with_external_data

COMMAND = (sys.executable, "-B", "-m", "bnfold")
IN_PLACE = ("fold", "model.onnx", "-o", "model.onnx", "--force", "--json", "report.json")


def bnfold(*arguments, caps=None):
    def cap():
        for kind, amount in (caps or {}).items():
            resource.setrlimit(kind, (amount, amount))

    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, preexec_fn=cap)


@pytest.mark.parametrize("start", [("-c", "import bnfold"), ("-m", "bnfold", "--help")])
def test_starting_imports_no_framework_or_renderer(start):
    run = subprocess.run([sys.executable, "-X", "importtime", *start], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "bnfold" in imported
    assert not imported & {"keras", "tensorflow", "onnx", "onnxruntime", "torch", "jinja2", "rich"}


def test_bad_usage_has_status_2():
    run = bnfold("fold", "model.onnx")
    assert run.returncode == 2 and "--output" in run.stderr


def test_a_broken_installation_is_blamed_and_not_the_model():
    Path("onnx.py").write_text("import numpy\nnumpy.a_name_that_it_lacks")  # The current folder is searched first.
    run = bnfold("inspect", "model.onnx")
    assert run.returncode == 2 and "fail on import (AttributeError" in run.stderr and "pip install" in run.stderr


def test_noise_from_python_and_c_stays_out_unless_asked_for():
    Path("noisy.py").write_text(
        "import ctypes, os\nprint('noise')\nos.write(2, b'noise')\nctypes.CDLL(None).puts(b'noise')"
    )
    quiet = bnfold("inspect", "model.onnx", "--import", "noisy")
    assert (quiet.returncode, quiet.stderr) == (0, "")
    assert "Would remove" in quiet.stdout and "noise" not in quiet.stdout
    loud = bnfold("inspect", "model.onnx", "--import", "noisy.py", "--verbose")
    assert "noise" in loud.stdout and "noise" in loud.stderr


def test_progress_shows_on_a_terminal():
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen([*COMMAND, *IN_PLACE], stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
        assert b"\x1b" not in process.stdout.read()
    assert process.returncode == 0 and b"Writing model.onnx" in shown


def test_a_reader_that_leaves_early_is_no_failure():
    with subprocess.Popen([*COMMAND, *IN_PLACE], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0


def test_a_name_that_the_outputs_encoding_lacks_is_spelled_out(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    run = bnfold("fold", "model.onnx", "-o", "模型.onnx")
    assert (run.returncode, run.stderr) == (0, "") and r"Wrote \u6a21\u578b.onnx" in run.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_standard_output_on_a_full_disk_gets_one_message():
    with Path("/dev/full").open("w") as full:
        run = subprocess.run([*COMMAND, "inspect", "model.onnx"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert run.returncode == 2 and run.stderr.count("\n") == 1 and "standard output cannot be written" in run.stderr


def test_a_full_disk_harms_nothing():
    onnx.save(residual_net(40), "model.onnx")
    before = contents(Path.cwd())
    run = bnfold("fold", "model.onnx", "-o", "model.onnx", "--force", caps={resource.RLIMIT_FSIZE: 8192})
    assert (run.returncode, run.stdout, run.stderr) == (2, "", "bnfold: model.onnx: File too large\n")
    assert contents(Path.cwd()) == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_between_the_data_file_and_the_model_harms_nothing(stop):
    save_with_external_data(residual_net(), Path("model.onnx"))
    Path("interrupt.py").write_text(
        "import os, signal, sys\n"
        "def hook(event, arguments):\n"
        "    if event == 'os.rename' and os.fspath(arguments[1]) == os.path.abspath('model.onnx'):\n"
        f"        signal.raise_signal({int(stop)})\n"
        "sys.addaudithook(hook)\n"
    )
    before, expected = contents(Path.cwd()), predict("model.onnx")
    # With --verbose the sweeper shares the command's standard error, so the run ends only when both have.
    run = bnfold(*IN_PLACE, "--import", "interrupt", "--verbose")
    assert run.returncode == (-stop if stop == signal.SIGKILL else 128 + stop) and "Traceback" not in run.stderr
    assert contents(Path.cwd()) == before
    np.testing.assert_array_equal(predict("model.onnx"), expected)


def test_an_input_past_the_limit_is_refused_within_little_memory_and_time():
    onnx.save(residual_net(shape=("n", 4, "h", "w")), "model.onnx")
    caps = {resource.RLIMIT_DATA: 1 << 30, resource.RLIMIT_CPU: 20}
    run = bnfold("fold", "model.onnx", "-o", "fast.onnx", "--shape", "1x4x50000x50000", caps=caps)
    assert run.returncode == 2 and "model.onnx" in run.stderr and "above bnfold's limit" in run.stderr
