"""Split a language model into its trunk, which runs the blocks, and its head: all that follows.

The head is the model's own ``__call__``, on a copy whose trunk hands back given hidden states.
So tied embeddings, multipliers and soft caps need no code here.
"""

from collections.abc import Callable
from copy import copy
from functools import cache
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..backend.trees import arrays_in, snapshot, with_arrays
from ..proof.per_token import NotPerToken, prove_per_token


class Head(NamedTuple):
    """``logits(weights, rows)`` maps hidden states, (tokens, width), to (tokens, vocabulary)."""

    logits: Callable[[Any, mx.array], mx.array]
    weights: Any  # the model, holding only the arrays that the head reads


def run_recording(model: nn.Module, ids: mx.array) -> tuple[mx.array, list[Any]]:
    """``model(ids)``, and what each call to its trunk returned."""
    trunk = _find_trunk(model)
    results: list[Any] = []
    if trunk is None:
        return model(ids), results
    kind = type(trunk)

    def record(*args: Any, **kwargs: Any) -> Any:
        result = kind.__call__(trunk, *args, **kwargs)
        # A copy, as the head may write to it in place.
        results.append(copy(result) if isinstance(result, mx.array) else result)
        return result

    _divert(trunk, record)
    try:
        return model(ids), results
    finally:
        trunk.__class__ = kind
        del vars(trunk)["_diverted_to"]


def hidden_states(results: list[Any], logits: mx.array) -> mx.array:
    """The one array among the ``results`` of ``run_recording``, or ``NotPerToken``."""
    match results:
        case [mx.array() as hidden] if hidden.shape[:-1] == logits.shape[:-1]:
            return hidden
    raise NotPerToken("no submodule runs model.layers once and returns the hidden states")


def find_head(model: nn.Module, hidden: mx.array, tile: int) -> Head:
    """The head of ``model``, proven to be the same on tiles of ``hidden``, or ``NotPerToken``."""
    skeleton = _without_blocks(model)
    arrays = arrays_in(skeleton)

    def give(twin: nn.Module, hidden: mx.array) -> None:
        for module in twin.modules():
            if "_diverted_to" in vars(module):
                _divert(module, lambda *_, **__: hidden.__copy__())

    def bind(arrays: list[mx.array], ids: mx.array, hidden: mx.array) -> tuple[nn.Module, tuple]:
        give(twin := with_arrays(skeleton, arrays), hidden)
        return twin, (ids,)

    read = prove_per_token(bind, arrays, hidden, tile)
    if not any(read):
        raise NotPerToken("it is inside the module that runs the blocks")

    def logits(weights: Any, rows: mx.array) -> mx.array:
        new = iter(arrays_in(weights))
        merged = [next(new) if used else array for array, used in zip(arrays, read, strict=True)]
        twin, args = bind(merged, mx.zeros((1, len(rows)), mx.int32), rows[None])
        return twin(*args).squeeze(0)

    kept: Any = [array if used else None for array, used in zip(arrays, read, strict=True)]
    return Head(logits, with_arrays(skeleton, kept))


def _find_trunk(model: nn.Module) -> Any:
    """The submodule that owns the list of blocks, if there is one."""
    blocks = {id(block) for block in getattr(model, "layers", ())}
    owners = (module for module in model.modules() if _block_lists(module, blocks))
    return next((owner for owner in owners if owner is not model and callable(owner)), None)


def _block_lists(module: nn.Module, blocks: set[int]) -> list[str]:
    lists = ((name, value) for name, value in module.items() if isinstance(value, list))
    return [name for name, items in lists if not blocks.isdisjoint(map(id, items))]


def _without_blocks(model: nn.Module) -> Any:
    """A copy that is quick to copy again, with None for each block, and the trunk marked."""
    twin = snapshot(model)
    trunk = _find_trunk(twin)
    for name in _block_lists(trunk, set(map(id, twin.layers))):
        trunk[name] = [None] * len(trunk[name])
    vars(trunk)["_diverted_to"] = None
    return twin


def _divert(module: Any, call: Callable[..., Any]) -> None:
    """Make ``module(...)`` run ``call(...)``. Python looks ``__call__`` up on the class."""
    module.__class__ = _diverting(module.__class__)
    vars(module)["_diverted_to"] = call


@cache
def _diverting(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__call__": property(lambda self: self._diverted_to)})
