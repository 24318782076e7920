"""Clearing away an unfinished write. It also runs as a program, to do so for a writer that was killed outright."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Stage:
    """A hidden folder beside `destination`. What it holds says how far the write has come."""

    folder: Path
    destination: Path

    @property
    def draft(self) -> Path:
        """Frameworks know only lower-case suffixes."""
        return self.folder / "new" / (self.destination.stem + self.destination.suffix.lower())

    @property
    def placed(self) -> Path:
        """Holds an empty file for each of the draft's companions that was moved beside the destination."""
        return self.folder / "placed"

    @property
    def previous(self) -> Path:
        """Where the old destination waits, if it cannot be swapped with the draft in one step."""
        return self.folder / "previous"

    def sweep(self) -> None:
        if os.path.lexists(self.previous) and not os.path.lexists(self.destination):
            self.previous.rename(self.destination)
        if self.draft.is_file():
            for companion in self.placed.glob("*"):
                self.destination.with_name(companion.name).unlink(missing_ok=True)
        for inner, _, _ in os.walk(self.folder):  # A replaced model may have had read-only folders.
            with suppress(OSError):
                Path(inner).chmod(0o700)
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def swept(stage: Stage) -> Iterator[None]:
    """Sweep on the way out. No code runs after `kill -9`, but pipes close: a second process waits for that."""
    command = [sys.executable, "-I", "-S", __file__, str(stage.folder), str(stage.destination)]
    with ExitStack() as stack:
        watcher = None
        if not getattr(sys, "frozen", False):  # There, the executable is the user's own program.
            with suppress(OSError):  # A write needs no watcher to succeed.
                watcher = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        try:
            yield
        finally:
            stage.sweep()
            if watcher:
                watcher.kill()


if __name__ == "__main__":
    sys.stdin.read()
    Stage(*map(Path, sys.argv[1:])).sweep()
