"""What a long export is doing, for the command line to show."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

LISTENER: contextvars.ContextVar[Callable[[str], None]] = contextvars.ContextVar("listener")


def announce(step: str) -> None:
    LISTENER.get(lambda step: None)(step)


@contextlib.contextmanager
def listen_to_steps(listener: Callable[[str], None]) -> Iterator[None]:
    token = LISTENER.set(listener)
    try:
        yield
    finally:
        LISTENER.reset(token)
