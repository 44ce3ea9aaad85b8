"""Take the arrays out of modules and put others in, leaving the originals untouched."""

from collections.abc import Callable, Iterable
from copy import copy
from itertools import compress
from typing import Any

import mlx.core as mx
import mlx.nn as nn

PLAIN = {bool, int, float, str, type(None)}


def lasting_class(module: nn.Module) -> Any:
    """The class of ``module``, leaving out what ``intercepting`` gives it for a while."""
    kind = type(module)
    return vars(kind).get("_lasting_class", kind)


def map_arrays(fn: Callable[[mx.array, bool], Any], tree: Any, trainable: bool = True) -> Any:
    """Copy a tree of modules and containers, with ``fn(array, is_trainable)`` for each array."""
    if isinstance(tree, mx.array):
        return fn(tree, trainable)
    if isinstance(tree, nn.Module):
        twin = dict.__new__(lasting_class(tree))
        vars(twin).update(vars(tree))
        for key, value in tree.items():
            trains = trainable and tree.trainable_parameter_filter(tree, key, value)
            twin[key] = map_arrays(fn, value, trains)
        return twin
    if isinstance(tree, dict):
        return {key: map_arrays(fn, value, trainable) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [map_arrays(fn, value, trainable) for value in tree]
        return getattr(tree, "_make", type(tree))(items)
    return tree


def arrays_in(tree: Any) -> list[mx.array]:
    """Every array of ``tree``."""
    found: list[mx.array] = []
    map_arrays(lambda array, _: found.append(array), tree)
    return found


def trainable_flags(tree: Any) -> list[bool]:
    """Whether each array of ``tree`` is trainable, in the order of ``arrays_in``."""
    flags: list[bool] = []
    map_arrays(lambda _, trainable: flags.append(trainable), tree)
    return flags


def trainable_arrays(tree: Any) -> list[mx.array]:
    return list(compress(arrays_in(tree), trainable_flags(tree)))


def snapshot(tree: Any) -> Any:
    """A copy of ``tree`` that shares its data, but not its later in-place updates."""
    return map_arrays(lambda array, _: copy(array), tree)


def structure_of(tree: Any) -> Any:
    """A copy of ``tree`` to pass to ``with_arrays``, which keeps none of its arrays alive."""
    placeholder = mx.array(0)
    return map_arrays(lambda *_: placeholder, tree)


def with_arrays(tree: Any, arrays: Iterable[mx.array]) -> Any:
    """A copy of ``tree`` that holds ``arrays``, in the order of ``arrays_in``."""
    remaining = iter(arrays)
    return map_arrays(lambda *_: next(remaining), tree)


def with_trainable_arrays(tree: Any, arrays: Iterable[mx.array]) -> Any:
    """A copy of ``tree`` that holds ``arrays`` in place of its trainable ones."""
    remaining = iter(arrays)
    return map_arrays(lambda array, trainable: next(remaining) if trainable else array, tree)


def outline(value: Any) -> Any:
    """What a trace takes for granted about a model: all but the numbers in its arrays."""
    if type(value) in PLAIN:
        return value
    if isinstance(value, mx.array):
        return value.shape, value.dtype
    if isinstance(value, nn.Module):
        # Freezing, modes and options are attributes. patch replaces __call__.
        parts = [*value.values(), *vars(value).values()]
        kind = lasting_class(value)
        return kind, kind.__call__, [*value, *vars(value)], list(map(outline, parts))
    if isinstance(value, dict):
        return list(value), list(map(outline, value.values()))
    if isinstance(value, (list, tuple)):
        return list(map(outline, value))
    if isinstance(value, set):
        return set(value)
    # A config, say. Its parts are compared by identity, and held so that no id is used again.
    parts = [value, *getattr(value, "__dict__", {}).values()]
    return list(map(id, parts)), parts
