"""Take the arrays out of modules and put others in, leaving the originals untouched."""

from collections.abc import Callable, Iterable
from copy import copy
from itertools import compress, repeat
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

PLAIN = {bool, int, float, str, type(None)}
_PLACEHOLDER = mx.array(0)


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
    """Every array of ``tree``, in the order of ``map_arrays``."""
    if isinstance(tree, mx.array):
        return [tree]
    found = []
    if isinstance(tree, (dict, list, tuple)):
        for value in tree.values() if isinstance(tree, dict) else tree:
            found += arrays_in(value)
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
    return with_arrays(tree, map(copy, arrays_in(tree)))


def structure_of(tree: Any) -> Any:
    """A copy of ``tree`` to pass to ``with_arrays``, which keeps none of its arrays alive."""
    return with_arrays(tree, repeat(_PLACEHOLDER))


def with_arrays(tree: Any, arrays: Iterable[mx.array]) -> Any:
    """A copy of ``tree`` that holds ``arrays``, in the order of ``arrays_in``."""
    remaining = iter(arrays)
    return map_arrays(lambda *_: next(remaining), tree, trainable=False)


def with_trainable_arrays(tree: Any, arrays: Iterable[mx.array]) -> Any:
    """A copy of ``tree`` that holds ``arrays`` in place of its trainable ones."""
    remaining = iter(arrays)
    return map_arrays(lambda array, trainable: next(remaining) if trainable else array, tree)


def outline(tree: Any) -> list[Any]:
    """What a trace takes for granted about a model: all but the numbers in its arrays."""
    found: list[Any] = []
    waiting, configs = [tree], []
    for value in waiting:  # which grows meanwhile
        if type(value) in PLAIN:
            found.append(value)
        elif isinstance(value, mx.array):
            found.append((value.shape, value.dtype))
        elif isinstance(value, nn.Module):
            # Freezing, modes and options are attributes. patch replaces __call__.
            kind, attributes = lasting_class(value), vars(value)
            found.append((kind, kind.__call__, *value, *attributes))
            waiting += value.values()
            waiting += attributes.values()
        elif isinstance(value, set):
            found.append(frozenset(value))
        elif isinstance(value, (dict, list, tuple)):
            found.append(tuple(value) if isinstance(value, dict) else len(value))
            waiting += value.values() if isinstance(value, dict) else value
        else:
            found.append(id(value))
            configs.append(value)
    return found + _by_identity(configs)


def _by_identity(objects: list[Any]) -> list[Any]:
    """These objects and all that is in them. Each is held, so that its id is not used again."""
    found, opened = [], set()
    for value in objects:  # which grows meanwhile
        found.append(value if type(value) in PLAIN else (id(value), value))
        if id(value) in opened or isinstance(value, (nn.Module, type, ModuleType)):
            continue
        opened.add(id(value))
        if isinstance(value, dict):
            objects += [*value, *value.values()]
        elif isinstance(value, (list, tuple, set)):
            objects += value
        elif hasattr(value, "__dict__"):
            objects.append(vars(value))
    return found
