"""Notice when a module changes state or draws random numbers.

A proof runs a module's code an extra time, and the lean path then does not run it at all. As under
``mx.compile``, that code must be pure. Only what real models do is checked: updating their own
state, and collecting activations in a list or a dict.
"""

import inspect
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from operator import is_
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..transforms.calls import original_class
from ..transforms.private import generator_state, overwrite_generator_state
from ..transforms.randomness import can_replay
from ..transforms.trees import PLAIN, arrays_in, snapshot
from .graph import are_the_same

_PURE_PACKAGES = ("builtins", "mlx", __name__.partition(".")[0])
_CONTAINERS = (list, dict, set, deque)


class SideEffect(Exception):
    """What the code did."""


def call_purely(twin: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a copy of a module. If that changes any state, undo it and raise ``SideEffect``."""
    saved = [(container, _contents(container)) for container in reached_from(twin)]
    arrays = arrays_in((twin, args, kwargs))
    before = snapshot(arrays)
    try:
        result = twin(*args, **kwargs)
    finally:
        changed = [(container, old) for container, old in saved if not _holds(container, old)]
        for container, old in changed:
            _refill(container, old)
    if changed:
        raise SideEffect("it changes its own state, or a list or dict outside it")
    if not are_the_same(before, arrays):
        raise SideEffect("it updates an array in place")
    return result


def call_without_drawing(fn: Callable[[], Any]) -> Any:
    """Return ``fn()``. If it draws random numbers, undo that and raise ``SideEffect``."""
    if not can_replay():
        raise SideEffect("this release of MLX does not show whether it draws random numbers")
    key = generator_state()
    try:
        return fn()
    finally:
        if generator_state() is not key:
            overwrite_generator_state(key)
            raise SideEffect("it draws random numbers, as dropout does")


def asks_for_identity(module: nn.Module) -> bool:
    """Whether ``module`` uses ``type`` or ``id``, and so could tell a stand-in or a copy."""
    call = original_class(module).__call__
    builtins = inspect.getclosurevars(call).builtins if isinstance(call, FunctionType) else {}
    return "type" in builtins or "id" in builtins


def names_outside_state(module: nn.Module) -> bool:
    """Whether the code in ``module`` names a container, which may change between two calls."""
    parts = module.modules()
    hooks = [each for part in parts for each in vars(part).values() if callable(each)]
    return any(reached_from(*hooks, *(type(part).__mro__ for part in parts)))


def reached_from(*roots: Any, kinds: tuple[type, ...] = _CONTAINERS) -> list[Any]:
    """The objects of these kinds in a module, and those that its methods and its hooks name."""
    reached: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if type(value) not in PLAIN and id(value) not in reached:
            reached[id(value)] = value
            waiting.extend(_parts(value))
    return [value for value in reached.values() if isinstance(value, kinds)]


def _parts(value: Any) -> Iterable[Any]:
    """What code that holds ``value`` can reach through it."""
    match value:
        case nn.Module():
            return [*value.values(), vars(value), *type(value).__mro__]
        case mx.array() | ModuleType():
            return []
        case dict():
            return value.values()
        case list() | tuple():
            return value
        case type() | FunctionType() if str(value.__module__).partition(".")[0] in _PURE_PACKAGES:
            return []
        case type():
            return _methods(value) if issubclass(value, nn.Module) else []
        case FunctionType():
            named = inspect.getclosurevars(value)
            outside = [*named.nonlocals.values(), *named.globals.values()]
            return [each for each in outside if not isinstance(each, type)]
        case MethodType() | BuiltinMethodType():
            return [value.__self__, getattr(value, "__func__", None)]
        case staticmethod() | classmethod():
            return [value.__func__]
        case partial():
            return [value.func, value.args, value.keywords]
    return [getattr(value, "__dict__", None)]


def _methods(kind: type) -> list[Any]:
    """With the attributes of the class, but not its constructor, which will not run."""
    members = vars(kind).items()
    return [each for name, each in members if name == "__call__" or not name.startswith("__")]


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _holds(container: Any, contents: list[Any]) -> bool:
    now = _contents(container)
    return len(now) == len(contents) and all(map(is_, now, contents))


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
