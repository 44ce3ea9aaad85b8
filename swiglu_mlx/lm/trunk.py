"""Find a language model's blocks, and its trunk: the submodule that runs them."""

from collections.abc import Callable
from copy import copy
from functools import reduce
from operator import getitem
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..transforms.calls import intercepting


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [block for block in getattr(model, "layers", ()) if isinstance(block, nn.Module)]


def find_trunk(model: nn.Module) -> Any:
    """The submodule that owns the list of blocks, if there is one."""
    path = trunk_path(model)
    return reduce(getitem, path, model) if path else None


def trunk_path(model: nn.Module) -> tuple[str, ...]:
    """The attributes that lead to the trunk. It is near the top, so the search goes by levels."""
    blocks = blocks_of(model)
    waiting: list[tuple[tuple[str, ...], nn.Module]] = [((), model)]
    for path, module in waiting:
        if path and callable(module) and block_lists(module, blocks):
            return path
        waiting += [
            ((*path, n), child) for n, child in module.items() if isinstance(child, nn.Module)
        ]
    return ()


def block_lists(module: nn.Module, blocks: list[nn.Module]) -> list[str]:
    """The names of ``module``'s lists that hold any of ``blocks``."""
    lists = {name: value for name, value in module.items() if isinstance(value, list)}
    return [name for name, items in lists.items() if set(map(id, items)) & set(map(id, blocks))]


def run_model(model: nn.Module, ids: mx.array, cache: Any = None) -> Any:
    """A model that never meets a cache need not take one."""
    return model(ids) if cache is None else model(ids, cache=cache)


def run_recording(model: nn.Module, ids: mx.array, cache: Any = None) -> tuple[Any, list[Any]]:
    """The model's logits, and what each call to its trunk returned."""
    results = []

    def record(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        # A copy, as the head may write to it in place.
        results.append(copy(result) if isinstance(result, mx.array) else result)
        return result

    trunk = find_trunk(model)
    with intercepting([] if trunk is None else [trunk], record):
        return run_model(model, ids, cache), results
