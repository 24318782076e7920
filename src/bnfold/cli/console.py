"""The command's own voice: results on standard output, progress and errors on standard error, and nothing else."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

import typer
from rich.console import Console
from rich.text import Text

from bnfold import progress
from bnfold.errors import Error, InputError, VerificationError
from bnfold.report.terminal import Line
from bnfold.report.text import printable

DIFFERENT = 1
BAD_INPUT = 2


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has seen enough, such as head, must not turn the status into "verification failed"."""
        self.quiet = True
        _send_nowhere(self.file.fileno())


@contextmanager
def running(*models: Path, verbose: bool) -> Iterator[list[Line]]:
    """Do a command's work. The lines added to the list are shown if it succeeds; else, one message and a status."""
    lines: list[Line] = []
    try:
        with ExitStack() as stack:
            if not verbose:
                stack.enter_context(_muted(sys.stdout))
                stack.enter_context(_showing_progress(stack.enter_context(_muted(sys.stderr))))
            yield lines
        _show(lines)
    except Exception as error:
        errors = _Console(stderr=True, highlight=False)
        if verbose:
            errors.print_exception()
        message = str(error) if isinstance(error, Error) else f"{', '.join(map(str, models))}: {_unforeseen(error)}"
        errors.out("\n".join(map(printable, f"bnfold: {message}".split("\n"))))
        raise typer.Exit(DIFFERENT if isinstance(error, VerificationError) else BAD_INPUT) from error


def _show(lines: list[Line]) -> None:
    try:
        with _Console(highlight=False) as output:
            for text, style in lines:
                output.out(text, style=style)
    except OSError as error:
        _send_nowhere(sys.stdout.fileno())  # Or Python would try the rest again as it exits.
        raise InputError(f"the work is done, but standard output cannot be written: {error.strerror}") from error


def _send_nowhere(descriptor: int) -> None:
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


def _unforeseen(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "there is not enough memory; try smaller inputs with --shape or --sample"
    return f"unexpected {type(error).__name__}: {error}; --verbose shows where"


@contextmanager
def _muted(stream: TextIO) -> Iterator[TextIO]:
    """Silence a stream at its descriptor, as frameworks also log from C. Yields a stream that is still heard."""
    stream.flush()
    descriptor = stream.fileno()
    with os.fdopen(os.dup(descriptor), "w", encoding=stream.encoding, errors="backslashreplace") as heard:
        try:
            _send_nowhere(descriptor)
            yield heard
        finally:
            stream.flush()
            os.dup2(heard.fileno(), descriptor)


@contextmanager
def _showing_progress(stream: TextIO) -> Iterator[None]:
    if not stream.isatty():
        yield
        return
    with Console(file=stream).status("Starting", refresh_per_second=5) as status:
        token = progress.listener.set(lambda step: status.update(Text(printable(step))))
        try:
            yield
        finally:
            progress.listener.reset(token)
