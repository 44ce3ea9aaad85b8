"""What a caller can tell all the code inside a ``with`` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class Switch:
    """``with switch():`` turns it on for this thread, and for the backward pass of what runs."""

    def __init__(self, name: str) -> None:
        self._notes: ContextVar[list[Any] | None] = ContextVar(name, default=None)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        token = self._notes.set(self.notes() if self.is_on() else [])
        try:
            yield
        finally:
            self._notes.reset(token)

    def is_on(self) -> bool:
        return self.notes() is not None

    def notes(self) -> list[Any] | None:
        """A list that lasts for as long as the outermost ``with`` block."""
        return self._notes.get()


# Use no custom function, which can be neither exported nor compiled shapeless.
exportable = Switch("exportable")
# Each SwiGLU layer and patched MLP acts as if it had ``recompute=True``.
recomputing = Switch("recomputing")
# The caller takes the gradient of all that is trainable, and takes no vmap or jvp of that. So eval
# mode takes the lean route too, and graphs are smaller.
differentiating = Switch("differentiating")
# One of our own backward rules is running.
in_backward_pass = Switch("in_backward_pass")
# Memory is so short that MLX queues nothing, so even two tiles of a head save some.
short_of_memory = Switch("short_of_memory")
