"""Draw the same random numbers twice, so that a backward pass sees its forward's dropout."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

import mlx.core as mx


def current_key() -> mx.array:
    """The state of this thread's global generator."""
    return copy(_state())


def next_key() -> mx.array:
    """The key that the next random op would use. The generator advances as if that op had run."""
    key = mx.random.split(current_key())[1]
    mx.random.bernoulli()
    return key


@contextmanager
def replaying(key: mx.array) -> Iterator[None]:
    """Inside, the global generator runs from the state ``key``. Afterwards it is as it was."""
    resume = current_key()
    _set_state(key)
    try:
        yield
    finally:
        _set_state(resume)


def _set_state(key: mx.array) -> None:
    # The state cannot be assigned, only overwritten in place. A draw first gives it a new array,
    # so that one which a caller has kept is not changed.
    mx.random.bernoulli()
    if _state() is not _state():
        raise RuntimeError("This release of MLX does not let its random state be replayed.")
    _state()[...] = key


def _state() -> mx.array:
    return mx.random.state[0]  # type: ignore[index]
