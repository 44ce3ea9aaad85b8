"""A switch that is on inside a ``with`` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Switch:
    """``with switch():`` turns it on, for this thread. Recompute replays it as it was."""

    def __init__(self, name: str) -> None:
        self._variable = ContextVar(name, default=False)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        token = self._variable.set(True)
        try:
            yield
        finally:
            self._variable.reset(token)

    def is_on(self) -> bool:
        return self._variable.get()
