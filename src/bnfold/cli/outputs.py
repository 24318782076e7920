"""The files that a command writes: checked before the long work, and written together or not at all."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bnfold import files
from bnfold.errors import InputError, naming
from bnfold.report import strict_json
from bnfold.staging import check_destination, staged

_REPORT_START = re.compile(rb'\Z|\{\s+"version": \d+,\s+"tool": "bnfold"|<!doctype html>\s+<!-- bnfold report -->')


@dataclass(frozen=True)
class Outputs:
    sources: Sequence[Path]
    """What the command reads, the model first."""
    force: bool
    model: Path | None = None
    json: Path | None = None
    html: Path | None = None

    def check(self) -> None:
        if self.model:
            files.check_output(files.framework_at(self.sources[0]), self.model)
            self._check_free(self.model)
        taken = [*self.sources, *filter(None, [self.model])]
        for path in filter(None, (self.json, self.html)):
            with naming(path):
                if path == Path("-") or path.parent == Path("/dev"):
                    raise InputError("a report is written to a file, not to a stream; give a file's name")
                check_destination(path)
                if path.resolve() in map(Path.resolve, taken):
                    raise InputError("this command already uses that file; give the report another name")
                if self.model and path.resolve().is_relative_to(self.model.resolve()):
                    raise InputError("the new model replaces that folder; put the report outside it")
                if not _holds_a_report(path):
                    self._check_free(path)
            taken.append(path)

    def write(self, result: Any, model: Any = None) -> None:
        """`result` is a report, a verification or a timing."""
        self.check()  # Again, as a file may have appeared during the work.
        with ExitStack() as stack:
            if self.json:
                text = result.to_json() if hasattr(result, "to_json") else strict_json.to_json(result)
                _draft(stack, self.json, text + "\n")
            if self.html:
                _draft(stack, self.html, result.to_html())
            if self.model:
                files.save(model, self.model)

    def _check_free(self, path: Path) -> None:
        if os.path.lexists(path) and not self.force:
            raise InputError(f"{path}: it exists; add --force to replace it")


def _holds_a_report(path: Path) -> bool:
    """An earlier report, like an empty file, is nothing that could be lost."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_REPORT_START.match(file.read(64)))


def _draft(stack: ExitStack, path: Path, text: str) -> None:
    with naming(path):
        stack.enter_context(staged(path)).write_text(text, encoding="utf-8")
