import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import onnx
import pytest

from bnfold.cli.commands import app
from tests.small_models import contents, residual_net


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    onnx.save(residual_net(), "model.onnx")


@pytest.fixture
def run(capfd):
    """The command in this process, so that a framework is imported once. It writes to the real descriptors."""

    def run(*arguments):
        capfd.readouterr()
        with redirect_stdout(sys.__stdout__), redirect_stderr(sys.__stderr__), pytest.raises(SystemExit) as stop:
            app([str(argument) for argument in arguments], prog_name="bnfold")
        return Outcome(stop.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def succeeds(run):
    """Run the command, which must be silent on standard error, and return its output."""

    def succeeds(*arguments):
        status, out, err = run(*arguments)
        assert (status, err) == (0, "")
        return out

    return succeeds


@pytest.fixture
def refuses(run):
    """Run the command, which must end with status 2, one foreseen message and no change on disk; return the message."""

    def refuses(*arguments):
        before = contents(Path.cwd())
        status, out, err = run(*arguments)
        assert (status, out) == (2, ""), err
        assert err.startswith("bnfold: ") and err.count("bnfold: ") == 1
        assert "Traceback" not in err and "--verbose" not in err
        assert contents(Path.cwd()) == before
        return err

    return refuses
