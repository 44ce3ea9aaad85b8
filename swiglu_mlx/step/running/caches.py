"""Carry a shared start over to its rows, through the model's own prompt cache."""

from copy import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...transforms.trees import arrays_in, map_arrays

State = list[Any]  # what each of a model's caches holds


def new_caches(model: nn.Module, state: State | None = None) -> list[Any]:
    """The model's caches, empty or holding ``state``."""
    from mlx_lm.models import cache as kinds

    def without_buffer(cache: Any) -> Any:
        if isinstance(cache, kinds.CacheList):
            cache.caches = tuple(map(without_buffer, cache.caches))
        return kinds.ConcatenateKVCache() if type(cache) is kinds.KVCache else cache

    caches = list(map(without_buffer, kinds.make_prompt_cache(model)))
    for cache, held in zip(caches, state or (), strict=False):
        for part, values in zip(_parts(cache), held, strict=True):
            if arrays_in(values):
                part.state = values
    return caches


def state_of(caches: list[Any]) -> State:
    return [[part.state for part in _parts(cache)] for cache in caches]


def for_rows(state: State | None, rows: int) -> State | None:
    """The ``state`` of one row, repeated. It is a copy, as a cache may write to it."""

    def repeated(array: mx.array, _: bool) -> mx.array:
        is_one_row = array.shape[:1] == (1,)
        return mx.broadcast_to(array, (rows, *array.shape[1:])) if is_one_row else copy(array)

    return map_arrays(repeated, state)


def keeps_every_token(caches: list[Any]) -> bool:
    """Whether they are all plain keys and values: no window, chunk or recurrence."""
    from mlx_lm.models.cache import ConcatenateKVCache

    return all(type(part) is ConcatenateKVCache for cache in caches for part in _parts(cache))


def _parts(cache: Any) -> list[Any]:
    return [] if cache is None else list(getattr(cache, "caches", [cache]))
