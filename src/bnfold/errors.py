"""Every error that bnfold raises on purpose, and how each comes to name its file."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """Base of bnfold's errors. The message names the cause and the next step."""


class InputError(Error):
    """A model, file, example or option cannot be used."""


class CannotRun(InputError):
    """The framework could not run a model, or a part of it, on the given input."""


class VerificationError(Error):
    """A result differed from its original by more than rounding, so it was not returned."""


@contextmanager
def naming(*paths: os.PathLike[str]) -> Iterator[None]:
    """Make each error raised inside name the files that it is about."""
    label = ", ".join(map(str, paths))
    try:
        yield
    except Error as error:
        if not any(_names(str(error), str(path)) for path in paths):
            error.args = (f"{label}: {error}",)
        raise
    except OSError as error:
        raise InputError(f"{label}: {os.strerror(error.errno) if error.errno else error}") from error


def _names(message: str, path: str) -> bool:
    """A bare word, such as a folder called "model", may be in the message by chance."""
    if path.isalpha():
        return message.startswith((f"{path}:", f"{path}/"))
    return bool(re.search(rf"(?<![^\s'\"(]){re.escape(path)}(?![\w.-])", message))
