"""The user's data, made readable as often as recalibration needs."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import IO

from bnfold.errors import InputError
from bnfold.statistics.batches import Batch

SPOOL_BYTES = 32 << 30
"""An iterator that yields more than this is more likely endless than a data set."""
_BATCH_OVERHEAD = 512


class Source(ExitStack):
    """Later readings come from memory if the data fits `budget`, and otherwise from `read`.

    With `once`, `read` cannot be called again, so what does not fit goes to a temporary file.
    """

    def __init__(self, read: Callable[[], Iterable[Batch]], budget: float, *, once: bool) -> None:
        super().__init__()
        self.rows = 0
        self.spooled = False
        self._read, self._budget, self._once = read, budget, once
        self._held: list[Batch] | None = []
        self._spool: IO[bytes] | None = None

    def first(self) -> Iterator[Batch]:
        size = 0
        for given in self._read():
            if not given.rows:
                continue
            # A loader may fill the same buffer for every batch.
            batch = Batch(tuple(array.copy() for array in given.arrays), given.context)
            self.rows += batch.rows
            size += batch.nbytes + _BATCH_OVERHEAD
            # Of a batch with no arrays, the size is unknown.
            if self._held is not None and size <= self._budget and (batch.arrays or self._once):
                self._held.append(batch)
            elif self._once:
                self._write(batch)
            else:
                self._held = None
            yield batch

    def again(self) -> Iterator[Batch]:
        if self._held is None:
            yield from self._reread()
            return
        yield from self._held
        if self._spool is not None:
            self._spool.seek(0)
            while self._spool.peek(1):  # type: ignore[attr-defined]
                yield pickle.load(self._spool)

    def _reread(self) -> Iterator[Batch]:
        rows = 0
        for batch in self._read():
            if batch.rows:
                rows += batch.rows
                yield Batch(tuple(array.copy() for array in batch.arrays), batch.context)
        if not rows:
            raise InputError(
                f"the data cannot be read twice: it gave {self.rows:,} samples, then none. Pass iter(data) to have it "
                "read once, or raise memory="
            )

    def _write(self, batch: Batch) -> None:
        remedy = "pass data that can be read twice, such as a list or a loader, or less of it"
        try:
            if self._spool is None:
                self._spool, self.spooled = self.enter_context(tempfile.TemporaryFile()), True  # noqa: SIM115
            pickle.dump(batch, self._spool)
        except (OSError, pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(
                f"the data fits neither the memory budget nor a temporary file ({error}): {remedy}"
            ) from error
        if self._spool.tell() > SPOOL_BYTES:
            raise InputError(f"the iterator gave more than {SPOOL_BYTES >> 30} GiB and may be endless: {remedy}")
