"""Draw the same random numbers twice, so that a backward pass sees its forward's dropout.

Ask ``can_replay()`` before using anything else here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

import mlx.core as mx
import mlx.nn as nn

from .private import dropout_keep, generator_state, overwrite_generator_state
from .trials import trial


def current_key() -> mx.array:
    """The state of this thread's global generator."""
    return copy(generator_state())


def next_key() -> mx.array:
    """The key that the next random op would use. The generator advances as if that op had run."""
    key = mx.random.split(current_key())[1]
    mx.random.bernoulli()
    return key


@contextmanager
def replaying(key: mx.array) -> Iterator[None]:
    """Inside, the global generator runs from the state ``key``. Afterwards it is as it was."""
    resume = current_key()
    overwrite_generator_state(key)
    try:
        yield
    finally:
        overwrite_generator_state(resume)


@trial(
    "This release of MLX does not let its random numbers be replayed, so plain autodiff stands in "
    "for recompute, checkpointing, the tiled loss and adapters with dropout"
)
def can_replay() -> bool:
    dropout, ones, start = nn.Dropout(0.25), mx.ones(64), mx.random.key(1)
    with replaying(start):
        drawn = [dropout(ones), dropout(ones)]
    with replaying(start):
        first_key = next_key()
        with replaying(mx.random.key(2)):
            dropout(ones)
        second = dropout(ones)
    keep = dropout_keep(dropout)
    first = mx.random.bernoulli(keep, ones.shape, key=first_key) / keep
    return bool(mx.allclose(mx.stack([first, second]), mx.stack(drawn)))
