"""Long work names its current step here; whoever is listening, such as the command, shows it."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def step(description: str) -> None:
    if show := listener.get():
        show(description)
