"""Gradient checkpointing of whole blocks, which unlike ``mx.checkpoint`` replays their dropout."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...core.recompute import recomputed
from ...transforms.autodiff import Arrays, is_floating, with_vjp
from ...transforms.calls import intercepting
from ...transforms.ordering import barrier, other_gradients_first
from ...transforms.trees import arrays_in, trainable_arrays, with_trainable_arrays


class _CannotRepeat(Exception):
    """Says why a block cannot be run a second time."""


@contextmanager
def checkpointing(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """Inside, these blocks hold only their inputs for the backward pass, or a warning says why."""
    uncalled = {id(block): block for block in blocks}
    total = len(uncalled)

    def handler(call: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        uncalled.pop(id(block), None)
        return _checkpointed_call(call, block, *args, **kwargs)

    with intercepting(uncalled.values(), handler):
        yield
    if uncalled:
        first, *_ = uncalled.values()
        _warn(first, f"the model never calls {len(uncalled)} of its {total} blocks")


def _checkpointed_call(
    call: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    try:
        given = sorted(_arrays_reached((args, kwargs)), key=is_floating, reverse=True)
        if not (given and is_floating(given[0])):
            raise _CannotRepeat("it is given no floating array")
    except _CannotRepeat as reason:
        _warn(block, str(reason))
        return call(block, *args, **kwargs)

    # The first run may write to a cache. The second gets a copy of it as it is now.
    slots = [object() for _ in given]
    template = _copy_with((args, kwargs), given, slots)
    first_call = [lambda: call(block, *args, **kwargs)]  # popped, so that MLX's copy lets go of it
    first_result: list[Any] = []

    def run(inputs: tuple[nn.Module, Arrays]) -> Any:
        if first_call:
            first_result.append(first_call.pop()())
            return first_result[0]
        twin, arrays = inputs
        same_args, same_kwargs = _copy_with(template, slots, arrays)
        return call(twin, *same_args, **same_kwargs)

    shared_before = _shared_arrays(block)
    checkpointed = recomputed(run, _gradients_together(block, given))
    plain = first_result.pop()
    if shared := shared_before or _shared_arrays(block):
        _warn(block, shared)
        return plain
    return checkpointed


def _gradients_together(block: nn.Module, given: Arrays) -> tuple[nn.Module, Arrays]:
    """The same block and arrays, but the backward pass finishes the block before it moves on.

    A gradient left for last, such as that of shared keys, would hold the second run's arrays.
    """
    # Any array that is shaped like the first may be the one that leads to the block before.
    alike = [
        i for i, y in enumerate(given) if (y.shape, y.dtype) == (given[0].shape, given[0].dtype)
    ]
    if len(alike) > 1:
        joined = with_vjp(lambda same: same, lambda _, d: barrier(d), [given[i] for i in alike])
        given = [joined[alike.index(i)] if i in alike else y for i, y in enumerate(given)]
    x, *others = given
    weights = trainable_arrays(block)
    x, (weights, *groups) = other_gradients_first(x, weights, *([y] for y in others))
    return with_trainable_arrays(block, weights), [x, *arrays_in(groups)]


def _arrays_reached(value: Any, parents: tuple[int, ...] = ()) -> Arrays:
    """Every array in a block's arguments, caches included. One that was missed would silently
    get no gradient, so whatever might hide one is refused."""
    if isinstance(value, mx.array):
        return [value]
    if isinstance(value, int | float | str | mx.Dtype | None) or id(value) in parents:
        return []
    if callable(value) or not (
        isinstance(value, tuple | list | dict) or hasattr(value, "__dict__")
    ):
        raise _CannotRepeat(f"it is given a {type(value).__name__}, which may hide arrays")
    parts = [*getattr(value, "__dict__", {}).values()]
    if isinstance(value, tuple | list | dict):
        parts += value.values() if isinstance(value, dict) else value
    return [array for part in parts for array in _arrays_reached(part, (*parents, id(value)))]


def _shared_arrays(block: nn.Module) -> str | None:
    """Blocks can pass arrays through a plain object that they share. If so, say which."""
    for module in block.modules():
        for name, value in vars(module).items():
            if arrays_in(getattr(value, "__dict__", None)):
                return f"its {name} holds arrays that are not in its state"
    return None


def _copy_with(tree: Any, old: list[Any], new: list[Any]) -> Any:
    """A deep copy of ``tree``, with each of the objects ``new`` in place of its ``old``."""
    return deepcopy(tree, dict(zip(map(id, old), new, strict=True)))


def _warn(block: nn.Module, reason: str) -> None:
    message = f"{type(block).__name__} is not checkpointed: {reason}."
    warnings.warn(message, RuntimeWarning, stacklevel=3)
