"""Running a model's own code on several batches in step, so that each batch norm sees them all before it acts.

Each run waits at a batch norm in a thread of its own. Only one thread runs at a time.
"""

import contextvars
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from bnfold.statistics.batches import Batch
from bnfold.statistics.calibrator import Visit
from bnfold.statistics.moments import Moments, merged

MOST_BATCHES = 64


class _Abandoned(BaseException):
    """Unwinds a waiting run, past any `except Exception` in the model."""


class _Run:
    def __init__(self, call: Callable[[Batch, Visit], int], batch: Batch) -> None:
        self.largest = 0
        self._go: SimpleQueue[bool] = SimpleQueue()
        self._stops: SimpleQueue[tuple[str, Moments] | BaseException | None] = SimpleQueue()
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._main, call, batch))
        self._thread.start()

    def advance(self) -> tuple[str, Moments] | None:
        """Run to the next batch norm, or to the end."""
        self._go.put(True)
        stop = self._stops.get()
        if isinstance(stop, BaseException):
            raise stop
        return stop

    def close(self) -> None:
        self._go.put(False)
        self._thread.join()

    def _main(self, call: Callable[[Batch, Visit], int], batch: Batch) -> None:
        try:
            self._wait()
            self.largest = call(batch, self._visit)
            self._stops.put(None)
        except BaseException as error:
            self._stops.put(error)

    def _visit(self, name: str, moments: Moments) -> None:
        self._stops.put((name, moments))
        self._wait()

    def _wait(self) -> None:
        if not self._go.get():
            raise _Abandoned


def in_step(call: Callable[[Batch, Visit], int], batches: Sequence[Batch], visit: Visit) -> int:
    """`Calibrator.run`, from a `call` that runs one batch."""
    if len(batches) == 1:
        return call(batches[0], visit)
    runs: list[_Run] = []
    try:
        runs.extend(_Run(call, batch) for batch in batches)
        waiting = {run: stop for run in runs if (stop := run.advance())}
        while waiting:
            # Runs that took another branch wait their turn.
            name = next(iter(waiting.values()))[0]
            together = [run for run, stop in waiting.items() if stop[0] == name]
            visit(name, merged(waiting.pop(run)[1] for run in together))
            waiting.update((run, stop) for run in together if (stop := run.advance()))
    finally:
        for run in runs:
            run.close()
    return max(run.largest for run in runs)
