"""The `bnfold` command: a thin shell around the public API."""

import atexit
import gc
import os
import signal
import sys

from bnfold.cli.commands import app


def main() -> None:
    status = 2
    # Tearing a framework down is slow and noisy. Registered first, this runs after every other exit handler.
    atexit.register(lambda: os._exit(status))
    # Importing a framework makes a million objects that never become garbage.
    gc.set_threshold(100_000)
    # As an exception, a kill unwinds the stack, which removes any draft.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="bnfold")
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else status
        raise
