"""The `bnfold` command: a thin shell around the public API."""

import atexit
import ctypes
import gc
import io
import os
import signal
import sys

from bnfold.cli.commands import app

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def main() -> None:
    status = 2
    # Tearing a framework down is slow and noisy. Registered first, this runs after every other exit handler.
    atexit.register(lambda: os._exit(status))
    # Importing a framework makes a million objects that never become garbage.
    gc.set_threshold(100_000)
    # Reuse freed tensors: glibc would hand their pages back, and fault them in again on every run of a model.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    # As an exception, a kill unwinds the stack, which removes any draft.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # A name may not fit the output's encoding, as when Windows redirects it to a file.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="bnfold")
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else status
        raise
