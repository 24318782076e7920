"""Writing whole or not at all: a draft is made in a hidden folder beside its destination, then renamed."""

import ctypes
import filecmp
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bnfold.errors import InputError
from bnfold.sweeper import Stage, swept

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def check_destination(path: Path, *, folder: bool = False) -> None:
    """Refuse what is sure to fail, or would replace a folder, device or pipe by a file."""
    if path.name in ("", ".."):
        raise InputError("the output needs a name of its own")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}; create it first")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise InputError(f"the folder {path.parent} is read-only; choose another")
    if path.exists() and not (path.is_dir() if folder else path.is_file()):
        raise InputError(f"this exists and is not a {'folder' if folder else 'regular file'}; choose another name")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield where to write a file or folder, and its companions beside it. They take their places if all goes well."""
    stage = Stage(path.absolute().with_name(f".bnfold-{os.urandom(8).hex()}"), path.absolute())
    with swept(stage):
        for folder in (stage.folder, stage.draft.parent, stage.placed):
            folder.mkdir(0o700)
        yield stage.draft
        _flush(stage.draft.parent)
        _publish(stage)


def _flush(folder: Path) -> None:
    """A full disk may show only now, and a power cut must not leave a renamed file with no contents."""
    for written in folder.rglob("*"):
        if written.is_file():
            with written.open("rb+" if os.access(written, os.W_OK) else "rb") as file:  # Windows needs the first.
                os.fsync(file.fileno())


def _publish(stage: Stage) -> None:
    """Companions go first, so that the model appears only once it is complete."""
    draft, path = stage.draft, stage.destination
    for companion in set(draft.parent.iterdir()) - {draft}:
        place = path.with_name(companion.name)
        if not os.path.lexists(place):
            if path.is_file():
                shutil.copymode(path, companion)
            (stage.placed / companion.name).touch()
            companion.rename(place)
        elif not filecmp.cmp(companion, place, shallow=False):  # Another model may need what is there.
            raise InputError(f"its companion file would overwrite {place.name}; choose another name")
    if path.exists():
        shutil.copymode(path, draft)
        if draft.is_dir():
            if _swapped(draft, path):
                return
            path.rename(stage.previous)
    draft.replace(path)


def _swapped(draft: Path, path: Path) -> bool:
    """No rename replaces a folder that has contents. Linux can swap the two in one step, on most file systems."""
    if sys.platform != "linux":
        return False
    swap = ctypes.CDLL(None).renameat2
    return swap(_AT_FDCWD, os.fsencode(draft), _AT_FDCWD, os.fsencode(path), _RENAME_EXCHANGE) == 0
