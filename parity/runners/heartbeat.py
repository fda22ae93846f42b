"""How a job says what it is starting. That is shown as progress, and each step has its own timeout."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def announce(step: str) -> None:
    if tell := listener.get():
        tell(step)
