"""Gradient checkpointing of whole blocks, which unlike ``mx.checkpoint`` replays their dropout."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..backend.calls import hand_back, take_over
from ..backend.ordering import other_gradients_first
from ..backend.trees import arrays_in, with_arrays
from ..core.recompute import recomputed


@contextmanager
def checkpointing(blocks: Iterable[Any]) -> Iterator[None]:
    """Inside, these blocks hold only their inputs for the backward pass."""
    distinct = {id(block): block for block in blocks if isinstance(block, nn.Module)}.values()
    for block in distinct:
        take_over(block, _checkpointed_call)
    try:
        yield
    finally:
        for block in distinct:
            hand_back(block, _checkpointed_call)


def _checkpointed_call(
    call: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    given = arrays_in((args, kwargs))
    if not (block.training and given):
        return call(block, *args, **kwargs)
    if not _is_plain((*args, *kwargs.values())):
        message = "is not checkpointed, as it is given a cache or another mutable object."
        warnings.warn(f"{type(block).__name__} {message}", stacklevel=2)
        return call(block, *args, **kwargs)

    def run(inputs: tuple[nn.Module, Any, Any]) -> Any:
        block, args, kwargs = inputs
        return call(block, *args, **kwargs)

    # Any gradient left for last, such as that of shared keys, would hold the second run's arrays.
    original = block.trainable_parameters()
    x, *others = given
    x, (weights, *groups) = other_gradients_first(x, arrays_in(original), *([y] for y in others))
    args, kwargs = with_arrays((args, kwargs), [x, *arrays_in(groups)])
    try:
        return recomputed(run, (block.update(with_arrays(original, weights)), args, kwargs))
    finally:
        block.update(original)


def _is_plain(value: Any) -> bool:
    """Whether ``value`` is no cache or the like, through which gradients would pass unseen."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, mx.array | int | float | str | None)
